//! The port that the load balancer asks.

use std::rc::Rc;

use bytes::Bytes;
use http_body_util::Full;
use hyper::body::Incoming;
use hyper::header::{ALLOW, CONTENT_TYPE, HeaderValue, USER_AGENT};
use hyper::{Method, Request, Response, StatusCode};
use socket2::Socket;

use super::link::Link;
use super::preamble::{self, Opening};
use super::{ConnectionLimiter, ResponseCache};
use crate::clients::RequestKind;
use crate::config::IDENTITY_HEADER;
use crate::config::{LIVENESS_PATH, canonical_path};
use crate::datapath::Checker;
use crate::time::uptime;

pub struct CheckPort {
    pub cache: Rc<ResponseCache>,
    pub crowd: Rc<ConnectionLimiter>,
    pub identity: HeaderValue,
}

pub(super) fn plain_text(status: StatusCode, body: impl Into<Bytes>) -> Response<Full<Bytes>> {
    let mut response = Response::new(Full::new(body.into()));
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("text/plain"));
    response
}

impl CheckPort {
    pub async fn serve(self: Rc<Self>, socket: Rc<Socket>) {
        self.crowd.accept(socket, |link, outsider| self.clone().converse(link, outsider)).await;
    }

    async fn converse(self: Rc<Self>, mut link: Link, outsider: Option<Checker>) {
        let ask = match preamble::read(&mut link).await {
            Opening::Request(_) => {
                match self.crowd.speak_http(link, async |request| self.respond(&request, outsider).await).await {
                    true => return,
                    false => RequestKind::NotHttp,
                }
            }
            Opening::Tls => RequestKind::Tls,
            Opening::Nothing => RequestKind::ConnectOnly,
            Opening::Broken => RequestKind::NotHttp,
        };
        if let Some(who) = outsider {
            self.cache.clients.borrow_mut().note(who, ask, b"", None, uptime());
        }
    }

    async fn respond(&self, request: &Request<Incoming>, outsider: Option<Checker>) -> Response<Full<Bytes>> {
        let mut response = if request.headers().get(IDENTITY_HEADER) == Some(&self.identity) {
            // A proxy in between might drop the header from our answer, but it will keep the status.
            plain_text(StatusCode::LOOP_DETECTED, "nodegate is checking itself\n")
        } else if matches!(*request.method(), Method::GET | Method::HEAD | Method::OPTIONS) {
            self.answer(request, outsider).await
        } else {
            let mut refusal = plain_text(StatusCode::METHOD_NOT_ALLOWED, "use GET, HEAD or OPTIONS\n");
            refusal.headers_mut().insert(ALLOW, HeaderValue::from_static("GET, HEAD, OPTIONS"));
            refusal
        };
        response.headers_mut().insert(IDENTITY_HEADER, self.identity.clone());
        response
    }

    async fn answer(&self, request: &Request<Incoming>, outsider: Option<Checker>) -> Response<Full<Bytes>> {
        let now = uptime();
        let path = match canonical_path(request.uri().path()) {
            "*" | "" => "/",
            path => path,
        };
        let answer = self.cache.settled_answer(path, now).await;
        if let Some(who) = outsider {
            let ask = match &answer {
                None => RequestKind::WrongPath(path),
                Some(_) if path == LIVENESS_PATH => RequestKind::Liveness,
                Some(_) => RequestKind::Verdict(path),
            };
            let agent = request.headers().get(USER_AGENT).map_or(&[][..], HeaderValue::as_bytes);
            if self.cache.clients.borrow_mut().note(who, ask, agent, answer.as_ref().map(|answer| answer.ok), now) {
                self.cache.news.notify_one();
            }
        }
        match answer {
            Some(answer) if answer.ok => plain_text(StatusCode::OK, answer.body),
            Some(answer) => plain_text(StatusCode::SERVICE_UNAVAILABLE, answer.body),
            None => plain_text(StatusCode::NOT_FOUND, "not found: ask for /healthz\n"),
        }
    }
}
