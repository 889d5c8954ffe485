//! An ingress is replaced while clients use it.

use std::thread::sleep;
use std::time::Duration;

use serde_json::json;

use crate::rig::{Lab, Mode, Plan, Service, Signal, pool, stays, until};
use crate::scenes::rolling_reboot::under_load;

/// How long a pod that is being deleted goes on serving.
const GRACE: Duration = Duration::from_secs(5);

in_each_mode!(a_terminating_pod_fails_its_local_service_and_no_other);

fn local(name: &str, node_port: u16) -> Service {
    Service::new(name, node_port).local().spec("type", "LoadBalancer")
}

fn a_terminating_pod_fails_its_local_service_and_no_other(mode: Mode) {
    let web = local("web", 30080).on(&[1, 2]);
    let services = vec![web.clone(), local("web-2", 30081).on(&[1]), local("elsewhere", 30082).on(&[2])];
    let lab = lab!(Plan { services, ..mode.into() });
    let gate = lab.nodegate(1, "ports = [30080, 30081]").becomes(200);
    lab.apply(&web.clone().terminating(1));
    gate.shows("[-]port/30080 failed: no-local-endpoints").stays(503, 2);
    assert!(gate.status()["cause"]["evidence"].as_str().unwrap().contains("healthCheckNodePort"));
    assert!(lab.client("10.80.0.11:30080"), "the pod still serves");
    assert_eq!(gate.get("/healthz/port/30081").code, 200);
    // The pod leaves the rules, and the port must not pass in between.
    lab.apply(&local("web", 30080).on(&[2]));
    stays("the port fails", 3, || gate.get("/healthz/port/30080").code == 503);
    lab.apply(&web);
    gate.becomes(200);
}

#[test]
fn a_health_check_port_that_was_silent_at_first_is_asked_again() {
    let web = local("web", 30080).on(&[1, 2]);
    let lab = lab!(Plan { services: vec![web.clone()], ..Mode::IptablesNft.into() });
    lab.signal("proxy1", Signal::STOP);
    let gate = lab.nodegate(1, "ports = [30080]\n[checks.service-proxy]\nrole = 'off'").becomes(200).stays(200, 5);
    lab.signal("proxy1", Signal::CONT);
    lab.apply(&web.terminating(1));
    gate.shows("[-]port/30080 failed: no-local-endpoints");
}

#[test]
fn an_ingress_behind_a_local_service_is_asked_at_its_pods_address() {
    let web = Service::new("web", 30080).local().on(&[1]);
    let lab = lab!(Plan { services: vec![web.clone()], ..Mode::Nftables.into() });
    lab.stop("pod1");
    lab.web("app", "p1", &["80"]);
    let health = "server { listen 8002; if (-f /run/lab/draining) { return 503 DRAINING; } return 200 LIVE; }";
    lab.nginx("health", "p1", health);
    let gate = lab.nodegate(1, "ports = [30080]").shows("[+]ingress ok").becomes(200);
    lab.write("draining", "");
    gate.shows("not ready: ingress-not-ready");
    // The port no longer leads to that pod, and works.
    lab.apply(&Service::new("web", 30080).on(&[2]));
    gate.becomes(200).shows("[+]ingress ok");
}

#[test]
fn a_service_that_takes_over_the_host_ports_fills_the_role_as_under_k3s() {
    let lab = lab!(Mode::IptablesNft);
    lab.stop("pod1");
    lab.web("svclb", "p1", &["80"]);
    lab.hostport(1, 80, 80);
    let gate = lab.nodegate(1, "").shows("[+]ingress ok").becomes(200);
    // kube-proxy puts its jump first, but portmap may have come later.
    lab.sh("n1", "iptables -t nat -I PREROUTING -j KUBE-SERVICES");
    lab.apply(&Service::new("traefik", 30090).on(&[2]).load_balancer("10.80.0.11"));
    let by_the_service = || gate.check("ingress")["evidence"].as_str().is_some_and(|it| it.contains("default/traefik"));
    until("the Service has port 80", by_the_service);
    gate.stays(200, 3);
    lab.remove_hostport(1, 80, 80);
    gate.stays(200, 3).stop().new_boot().start().becomes(200);
    until("the Service has port 80", by_the_service);
}

/// Traefik in each worker's pod, with its chart's ports, and HAProxy in front of the workers' `port`.
fn deploy(lab: &Lab, port: u16, traefik_grace: Duration, config: &str) {
    let routes = json!({"http": {
        "routers": {"all": {"rule": "PathPrefix(`/`)", "service": "app", "entryPoints": ["web"]}},
        "services": {"app": {"loadBalancer": {"servers": [{"url": "http://127.0.0.1"}]}}},
    }});
    let routes = lab.write("routes.yaml", &routes.to_string());
    let entry_point = |name: &str, port: u16| {
        let grace = format!("transport.lifecycle.requestacceptgracetimeout={}s", traefik_grace.as_secs());
        format!("--entrypoints.{name}.address=:{port} --entrypoints.{name}.{grace}")
    };
    // By default Traefik may answer /ping for 2 s before it has loaded its routes.
    let provider = format!("--providers.file.filename={routes} --providers.providersthrottleduration=10ms");
    let command = format!(
        "traefik --ping {} {} {provider} --global.checknewversion=false",
        entry_point("web", 8000),
        entry_point("traefik", 8080)
    );
    for n in [1, 2] {
        lab.stop(&format!("pod{n}"));
        lab.web(&format!("app{n}"), &format!("p{n}"), &["127.0.0.1:80"]);
        lab.spawn(&format!("traefik{n}"), &format!("p{n}"), &command);
        lab.nodegate(n, config);
    }
    for n in [1, 2] {
        let gate = lab.gate(n).becomes(200);
        until("Traefik is asked", || gate.check("ingress")["evidence"].as_str().is_some_and(|it| it.contains("/ping")));
    }
    let web = pool("web", 80, "option httpchk GET /healthz", "check port 10270 inter 500ms fall 2 rise 2");
    lab.haproxy(&web.replace(":30080", &format!(":{port}")));
}

fn roll(lab: &Lab, replace: impl Fn(u8)) {
    let outcome = under_load(lab, || {
        for n in [1, 2] {
            replace(n);
            let served = || lab.haproxy_stat("web", &format!("n{n}"), "stot").parse::<u64>().unwrap();
            let before = served();
            until("the worker carries traffic again", || served() > before + 50);
        }
    });
    assert!(
        outcome.sent > 200 && outcome.lost.is_empty(),
        "lost {} of {}: {:?}",
        outcome.lost.len(),
        outcome.sent,
        outcome.lost.first()
    );
}

/// The only warning is Traefik's own `/ping`, which no hostPort publishes.
#[test]
fn traefik_rolls_by_host_port_and_loses_no_request() {
    let lab = lab!(Plan { services: Vec::new(), proxies: &[1, 2], ..Mode::IptablesNft.into() });
    [1, 2].into_iter().for_each(|n| lab.hostport(n, 80, 8000));
    deploy(&lab, 80, GRACE, "");
    roll(&lab, |n| {
        lab.end(&format!("traefik{n}"), Signal::TERM);
        lab.remove_hostport(n, 80, 8000);
        sleep(Duration::from_secs(1));
        lab.hostport(n, 80, 8000);
        lab.start(&format!("traefik{n}"));
    });
}

/// The pod sleeps in its preStop hook, so the only warning is kube-proxy's `healthCheckNodePort`.
#[test]
fn traefik_rolls_as_a_local_service_and_loses_no_request() {
    let service = |workers: &[u8]| local("traefik", 30080).target(8000).on(workers);
    let lab = lab!(Plan { services: vec![service(&[1, 2])], proxies: &[1, 2], ..Mode::Nftables.into() });
    deploy(&lab, 30080, Duration::ZERO, "ports = [30080]");
    roll(&lab, |n| {
        lab.apply(&service(&[1, 2]).terminating(n));
        sleep(GRACE);
        lab.end(&format!("traefik{n}"), Signal::TERM);
        lab.apply(&service(&[3 - n]));
        lab.start(&format!("traefik{n}"));
        until("the pod is ready", || lab.get(&format!("n{n}"), &format!("10.244.{n}.2:8000")).code == 200);
        lab.apply(&service(&[1, 2]));
    });
}
