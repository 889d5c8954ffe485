//! The health endpoints of well-known ingress controllers, and how to tell them from strangers.

use crate::checks::http::Reply;

pub struct Product {
    pub name: &'static str,
    pub port: u16,
    pub path: &'static str,
    /// Whether this is what the product says, ready or not.
    pub speaks: fn(&Reply) -> bool,
    /// The port is popular, so a server that says yes to every path must be ruled out.
    pub crowded: bool,
}

pub const PRODUCTS: [Product; 9] = [
    Product { name: "ingress-nginx", port: 10254, path: "/healthz", speaks: kubernetes_healthz, crowded: false },
    Product { name: "HAProxy Ingress", port: 10253, path: "/healthz", speaks: yes_or_no, crowded: false },
    Product { name: "HAProxy", port: 1042, path: "/healthz", speaks: yes_or_no, crowded: false },
    Product { name: "Traefik", port: 8080, path: "/ping", speaks: traefik, crowded: true },
    Product { name: "Traefik", port: 9000, path: "/ping", speaks: traefik, crowded: true },
    Product { name: "Envoy", port: 8002, path: "/ready", speaks: envoy, crowded: false },
    Product { name: "Envoy Gateway", port: 19003, path: "/ready", speaks: envoy, crowded: false },
    Product { name: "Envoy Gateway", port: 19001, path: "/ready", speaks: envoy, crowded: false },
    Product { name: "Istio", port: 15021, path: "/healthz/ready", speaks: yes_or_no, crowded: false },
];

fn kubernetes_healthz(reply: &Reply) -> bool {
    (reply.status == 200 && reply.body.trim() == "ok") || matches!(reply.status, 500 | 503)
}

fn yes_or_no(reply: &Reply) -> bool {
    matches!(reply.status, 200 | 500 | 503)
}

fn traefik(reply: &Reply) -> bool {
    matches!((reply.status, reply.body.trim()), (200, "OK") | (503, "Service Unavailable"))
}

fn envoy(reply: &Reply) -> bool {
    let states = ["LIVE", "DRAINING", "INITIALIZING", "PRE_INITIALIZING"];
    let signed = reply.headers.get("server").is_some_and(|server| server == "envoy");
    matches!(reply.status, 200 | 503) && (signed || states.contains(&reply.body.trim()))
}
