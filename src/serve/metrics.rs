//! The metrics port: the status, as Prometheus reads it.

use std::rc::Rc;

use axum::Router;
use axum::http::StatusCode;
use axum::http::header::{CONTENT_TYPE, HeaderValue};
use axum::routing::get;
use jiff::Timestamp;
use prometheus::core::Collector;
use prometheus::process_collector::ProcessCollector;
use prometheus::proto::{Counter, Gauge, LabelPair, Metric, MetricFamily, MetricType};
use prometheus::{Encoder, TEXT_FORMAT, TextEncoder};
use send_wrapper::SendWrapper;
use socket2::Socket;
use strum::VariantArray;

use super::{ConnectionLimiter, http};
use crate::health::State;
use crate::health::catalogue::checks::SHARED_FAILURE;
use crate::health::catalogue::node::{STATE_SET_ASIDE, STATE_UNWRITABLE};
use crate::health::names::PORT_PREFIX;
use crate::status::Status;

pub async fn serve(
    socket: Rc<Socket>,
    limiter: Rc<ConnectionLimiter>,
    identity: HeaderValue,
    status: impl Fn() -> Status + 'static,
) {
    let status = SendWrapper::new(Rc::new(status));
    let scrape = move || async move {
        // A scrape costs far more than a check, so the checks that are waiting go first.
        tokio::task::yield_now().await;
        ([(CONTENT_TYPE, TEXT_FORMAT)], render(&status()))
    };
    let router =
        Router::new().route("/metrics", get(scrape)).fallback((StatusCode::NOT_FOUND, "not found: ask for /metrics\n"));
    let serve = |connection| {
        let (router, identity) = (router.clone(), identity.clone());
        async move { _ = http::serve(connection, Vec::new(), router, &identity).await }
    };
    limiter.accept(&socket, serve).await;
}

struct Page(Vec<u8>);

type Labels<'a, const N: usize> = [(&'static str, &'a str); N];

impl Page {
    fn one(&mut self, name: &str, help: &str, value: impl Into<Option<f64>>) {
        self.many(name, help, value.into().map(|value| ([], value)));
    }

    /// A name that ends in `_total` is a counter.
    fn many<'a, const N: usize>(
        &mut self,
        name: &str,
        help: &str,
        samples: impl IntoIterator<Item = (Labels<'a, N>, f64)>,
    ) {
        let kind = if name.ends_with("_total") { MetricType::COUNTER } else { MetricType::GAUGE };
        let mut family = MetricFamily::default();
        family.set_name(format!("nodegate_{name}"));
        family.set_help(help.into());
        family.set_field_type(kind);
        family.set_metric(samples.into_iter().map(|(labels, value)| sample(kind, &labels, value)).collect());
        if !family.get_metric().is_empty() {
            self.write(&[family]);
        }
    }

    fn write(&mut self, families: &[MetricFamily]) {
        let _ = TextEncoder.encode(families, &mut self.0);
    }
}

fn sample(kind: MetricType, labels: &[(&str, &str)], value: f64) -> Metric {
    let label = |(name, text): &(&str, &str)| {
        let mut pair = LabelPair::default();
        pair.set_name((*name).into());
        pair.set_value((*text).into());
        pair
    };
    let mut metric = Metric::from_label(labels.iter().map(label).collect());
    if kind == MetricType::COUNTER {
        let mut counter = Counter::default();
        counter.set_value(value);
        metric.set_counter(counter);
    } else {
        let mut gauge = Gauge::default();
        gauge.set_value(value);
        metric.set_gauge(gauge);
    }
    metric
}

fn flag(value: bool) -> f64 {
    u8::from(value).into()
}

fn epoch(at: Option<Timestamp>) -> f64 {
    at.map_or(0.0, |at| at.as_millisecond() as f64 / 1000.0)
}

fn render(status: &Status) -> Vec<u8> {
    let mut page = Page(Vec::new());
    let (counts, boot) = (&status.counts, &status.boot);
    let each = |value: fn(&crate::status::Check) -> f64| {
        status.checks.iter().map(move |it| ([("check", it.name.as_str())], value(it)))
    };
    let states = status.checks.iter().flat_map(|check| {
        State::VARIANTS
            .iter()
            .map(|state| ([("check", check.name.as_str()), ("state", state.into())], flag(check.state == *state)))
    });
    let mut problems: Vec<&str> = status.lb_problems.iter().map(|problem| problem.reason.code).collect();
    problems.dedup();
    let state_problem = status.state_problem.as_ref().map(|problem| problem.reason);

    page.one("ready", "1 while /healthz says 200.", flag(status.ready));
    page.many(
        "not_ready_reason",
        "1 for the reason why the node is out.",
        status.cause.iter().map(|it| ([("reason", it.code.code)], 1.0)),
    );
    page.many(
        "transitions_total",
        "Changes of the verdict.",
        [([("to", "ready")], counts.to_ready as f64), ([("to", "not-ready")], counts.to_not_ready as f64)],
    );
    page.many(
        "out_seconds_total",
        "Time for which the node has been out, by reason.",
        counts.out_seconds.iter().map(|(reason, seconds)| ([("reason", reason.as_str())], *seconds)),
    );
    page.many("check_state", "1 for the state that the check is in.", states);
    page.many("check_failures_total", "Runs of the check that failed or warned.", each(|it| it.failures as f64));
    page.many("check_duration_seconds", "How long the check's last run took.", each(|it| it.duration_seconds));
    page.many("check_last_run_timestamp_seconds", "When the check last reported.", each(|it| epoch(it.last_run)));
    page.many("check_muted", "1 while the check is muted.", each(|it| flag(it.muted)));
    page.one("peers", "Peers that answer, of the few that this node asks.", status.peers.answering as f64);
    page.many(
        "shared_failure",
        "1 while the check fails here and on the peers too, so that the node stays in.",
        each(|it| flag(it.reason == SHARED_FAILURE)),
    );
    let ports = |value: fn(&crate::status::Check) -> Option<f64>| {
        status
            .checks
            .iter()
            .filter_map(move |it| Some(([("port", it.name.trim_start_matches(PORT_PREFIX))], value(it)?)))
    };
    page.many("port_success_ratio", "The share of requests that the port serves.", ports(|it| it.success_ratio));
    page.many("port_latency_seconds", "Time from a probe's SYN to its answer.", ports(|it| it.latency_seconds));
    page.one(
        "outside_probe_active",
        "1 while ports are probed from outside.",
        flag(status.outside_probe.as_ref().is_some_and(|it| it.passed())),
    );
    page.many(
        "lb_checks_total",
        "Checks from outside, by our answer.",
        [([("code", "200")], counts.lb_passed as f64), ([("code", "503")], counts.lb_refused as f64)],
    );
    page.one(
        "lb_last_check_timestamp_seconds",
        "When the last check came from outside; 0 if none has in this boot.",
        epoch(status.last_check.as_ref().map(|it| it.at)),
    );
    page.many(
        "lb_problem",
        "1 for each problem with the load balancer's checks.",
        problems.into_iter().map(|code| ([("reason", code)], 1.0)),
    );
    page.one("drained", "1 while the node is drained, for any reason.", flag(status.drain.is_some()));
    page.one(
        "drain_start_timestamp_seconds",
        "When the drain began; 0 if there is none.",
        epoch(status.drain.as_ref().map(|it| it.since)),
    );
    page.many(
        "config_reloads_total",
        "Reloads of the config.",
        [([("result", "ok")], counts.reloads as f64), ([("result", "error")], counts.failed_reloads as f64)],
    );
    page.one(
        "config_last_reload_successful",
        "0 while the current config is refused, and the last good one is in use.",
        flag(status.config_error.is_none()),
    );
    page.one("state_store_ok", "0 while state cannot be written.", flag(state_problem != Some(STATE_UNWRITABLE)));
    page.one(
        "state_set_aside",
        "1 if the state file could not be used at this start.",
        flag(state_problem == Some(STATE_SET_ASIDE)),
    );
    page.one("boot_timestamp_seconds", "When this boot began.", epoch(Some(boot.started_at)));
    page.one(
        "boot_recovery_seconds",
        "Time from boot to ready; missing until then.",
        boot.milestones.get("ready").copied(),
    );
    page.many(
        "boot_milestone_seconds",
        "Time from boot to each milestone that has been reached.",
        boot.milestones.iter().map(|(name, at)| ([("milestone", name.as_str())], *at)),
    );
    page.one("boot_recovery_overdue", "1 if this boot has not been ready by `recovery_deadline`.", flag(boot.overdue));
    page.one("boot_loop", "1 if the machine keeps rebooting.", flag(boot.looping));
    page.one("unclean_boots_total", "Boots that ended in a crash or a power cut.", boot.unclean as f64);
    page.many("build_info", "The version, as a label.", [([("version", status.version.as_str())], 1.0)]);
    page.write(&ProcessCollector::for_self().collect());
    page.0
}
