//! The `http` check, and the request that the built-in checks make.

use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Empty};
use hyper::header::{CONNECTION, HOST, HeaderValue, USER_AGENT};
use hyper::{HeaderMap, Request};
use hyper_util::rt::TokioIo;
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::TlsConnector;

use super::{Context, tcp};
use crate::config::{HttpTarget, IDENTITY_HEADER};
use crate::datapath::Path;
use crate::health::Observation;
use crate::health::catalogue::checks::{BAD_BODY, BAD_RESPONSE, BAD_STATUS, SELF_LOOP, TLS_FAILED};
use crate::text::printable;

/// Of a longer body, the rest is not read.
const MAX_BODY: usize = 64 * 1024;
const MAX_HEADER: usize = 64 * 1024;
const LONG_REQUEST: Duration = Duration::from_secs(10);
/// A watch is silent for minutes. This ends one whose server has vanished within about 11 s.
const KEEPALIVE: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(5)).with_interval(Duration::from_secs(2)).with_retries(3);

pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: String,
}

#[derive(Clone)]
pub struct Client {
    pub target: HttpTarget,
    tls: Option<TlsConnector>,
    /// Set where the request must come from outside the node, as a client's does.
    outside: Option<Path>,
}

/// Takes a piece of the body, and says whether it wants more. The first piece is empty, and comes with the head.
type Sink<'a> = &'a mut dyn FnMut(&[u8]) -> bool;
type Head = hyper::http::response::Parts;

impl Client {
    pub fn new(target: HttpTarget, tls: Option<TlsConnector>) -> Self {
        Self { target, tls, outside: None }
    }

    /// Makes later requests take the way that a port's probes take.
    pub fn go_by(&mut self, path: Path) {
        if let Path::Outside(_, address) | Path::Inside(address) = path {
            (self.target.address, self.outside) = (address.into(), matches!(path, Path::Outside(..)).then_some(path));
        }
    }

    async fn connect(&self, timeout: Duration, context: &Context) -> Result<Box<dyn Stream>, Observation> {
        if let Some((path, connector)) = self.outside.zip(context.connector.get()) {
            let stream = connector.connect(path).await.map_err(|error| tcp::failure(&self.target.address, &error))?;
            return Ok(Box::new(stream));
        }
        let stream = tcp::connect(&self.target.address).await?;
        if timeout > LONG_REQUEST {
            let _ = SockRef::from(&stream).set_tcp_keepalive(&KEEPALIVE);
        }
        Ok(Box::new(stream))
    }

    pub fn loopback(port: u16, path: &'static str) -> Self {
        Self::new(HttpTarget::loopback(port, path), None)
    }

    pub async fn observe(&self, timeout: Duration, context: &Context) -> Observation {
        self.get(timeout, context).await.map_or_else(|failure| failure, |reply| self.judge(&reply, 200..300))
    }

    /// `usual` are the good statuses where the config lists none. The body may be private, so it is never quoted.
    pub fn judge(&self, reply: &Reply, usual: std::ops::Range<u16>) -> Observation {
        let (expect, said) = (&self.target.expect, format!("{} answers {}", self.target, reply.status));
        let good = if expect.status.is_empty() {
            usual.contains(&reply.status)
        } else {
            expect.status.contains(&reply.status)
        };
        match &expect.body {
            _ if !good => Observation::fail(BAD_STATUS, said),
            Some(text) if !reply.body.contains(text) => {
                Observation::fail(BAD_BODY, format!("{said} without \"{}\"", printable(text, 60)))
            }
            _ => Observation::pass(said),
        }
    }

    pub async fn get(&self, timeout: Duration, context: &Context) -> Result<Reply, Observation> {
        let mut body = Vec::new();
        let mut keep = |piece: &[u8]| {
            body.extend_from_slice(&piece[..piece.len().min(MAX_BODY - body.len())]);
            body.len() < MAX_BODY
        };
        let head = self.stream(timeout, context, &mut keep).await?;
        Ok(Reply { status: head.status.as_u16(), headers: head.headers, body: String::from_utf8_lossy(&body).into() })
    }

    /// Each request has a new connection: an old one would outlive a broken listener or firewall.
    pub async fn stream(&self, timeout: Duration, context: &Context, sink: Sink<'_>) -> Result<Head, Observation> {
        let work = async {
            let stream = self.connect(timeout, context).await?;
            let Some(tls) = &self.tls else { return self.exchange(stream, context, sink).await };
            let failed = |error: &dyn std::fmt::Display| {
                Observation::fail(TLS_FAILED, format!("{}: {}", self.target, printable(&error.to_string(), 200)))
            };
            let name = self.target.server_name().try_into().map_err(|error| failed(&error))?;
            let stream = Box::pin(tls.connect(name, stream)).await.map_err(|error| failed(&error))?;
            self.exchange(Box::new(stream), context, sink).await
        };
        // Boxed, so that a check that is waiting for its turn holds no buffers.
        Box::pin(tcp::within(timeout, &self.target, work)).await
    }

    async fn exchange(&self, stream: Box<dyn Stream>, context: &Context, sink: Sink<'_>) -> Result<Head, Observation> {
        let broken = |error: hyper::Error| Observation::fail(BAD_RESPONSE, format!("{}: {error}", self.target));
        let mut builder = hyper::client::conn::http1::Builder::new();
        let (mut sender, connection) =
            builder.max_buf_size(MAX_HEADER).handshake(TokioIo::new(stream)).await.map_err(broken)?;
        let talk = async {
            let (head, mut body) = sender.send_request(self.request(context)).await.map_err(broken)?.into_parts();
            if head.headers.get(IDENTITY_HEADER) == Some(&context.identity) {
                return Err(Observation::fail(SELF_LOOP, format!("{} is answered by nodegate itself", self.target)));
            }
            sink(&[]);
            while let Some(frame) = body.frame().await {
                if frame.map_err(broken)?.data_ref().is_some_and(|piece| !sink(piece)) {
                    break;
                }
            }
            Ok(head)
        };
        tokio::pin!(talk);
        tokio::select! {
            biased;
            result = &mut talk => result,
            // What it had already read, or its error, still reaches `talk`.
            _ = connection => talk.await,
        }
    }

    fn request(&self, context: &Context) -> Request<Empty<Bytes>> {
        let mut request = Request::new(Empty::new());
        *request.uri_mut() = self.target.path.clone();
        let headers = request.headers_mut();
        headers.clone_from(&self.target.headers);
        if let Ok(host) = HeaderValue::try_from(self.target.address.to_string()) {
            headers.entry(HOST).or_insert(host);
        }
        headers.entry(USER_AGENT).or_insert(HeaderValue::from_static(concat!("nodegate/", env!("CARGO_PKG_VERSION"))));
        headers.insert(CONNECTION, HeaderValue::from_static("close"));
        headers.insert(IDENTITY_HEADER, context.identity.clone());
        request
    }
}

trait Stream: AsyncRead + AsyncWrite + Unpin {}

impl<T: AsyncRead + AsyncWrite + Unpin> Stream for T {}
