//! LoadBalancer Services that have no address, through kubectl. Only `doctor --kubeconfig` ever does this.

use std::path::Path;
use std::process::Stdio;

use anyhow::{Context, Result, anyhow, ensure};
use jiff::Timestamp;
use serde_json::Value;

use super::{Finding, PATIENCE, Severity};
use crate::health::catalogue::node::{KUBECTL_FAILED, SERVICE_PENDING};
use crate::text::printable;
use crate::time::human;

pub async fn pending(kubeconfig: Option<&Path>, check_port: u16) -> Vec<Finding> {
    let Some(kubeconfig) = kubeconfig else { return Vec::new() };
    let services = async {
        match list(kubeconfig, "services?fieldSelector=spec.type=LoadBalancer").await {
            // Kubernetes has had this selector since 1.31.
            Err(error) if error.to_string().contains("BadRequest") => list(kubeconfig, "services").await,
            listed => listed,
        }
    };
    let (services, events) =
        tokio::join!(in_time(services), in_time(list(kubeconfig, "events?fieldSelector=involvedObject.kind=Service")));
    match services {
        Ok(services) => services
            .iter()
            .filter(|service| is_pending(service))
            .map(|service| describe(service, &events, check_port))
            .collect(),
        Err(error) => vec![Finding::new(Severity::Warning, KUBECTL_FAILED, format!("{error:#}"))],
    }
}

async fn in_time(listing: impl Future<Output = Result<Vec<Value>>>) -> Result<Vec<Value>> {
    tokio::time::timeout(PATIENCE, listing)
        .await
        .unwrap_or_else(|_| Err(anyhow!("the API server did not answer within {}", human(PATIENCE))))
}

/// `--raw` skips kubectl's discovery, which is slow.
async fn list(kubeconfig: &Path, what: &str) -> Result<Vec<Value>> {
    let mut kubectl = tokio::process::Command::new("kubectl");
    kubectl.arg("--kubeconfig").arg(kubeconfig).args(["get", "--raw", &format!("/api/v1/{what}")]);
    let output = kubectl.stdin(Stdio::null()).kill_on_drop(true).output().await.context("cannot run kubectl")?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "kubectl says: {}", printable(complaint.lines().last().unwrap_or_default(), 300));
    let mut list: Value = serde_json::from_slice(&output.stdout).context("kubectl did not print JSON")?;
    Ok(list.get_mut("items").and_then(Value::as_array_mut).map(std::mem::take).unwrap_or_default())
}

fn is_pending(service: &Value) -> bool {
    service["spec"]["type"] == "LoadBalancer"
        && service["status"]["loadBalancer"]["ingress"].as_array().is_none_or(Vec::is_empty)
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn time(value: &Value) -> Option<Timestamp> {
    text(value).parse().ok()
}

fn last_event(service: &Value, events: &[Value]) -> Option<String> {
    let own = &service["metadata"];
    let is_about = |event: &&Value| {
        let about = &event["involvedObject"];
        // An event with another uid is about an earlier Service of this name.
        about["name"] == own["name"]
            && about["namespace"] == own["namespace"]
            && (about["uid"].is_null() || about["uid"] == own["uid"])
    };
    let when = |event: &Value| {
        let times = [
            &event["series"]["lastObservedTime"],
            &event["lastTimestamp"],
            &event["eventTime"],
            &event["metadata"]["creationTimestamp"],
        ];
        times.into_iter().find_map(time)
    };
    // Before each retry a controller says that it is "ensuring" the load balancer, which would hide why it fails.
    let event = events.iter().filter(is_about).max_by_key(|event| (event["type"] == "Warning", when(event)))?;
    Some(format!("{}: {}", text(&event["reason"]), printable(text(&event["message"]), 500)))
}

fn describe(service: &Value, events: &Result<Vec<Value>>, check_port: u16) -> Finding {
    let (metadata, spec) = (&service["metadata"], &service["spec"]);
    let age = time(&metadata["creationTimestamp"])
        .and_then(|created| Timestamp::now().duration_since(created).try_into().ok());
    let (event, cure) = match events.as_deref().map(|events| last_event(service, events)) {
        Ok(Some(event)) => (
            format!("the controller's last event is {event}"),
            "Fix what the event names, such as a permission that the cloud controller lacks.",
        ),
        Ok(None) => (
            "there is no event about it".into(),
            "No controller has acted on it. Install the cloud controller, or find out why it is not running.",
        ),
        Err(error) => (format!("its events could not be read ({error:#})"), "See `kubectl describe service`."),
    };
    let evidence = format!(
        "Service {}/{} is {} old and has no address; {event}",
        text(&metadata["namespace"]),
        text(&metadata["name"]),
        human(age.unwrap_or_default())
    );

    let ports = spec["ports"].as_array().into_iter().flatten().filter(|port| port["nodePort"].is_u64());
    let routes: Vec<String> =
        ports.clone().map(|port| format!("{} to NodePort {}", port["port"], port["nodePort"])).collect();
    let tcp = ports.clone().find(|port| port["protocol"] == "TCP");
    let path = tcp.map_or("/healthz".into(), |port| format!("/healthz/port/{}", port["nodePort"]));
    let own = match routes.is_empty() {
        true => "For a load balancer of your own it needs NodePorts: set allocateLoadBalancerNodePorts.".into(),
        false => format!(
            "Or use a load balancer of your own: forward {}, and check HTTP {path} on port {check_port}.",
            routes.join(" and ")
        ),
    };
    Finding::new(Severity::Error, SERVICE_PENDING, evidence).advising(format!("{cure} {own}"))
}
