//! A port that is open exactly while its path would say 200.

use std::rc::Rc;
use std::time::Duration;

use socket2::Socket;

use super::link::Link;
use super::visitors::Ask;
use super::{Board, Crowd, sockets};
use crate::config::TcpListener;
use crate::time::uptime;

pub async fn serve(listener: TcpListener, socket: Rc<Socket>, board: Rc<Board>, crowd: Rc<Crowd>) {
    let port = listener.listen.port();
    let is_good = async || board.settled_answer(&listener.path, uptime()).await.is_some_and(|answer| answer.ok);
    let until = async |wanted: bool| {
        while is_good().await != wanted {
            // The timer is for a stalled evaluation, which posts nothing.
            let _ = tokio::time::timeout(Duration::from_secs(2), board.posted.notified()).await;
        }
    };
    let greet = |link: Link, outsider| {
        if let Some(who) = outsider
            && board.visitors.borrow_mut().note(who, Ask::Listener(port), b"", Some(true), uptime())
        {
            board.news.notify_one();
        }
        link.activity.answered(uptime());
        async {
            let _ = tokio::time::timeout(Duration::from_secs(5), link.linger()).await;
        }
    };
    loop {
        // An inherited socket may be open, and stays so while its path is good.
        if !is_good().await {
            sockets::close(&socket);
            board.visitors.borrow_mut().set_listener(port, false, uptime());
            until(true).await;
        }
        if let Err(error) = sockets::open(&socket) {
            tracing::warn!("cannot open the TCP listener on {}: {error}", listener.listen);
            tokio::time::sleep(Duration::from_secs(10)).await;
            continue;
        }
        board.visitors.borrow_mut().set_listener(port, true, uptime());
        tokio::select! {
            () = crowd.accept(socket.clone(), greet) => tokio::time::sleep(Duration::from_millis(100)).await,
            () = until(false) => {}
        }
    }
}
