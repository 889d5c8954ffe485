//! The port that the load balancer asks.

use std::rc::Rc;

use axum::Router;
use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::http::header::{HeaderValue, USER_AGENT};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodFilter, on};
use send_wrapper::SendWrapper;
use socket2::Socket;

use super::limiter::Connection;
use super::preamble::{self, Opening};
use super::{ConnectionLimiter, ResponseCache, http};
use crate::clients::RequestKind;
use crate::config::{LIVENESS_PATH, canonical_path};
use crate::datapath::Checker;
use crate::peers::{self, Answer};
use crate::time::uptime;

type Cache = SendWrapper<Rc<ResponseCache>>;

fn router(cache: Rc<ResponseCache>, answer_peer: impl Fn(&str) -> Answer + 'static) -> Router {
    let methods = MethodFilter::GET.or(MethodFilter::HEAD).or(MethodFilter::OPTIONS);
    let health = on(methods, |State(cache): State<Cache>, request| SendWrapper::new(health(cache, request)));
    let answer_peer = SendWrapper::new(Rc::new(answer_peer));
    // A peer is no load balancer, so it is not noted as a client. Without a question, the path may be an alias.
    let peer = on(methods, move |State(cache): State<Cache>, request: Request| {
        SendWrapper::new(async move {
            let Some(query) = request.uri().query().filter(|query| query.starts_with("checks=")) else {
                return self::health(cache, request).await;
            };
            if let Some(Some(who)) = request.extensions().get::<Option<Checker>>() {
                cache.clients.borrow_mut().note_peer(who.from, uptime());
            }
            serde_json::to_vec(&answer_peer(query)).unwrap_or_default().into_response()
        })
    });
    // A reload can add aliases and checks while a connection stays open, so the cache knows their paths.
    Router::new()
        .route("/healthz", health.clone())
        .route(peers::PATH, peer)
        .fallback(health)
        .with_state(SendWrapper::new(cache))
}

async fn health(cache: Cache, request: Request) -> Response {
    let now = uptime();
    let path = match canonical_path(request.uri().path()) {
        "*" | "" => "/",
        path => path,
    };
    let response = cache.settled_response(path, now).await;
    if let Some(Some(who)) = request.extensions().get::<Option<Checker>>() {
        let kind = match &response {
            None => RequestKind::WrongPath(path),
            Some(_) if path == LIVENESS_PATH => RequestKind::Liveness,
            Some(_) => RequestKind::Verdict(path),
        };
        let agent = request.headers().get(USER_AGENT).map_or(&[][..], HeaderValue::as_bytes);
        cache.clients.borrow_mut().note(*who, kind, agent, response.as_ref().map(|response| response.ok), now);
    }
    match response {
        Some(response) => response.into_response(),
        None => (StatusCode::NOT_FOUND, "not found: ask for /healthz\n").into_response(),
    }
}

pub async fn serve(
    socket: Rc<Socket>,
    limiter: Rc<ConnectionLimiter>,
    identity: HeaderValue,
    cache: Rc<ResponseCache>,
    answer_peer: impl Fn(&str) -> Answer + 'static,
) {
    let router = router(cache.clone(), answer_peer);
    limiter.accept(&socket, |it| serve_connection(it, router.clone(), identity.clone(), cache.clone())).await;
}

/// Also notes the clients that never make an HTTP request, as they may be load balancers with a wrong setting.
async fn serve_connection(mut connection: Connection, router: Router, identity: HeaderValue, cache: Rc<ResponseCache>) {
    let (remote, mut bytes) = (connection.remote, Vec::new());
    let kind = match preamble::read(&mut connection.stream, &mut bytes).await {
        Opening::Request(_) => match http::serve(connection, bytes, router, &identity).await {
            true => return,
            false => RequestKind::NotHttp,
        },
        Opening::Tls => RequestKind::Tls,
        Opening::Nothing => RequestKind::ConnectOnly,
        Opening::Broken => RequestKind::NotHttp,
    };
    if let Some(who) = remote {
        cache.clients.borrow_mut().note(who, kind, b"", None, uptime());
    }
}
