//! A port that is open exactly while its path would say 200.

use std::rc::Rc;
use std::time::Duration;

use socket2::Socket;

use super::limiter::Connection;
use super::{ConnectionLimiter, ResponseCache, sockets};
use crate::clients::RequestKind;
use crate::config::TcpListener;
use crate::time::uptime;

pub async fn serve(
    listener: TcpListener,
    socket: Rc<Socket>,
    cache: Rc<ResponseCache>,
    limiter: Rc<ConnectionLimiter>,
) {
    let port = listener.listen.port();
    let is_good = async || cache.settled_response(&listener.path, uptime()).await.is_some_and(|response| response.ok);
    let until = async |wanted: bool| {
        while is_good().await != wanted {
            // The timer is for a stalled evaluation, which posts nothing.
            let _ = tokio::time::timeout(Duration::from_secs(2), cache.posted.notified()).await;
        }
    };
    let greet = |connection: Connection| {
        if let Some(who) = connection.remote {
            cache.clients.borrow_mut().note(who, RequestKind::Listener(port), b"", Some(true), uptime());
        }
        connection.close(Duration::from_secs(5))
    };
    loop {
        // An inherited socket may be open, and stays so while its path is good.
        if !is_good().await {
            sockets::close(&socket);
            cache.clients.borrow_mut().set_listener(port, false, uptime());
            until(true).await;
        }
        if let Err(error) = sockets::open(&socket) {
            tracing::warn!("cannot open the TCP listener on {}: {error}", listener.listen);
            tokio::time::sleep(Duration::from_secs(10)).await;
            continue;
        }
        cache.clients.borrow_mut().set_listener(port, true, uptime());
        tokio::select! {
            () = limiter.accept(&socket, greet) => tokio::time::sleep(Duration::from_millis(100)).await,
            () = until(false) => {}
        }
    }
}
