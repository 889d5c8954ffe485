//! The `api-server` warning: can this node reach the API server that its kube-proxy uses?

use std::time::Duration;

use super::http::Client;
use super::{Context, tls};
use crate::config::{HttpTarget, Trust};
use crate::health::catalogue::checks::{API_SERVER_UNREACHABLE, PROBE_ERROR};
use crate::health::{Observation, Outcome};

pub async fn observe(timeout: Duration, context: &Context) -> Observation {
    let Some(address) = context.api_server.borrow().clone() else {
        return Observation::absent("there is no kube-proxy to learn the API server's address from");
    };
    // A whole request, because a bare connection counts in the API server's TLS error metric. It sends no secret.
    let target =
        HttpTarget { tls: Some(Trust::Anybody), ..HttpTarget::new(address, hyper::Uri::from_static("/livez/ping")) };
    let client = match tls::connector(&Trust::Anybody) {
        Ok(tls) => Client::new(target, Some(tls)),
        Err(error) => return Observation::unknown(PROBE_ERROR, error.to_string()),
    };
    match client.get(timeout, context).await {
        // Without anonymous access it says 401, which is an answer too.
        Ok(_) => Observation::pass(format!("{} answers", client.target.address)),
        Err(seen) if seen.outcome == Outcome::Unknown => seen,
        Err(seen) => Observation::warn(API_SERVER_UNREACHABLE, seen.evidence),
    }
}
