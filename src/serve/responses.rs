//! The check port's responses, made when the verdict changes and not when they are asked for.
//!
//! They hold check names and reason codes only, because some clusters open this port to the internet.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use tokio::sync::Notify;

use crate::clients::ClientTable;
use crate::config::{CHECK_PATH_PREFIX, LIVENESS_PATH, VERDICT_PATHS, canonical_path, port_of_path};
use crate::datapath::PortState;
use crate::health::catalogue::checks::{STALLED, STARTING};
use crate::health::catalogue::datapath::{PORT_NOT_SERVED, PORT_UNPROVEN};
use crate::health::{Reason, STALL, State, Verdict, names};
use crate::time::{Uptime, uptime};

/// Below the 1 s timeout of the strictest load balancers.
const CATCH_UP: Duration = Duration::from_millis(700);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CachedResponse {
    pub ok: bool,
    body: Bytes,
    /// A 503 only because our evidence is late, on a node that was working.
    provisional: bool,
}

impl IntoResponse for CachedResponse {
    fn into_response(self) -> Response {
        let status = if self.ok { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
        (status, [(CONTENT_TYPE, "text/plain")], self.body).into_response()
    }
}

#[derive(Default)]
pub struct ResponseTable {
    by_path: HashMap<String, CachedResponse>,
    drain: Option<Reason>,
}

fn line(name: &str, state: State, blocking: bool, reason: Reason) -> String {
    match state {
        State::Pass => format!("[+]{name} ok\n"),
        _ if blocking => format!("[-]{name} failed: {reason}\n"),
        State::Warn | State::Fail => format!("[!]{name} warning: {reason}\n"),
        _ => format!("[?]{name} unknown: {reason}\n"),
    }
}

fn conclude(mut body: String, drain: Option<Reason>, refusal: Option<Reason>, was_ready: bool) -> CachedResponse {
    if let Some(reason) = drain {
        body += &line("drain", State::Fail, true, reason);
    }
    let refusal = drain.or(refusal);
    body += &refusal.map_or("ready\n".into(), |reason| format!("not ready: {reason}\n"));
    let provisional = was_ready && refusal.is_some_and(|reason| [STALLED, STARTING].contains(&reason));
    CachedResponse { ok: refusal.is_none(), body: body.into(), provisional }
}

impl ResponseTable {
    /// `was_ready` is whether the node has been ready in this boot.
    pub fn new(verdict: &Verdict<'_>, drain: Option<Reason>, aliases: &[String], was_ready: bool) -> Self {
        let (mut by_path, mut all) = (HashMap::new(), String::new());
        for check in &verdict.checks {
            let reason = check.observation.reason;
            let show = |blocking: bool| match check.muted {
                true => format!("[!]{} muted: {reason}\n", check.name),
                false => line(check.name, check.state, blocking, reason),
            };
            if check.muted || check.state != State::Absent {
                all += &show(check.blocking);
            }
            let refusal = (!check.works && !check.muted).then_some(reason);
            by_path.insert(
                format!("{CHECK_PATH_PREFIX}{}", check.name),
                conclude(show(!check.works), drain, refusal, was_ready),
            );
        }
        let whole = conclude(all, drain, verdict.cause.as_ref().map(|cause| cause.observation.reason), was_ready);
        for path in VERDICT_PATHS.into_iter().chain(aliases.iter().map(String::as_str)) {
            by_path.insert(path.into(), whole.clone());
        }
        by_path.insert(
            LIVENESS_PATH.into(),
            CachedResponse { ok: true, body: Bytes::from_static(b"ok\n"), provisional: false },
        );
        Self { by_path, drain }
    }
}

/// The daemon stores the responses here, and the servers note which clients asked for them.
#[derive(Default)]
pub struct ResponseCache {
    pub answers: RefCell<ResponseTable>,
    /// None until the data path's first report.
    pub discovered: RefCell<Option<Arc<BTreeMap<u16, PortState>>>>,
    /// Discovered ports that the last process found working. That holds until this one has probed them.
    pub carried_ports: RefCell<Vec<u16>>,
    evaluated_at: Cell<Uptime>,
    pub posted: Notify,
    pub clients: RefCell<ClientTable>,
}

impl ResponseCache {
    /// The evaluation loop has just run, so the answers hold.
    pub fn confirm(&self, now: Uptime) {
        self.evaluated_at.set(now);
        self.posted.notify_waiters();
    }

    /// None for a path that is not served.
    pub fn response(&self, path: &str, now: Uptime) -> Option<CachedResponse> {
        let path = canonical_path(path);
        let known = self.answers.borrow().by_path.get(path).cloned();
        let response = known.or_else(|| Some(self.response_for_port(port_of_path(path)?, now)))?;
        let stalled = now.saturating_sub(self.evaluated_at.get()) > STALL;
        Some(if stalled { conclude(String::new(), None, Some(STALLED), true) } else { response })
    }

    /// Why traffic to a discovered port does not work.
    pub fn fault_of_port(&self, port: u16) -> Option<Reason> {
        let reason = match self.discovered.borrow().as_ref().map(|ports| ports.get(&port)) {
            Some(Some(state)) if state.observation.works() => return None,
            Some(Some(state)) => state.observation.reason,
            Some(None) => PORT_NOT_SERVED,
            None => PORT_UNPROVEN,
        };
        (reason != PORT_UNPROVEN || !self.carried_ports.borrow().contains(&port)).then_some(reason)
    }

    fn response_for_port(&self, port: u16, now: Uptime) -> CachedResponse {
        let exists = self.discovered.borrow().as_ref().is_some_and(|ports| ports.contains_key(&port));
        if exists {
            self.clients.borrow_mut().note_port(port, now);
        }
        let fault = self.fault_of_port(port);
        let body =
            line(&names::port(port), fault.map_or(State::Pass, |_| State::Fail), true, fault.unwrap_or(PORT_UNPROVEN));
        conclude(body, self.answers.borrow().drain, fault, false)
    }

    /// After a pause or a restart the checks report within moments, and some load balancers act on one 503.
    pub async fn settled_response(&self, path: &str, now: Uptime) -> Option<CachedResponse> {
        let response = self.response(path, now);
        if !response.as_ref().is_some_and(|response| response.provisional) {
            return response;
        }
        let settle = async {
            while self.response(path, uptime()).is_some_and(|response| response.provisional) {
                self.posted.notified().await;
            }
        };
        let _ = Box::pin(tokio::time::timeout(CATCH_UP, settle)).await;
        self.response(path, uptime())
    }
}
