//! Serves an axum router on one accepted connection.
//!
//! axum wants state and futures that can move between threads. All of ours stay on the one thread that answers, so
//! the routers put them in a `SendWrapper`, which checks that at run time.

use std::cell::Cell;
use std::convert::Infallible;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use axum::Router;
use axum::http::header::{CONNECTION, HeaderValue};
use axum::http::{Request, StatusCode};
use axum::response::IntoResponse;
use hyper::service::{Service, service_fn};
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, ReadBuf};
use tokio::time::Instant;

use super::limiter::{Connection, Phase};
use crate::config::IDENTITY_HEADER;

const MAX_HEADER: usize = 8 * 1024;

/// `start` is what has already been read of the request. Returns false if the client did not speak HTTP/1.
pub async fn serve(mut connection: Connection, start: Vec<u8>, router: Router, identity: &HeaderValue) -> bool {
    let Connection { stream, remote, phase, limiter } = &mut connection;
    let router = TowerToHyperService::new(router);
    let service = service_fn(|mut request: Request<_>| async {
        let mut response = if request.headers().get(IDENTITY_HEADER) == Some(identity) {
            // A proxy in between might drop the header from our response, but it will keep the status.
            (StatusCode::LOOP_DETECTED, "nodegate is checking itself\n").into_response()
        } else {
            request.extensions_mut().insert(*remote);
            router.call(request).await?
        };
        response.headers_mut().insert(IDENTITY_HEADER, identity.clone());
        if limiter.closing.get() {
            response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        }
        phase.set(Phase::Idle(Instant::now()));
        Ok::<_, Infallible>(response)
    });
    let (reader, writer) = stream.split();
    let io = tokio::io::join(PhaseReader { reader, start, phase }, writer);
    let mut http = hyper::server::conn::http1::Builder::new();
    // hyper's own timer cannot tell an idle connection from a slow request, so the limiter keeps the time.
    http.half_close(true).max_buf_size(MAX_HEADER).header_read_timeout(None).auto_date_header(false).writev(false);
    let result = http.serve_connection(TokioIo::new(io), service).await;
    connection.close(Duration::from_secs(1)).await;
    !result.is_err_and(|error| error.is_parse())
}

/// Yields `start` before the socket's bytes, and notes when a new request begins on an idle connection.
struct PhaseReader<'a, R> {
    reader: R,
    start: Vec<u8>,
    phase: &'a Cell<Phase>,
}

impl<R: AsyncRead + Unpin> AsyncRead for PhaseReader<'_, R> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        if !self.start.is_empty() {
            let fits = buf.remaining().min(self.start.len());
            buf.put_slice(&self.start[..fits]);
            self.start = self.start[fits..].to_vec();
            return Poll::Ready(Ok(()));
        }
        let result = Pin::new(&mut self.reader).poll_read(cx, buf);
        if result.is_ready() && self.phase.get().is_idle() {
            self.phase.set(Phase::Request(Instant::now()));
        }
        result
    }
}
