//! What the traffic depends on, as text that can be compared with the last good state.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::read_trimmed;
use crate::kernel::net::{Link, Net, Tap};
use crate::kernel::{Family, netfilter};
use crate::rules::Rules;
use crate::systemd::{Bus, Unit};
use crate::well_known::NODE_PORTS;
use crate::worker::Worker;

/// By group, then by item. A group that could not be read is missing, and so is never compared.
pub type Facts = BTreeMap<String, BTreeMap<String, String>>;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Change {
    pub item: String,
    pub was: Option<String>,
    pub now: Option<String>,
}

impl std::fmt::Display for Change {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match (&self.was, &self.now) {
            (Some(was), Some(now)) => write!(f, "{}: was {was}, now {now}", self.item),
            (Some(was), None) => write!(f, "{}: gone, was {was}", self.item),
            (_, now) => write!(f, "{}: new, {}", self.item, now.as_deref().unwrap_or_default()),
        }
    }
}

/// Likely culprits first.
const GROUPS: [&str; 9] = ["sysctl", "swap", "firewall", "unit", "link", "module", "route", "listener", "kernel"];
const SYSCTLS: [&str; 9] = [
    "net.ipv4.ip_forward",
    "net.ipv6.conf.all.forwarding",
    "net.ipv6.conf.all.disable_ipv6",
    "net.ipv4.conf.all.rp_filter",
    "net.ipv4.conf.all.route_localnet",
    "net.bridge.bridge-nf-call-iptables",
    "net.bridge.bridge-nf-call-ip6tables",
    "net.ipv4.vs.conntrack",
    "net.netfilter.nf_conntrack_max",
];
const MODULES: [&str; 12] = [
    "br_netfilter",
    "bridge",
    "overlay",
    "nf_conntrack",
    "nf_nat",
    "nf_tables",
    "ip_tables",
    "ip_vs",
    "vxlan",
    "wireguard",
    "ipip",
    "geneve",
];
pub const FIREWALL_UNITS: &[&str] = &[
    "firewalld.service",
    "ufw.service",
    "nftables.service",
    "iptables.service",
    "ip6tables.service",
    "netfilter-persistent.service",
    "iptables-restore.service",
];
const MAX_ITEMS: usize = 1000;

pub fn sysctl(name: &str) -> Option<String> {
    read_trimmed(format!("/proc/sys/{}", name.replace('.', "/")))
}

pub fn active_swap() -> Vec<String> {
    first_words("/proc/swaps").into_iter().skip(1).collect()
}

pub fn loaded_modules() -> Vec<String> {
    first_words("/proc/modules")
}

fn first_words(path: &str) -> Vec<String> {
    read_trimmed(path)
        .unwrap_or_default()
        .lines()
        .filter_map(|line| line.split_whitespace().next())
        .map(Into::into)
        .collect()
}

fn add(facts: &mut Facts, group: &str, items: impl IntoIterator<Item = (String, String)>) {
    facts.entry(group.into()).or_default().extend(items.into_iter().take(MAX_ITEMS));
}

/// `units` are the names or patterns of the units that the checks watch.
pub async fn gather(units: &[&str], own_ports: Vec<u16>, rules: &Worker<Rules>, bus: &Bus) -> Facts {
    let mut facts = rules
        .run(move |rules| {
            let mut facts = Facts::new();
            add(&mut facts, "sysctl", SYSCTLS.iter().filter_map(|name| Some((name.to_string(), sysctl(name)?))));
            add(&mut facts, "swap", active_swap().into_iter().map(|device| (device, "on".into())));
            let modules = loaded_modules().into_iter().filter(|name| MODULES.contains(&name.as_str()));
            add(&mut facts, "module", modules.map(|name| (name, "loaded".into())));
            add(&mut facts, "kernel", [("release".into(), rustix::system::uname().release().to_string_lossy().into())]);
            if let Ok(firewall) = rules.facts() {
                add(&mut facts, "firewall", firewall);
            }
            if let Ok(mut listeners) = netfilter::listeners() {
                // Higher ports belong to Services, or are picked at random.
                listeners
                    .retain(|it| it.address.port() < *NODE_PORTS.start() && !own_ports.contains(&it.address.port()));
                add(&mut facts, "listener", listeners.iter().map(|it| (it.address.to_string(), "listening".into())));
            }
            facts
        })
        .await;

    if let Ok(Ok(routing)) = tokio::task::spawn_blocking(routing).await {
        facts.extend(routing);
    }
    if let Ok(states) = unit_states(units, bus).await {
        add(&mut facts, "unit", states);
    }
    facts
}

/// The main table's routes, and the link that has the default route.
fn routing() -> std::io::Result<Facts> {
    let (net, mut facts, mut routes) = (Net::default(), Facts::new(), Vec::new());
    let links = net.links().all()?;
    let link = |index| links.iter().find(|link| link.index == index);
    for family in Family::ALL {
        net.routes().each_in_main(family, |route| {
            let (to, device) = (route.destination, link(route.link).map_or("", |link| &link.name));
            // Each pod may have a route of its own, to one address.
            if to.prefix_len() < to.max_prefix_len() && !is_link_local(&to) && !device.starts_with(Tap::PREFIX) {
                let via = route.gateway.map(|gateway| format!("via {gateway} ")).unwrap_or_default();
                routes.push((to.to_string(), format!("{via}dev {device}")));
            }
        })?;
    }
    add(&mut facts, "route", routes);
    if let Some(Link { name, mtu, .. }) =
        Family::ALL.iter().find_map(|family| link(net.routes().default(*family)?.link))
    {
        add(&mut facts, "link", [("uplink".into(), name.clone()), ("uplink MTU".into(), mtu.to_string())]);
        for key in ["rp_filter", "forwarding"] {
            let value = read_trimmed(format!("/proc/sys/net/ipv4/conf/{name}/{key}"));
            add(&mut facts, "link", value.map(|value| (format!("uplink {key}"), value)));
        }
    }
    Ok(facts)
}

fn is_link_local(network: &ipnet::IpNet) -> bool {
    matches!(network.addr(), std::net::IpAddr::V6(address) if address.is_unicast_link_local() || address.is_multicast())
}

async fn unit_states(watched: &[&str], bus: &Bus) -> zbus::Result<Vec<(String, String)>> {
    let all = [watched, FIREWALL_UNITS, &["docker.service"]].concat();
    let (patterns, names): (Vec<&str>, Vec<&str>) = all.into_iter().partition(|name| name.contains('*'));
    let mut states = Vec::new();
    // Asking by name loads a unit that is disabled, which is just what we want to see.
    for unit in [Unit::named(bus, &names).await?, Unit::matching(bus, &patterns).await?].concat() {
        if unit.exists {
            states.push((unit.name.clone(), format!("{}, {}", unit.state, unit.file_state(bus).await?)));
        }
    }
    Ok(states)
}

/// `suspicion` is the evidence of the present failure: what it mentions comes first.
pub fn compare(good: &Facts, present: &Facts, suspicion: &str) -> Vec<Change> {
    let mut changes = Vec::new();
    for group in GROUPS {
        let (Some(good), Some(present)) = (good.get(group), present.get(group)) else { continue };
        for item in good.keys().chain(present.keys()).collect::<BTreeSet<_>>() {
            let (was, now) = (good.get(item).cloned(), present.get(item).cloned());
            // New routes come with new nodes, and neither they nor new listeners or modules stop traffic.
            let harmless = was.is_none() && matches!(group, "route" | "listener" | "module");
            if was != now && !harmless {
                let subject = item.trim_start_matches("drops in ").trim_start_matches("policy of ");
                let mentioned = suspicion.contains(subject.trim_end_matches(".service"));
                // What a component sets up as it starts is missing because it has not started.
                let echo = now.is_none() && matches!(group, "sysctl" | "firewall");
                changes.push(((!mentioned, echo), Change { item: format!("{group} {item}"), was, now }));
            }
        }
    }
    changes.sort_by_key(|(order, _)| *order);
    changes.into_iter().map(|(_, change)| change).collect()
}
