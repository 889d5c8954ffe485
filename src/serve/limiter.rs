//! Accepting connections, with limits that a crowd of stalled clients cannot turn against the load balancer.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::convert::Infallible;
use std::net::{SocketAddr, TcpStream};
use std::rc::Rc;
use std::task::Poll;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::Full;
use hyper::body::{Body, Incoming};
use hyper::header::{CONNECTION, HeaderValue};
use hyper::{Request, Response, Version};
use hyper_util::rt::TokioIo;
use rustix::io::Errno;
use rustix::net::{SocketFlags, acceptfrom_with};
use socket2::Socket;
use tokio::task::{AbortHandle, spawn_local};

use super::link::{Activity, Link};
use crate::datapath::Checker;
use crate::time::{Uptime, uptime};

const MAX_HEADER: usize = 8 * 1024;
const HEADER_TIME: Duration = Duration::from_secs(5);
/// Longer than Envoy's 60 s between checks on one connection.
const IDLE_TIME: Duration = Duration::from_secs(120);

/// The open connections of one port. A new one is never turned away: the least promising old one is dropped.
pub struct ConnectionLimiter {
    limit: usize,
    next_id: Cell<u64>,
    members: RefCell<BTreeMap<u64, (Rc<Activity>, AbortHandle)>>,
    closing: Cell<bool>,
}

impl ConnectionLimiter {
    pub fn new(limit: usize) -> Rc<Self> {
        Rc::new(Self { limit, next_id: Cell::new(0), members: RefCell::default(), closing: Cell::new(false) })
    }

    /// Drops the clients that have run out of time. Call it about once a second.
    pub fn expire(&self, now: Uptime) {
        let over =
            |since: Option<Uptime>, limit: Duration| since.is_some_and(|since| now.saturating_sub(since) > limit);
        let late = |it: &Activity| over(it.owing_since.get(), HEADER_TIME) || over(it.answered_at.get(), IDLE_TIME);
        let mut members = self.members.borrow_mut();
        members.extract_if(.., |_, (activity, _)| late(activity)).for_each(|(_, (_, task))| task.abort());
    }

    /// Waits for the requests that are under way, and tells each client that it still answers to reconnect.
    pub async fn finish(&self) {
        self.closing.set(true);
        loop {
            tokio::time::sleep(Duration::from_millis(5)).await;
            if self.members.borrow().values().all(|(activity, _)| activity.owing_since.get().is_none()) {
                return;
            }
        }
    }

    fn make_room(&self) -> bool {
        let mut members = self.members.borrow_mut();
        let owing = members.values().filter(|(activity, _)| activity.owing_since.get().is_some()).count();
        // Drop from the larger group, so that neither stalled nor idle clients can push out all of the other kind.
        let since = |it: &Activity| match it.owing_since.get() {
            owed if owing * 2 > members.len() => owed,
            owed => it.answered_at.get().filter(|_| owed.is_none()),
        };
        let oldest = members.iter().filter_map(|(id, (activity, _))| Some((since(activity)?, *id))).min();
        oldest.and_then(|(_, id)| members.remove(&id)).map(|(_, task)| task.abort()).is_some()
    }

    /// Hands each connection to `serve`, with who made it if that is not this node. Ends if the socket closes.
    pub async fn accept<F: Future<Output = ()> + 'static>(
        self: &Rc<Self>,
        socket: Rc<Socket>,
        serve: impl Fn(Link, Option<Checker>) -> F,
    ) {
        let Ok(listener) = crate::kernel::process::watch_readable(socket) else { return };
        while let Ok(mut ready) = listener.readable().await {
            match acceptfrom_with(listener.get_ref(), SocketFlags::NONBLOCK | SocketFlags::CLOEXEC) {
                Ok((stream, peer)) => {
                    let stream = TcpStream::from(stream);
                    let outsider = peer.and_then(|peer| outsider(peer.try_into().ok()?, &stream));
                    self.admit(stream, |link| serve(link, outsider));
                    // Let it be served before the next is taken, so that a flood cannot push it out first.
                    yield_once().await;
                }
                Err(Errno::AGAIN) => ready.clear_ready(),
                Err(Errno::INVAL) => return,
                Err(Errno::MFILE | Errno::NFILE) if self.make_room() => yield_once().await,
                Err(_) => tokio::time::sleep(Duration::from_millis(10)).await,
            }
        }
    }

    fn admit<F: Future<Output = ()> + 'static>(self: &Rc<Self>, stream: TcpStream, serve: impl FnOnce(Link) -> F) {
        if self.members.borrow().len() >= self.limit {
            self.make_room();
        }
        let activity = Rc::new(Activity { owing_since: Cell::new(Some(uptime())), ..Activity::default() });
        let (id, crowd) = (self.next_id.replace(self.next_id.get() + 1), self.clone());
        let conversation = Box::pin(serve(Link::new(stream, activity.clone())));
        let task = spawn_local(async move {
            conversation.await;
            crowd.members.borrow_mut().remove(&id);
        });
        self.members.borrow_mut().insert(id, (activity, task.abort_handle()));
    }

    /// Speaks HTTP/1 until the client is done. Returns false if what it sent was not HTTP.
    pub async fn speak_http(
        &self,
        mut link: Link,
        answer: impl AsyncFn(Request<Incoming>) -> Response<Full<Bytes>>,
    ) -> bool {
        let (activity, has_body) = (link.activity.clone(), Cell::new(false));
        let service = hyper::service::service_fn(|request: Request<Incoming>| async {
            has_body.set(!request.body().is_end_stream());
            let asks_to_close = match request.headers().get(CONNECTION) {
                Some(wish) => wish.as_bytes().eq_ignore_ascii_case(b"close"),
                None => request.version() == Version::HTTP_10,
            };
            let mut response = answer(request).await;
            if asks_to_close || self.closing.get() {
                activity.is_last.set(true);
                response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
            }
            activity.answered(uptime());
            Ok::<_, Infallible>(response)
        });
        let mut http = hyper::server::conn::http1::Builder::new();
        // `expire` keeps the time limits, at no cost for each request.
        http.half_close(true).max_buf_size(MAX_HEADER).header_read_timeout(None).auto_date_header(false).writev(false);
        let result = http.serve_connection(TokioIo::new(&mut link), service).await;
        let garbled = result.is_err_and(|error| error.is_parse());
        if garbled || has_body.get() {
            activity.owing_since.set(Some(uptime()));
            let _ = Box::pin(tokio::time::timeout(Duration::from_secs(1), link.linger())).await;
        }
        !garbled
    }
}

fn outsider(peer: SocketAddr, stream: &TcpStream) -> Option<Checker> {
    let from = Some(peer.ip().to_canonical()).filter(|from| !from.is_loopback())?;
    let to = stream.local_addr().ok()?.ip().to_canonical();
    (from != to).then_some(Checker { from, to })
}

/// Goes to the back of the run queue. Unlike tokio's `yield_now`, it costs no call to epoll.
async fn yield_once() {
    let mut yielded = false;
    std::future::poll_fn(|cx| {
        if std::mem::replace(&mut yielded, true) {
            return Poll::Ready(());
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}
