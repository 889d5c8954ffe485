//! Firewalls that are off or flushed now, and will be back at the next boot.

use std::collections::BTreeMap;

use super::{Finding, lines_of, risk};
use crate::boot::facts::FIREWALL_UNITS;
use crate::systemd::{Bus, Unit};
use crate::text::printable;

/// Files of saved rules, and the unit that loads each.
const SAVED: [(&str, &str); 7] = [
    ("/etc/iptables/rules.v4", "netfilter-persistent.service"),
    ("/etc/iptables/rules.v6", "netfilter-persistent.service"),
    ("/etc/sysconfig/iptables", "iptables.service"),
    ("/etc/sysconfig/ip6tables", "ip6tables.service"),
    ("/var/lib/iptables/rules-save", "iptables-restore.service"),
    ("/etc/nftables.conf", "nftables.service"),
    ("/etc/sysconfig/nftables.conf", "nftables.service"),
];

/// `live` are the facts about the running firewall, if they could be read.
pub async fn risks(bus: &Bus, live: Option<BTreeMap<String, String>>) -> Vec<Finding> {
    let stops_in = |chain: &str| {
        let stops = |(item, value): (&String, &String)| {
            let fact = format!("{item} {value}").to_lowercase();
            fact.contains(&chain.to_lowercase()) && (fact.contains("drop") || fact.contains("reject"))
        };
        live.as_ref().is_none_or(|live| live.iter().any(stops))
    };
    let (mut found, mut disabled) = (Vec::new(), Vec::new());
    for unit in Unit::named(bus, FIREWALL_UNITS).await.unwrap_or_default().iter().filter(|unit| unit.exists) {
        let name = &unit.name;
        let enabled = unit.file_state(bus).await.is_ok_and(|state| state == "enabled");
        let switched_off =
            name == "ufw.service" && !lines_of("/etc/ufw/ufw.conf").iter().any(|line| line == "ENABLED=yes");
        // The others only load a file, and are judged by what is in it.
        let has_own_rules = ["firewalld.service", "ufw.service"].contains(&name.as_str());
        let advice = format!(
            "Run `systemctl disable {name}`, or start it now and allow the load balancer and the pods in its rules."
        );
        if !enabled || switched_off {
            disabled.push(name.clone());
        } else if !unit.is_active() && name != "iptables-restore.service" {
            found.push(risk(format!("{unit} but enabled, so that firewall returns at the next boot"), advice));
        } else if has_own_rules && !stops_in("") {
            found.push(risk(
                format!("{name} is enabled and its rules have been flushed, so they return at the next boot"),
                advice,
            ));
        }
    }
    for (file, loader) in SAVED.into_iter().filter(|(_, loader)| !disabled.iter().any(|name| name == loader)) {
        if let Some((_, rule)) = saved_stops(&lines_of(file)).into_iter().find(|(chain, _)| !stops_in(chain)) {
            found.push(risk(
                format!(
                    "{file} holds `{}`, which is not in force now but which {loader} loads at boot",
                    printable(&rule, 200)
                ),
                format!(
                    "Remove that rule from {file}, or load the file now and allow the load balancer and the pods in it."
                ),
            ));
        }
    }
    found
}

/// The rules and policies that stop incoming or forwarded packets, each with its chain, in either tool's syntax.
fn saved_stops(lines: &[String]) -> Vec<(String, String)> {
    let (mut stops, mut nft_chain, mut on_the_path) = (Vec::new(), String::new(), false);
    for line in lines {
        let words: Vec<&str> = line.split([' ', '\t', ';', '{', '}']).filter(|word| !word.is_empty()).collect();
        let after =
            |keyword: &str| words.iter().position(|word| *word == keyword).and_then(|at| words.get(at + 1).copied());
        if let Some(name) = after("chain") {
            (nft_chain, on_the_path) = (name.into(), false);
        }
        on_the_path |= matches!(after("hook"), Some("input" | "forward" | "prerouting"));
        let chain = after("-A").or(after("-I")).or(words.first().and_then(|word| word.strip_prefix(':')));
        let has = |targets: [&str; 2]| words.iter().any(|word| targets.contains(word));
        match chain {
            Some(chain @ ("INPUT" | "FORWARD")) if has(["DROP", "REJECT"]) => stops.push((chain.into(), line.clone())),
            None if on_the_path && has(["drop", "reject"]) => stops.push((nft_chain.clone(), line.clone())),
            _ => {}
        }
    }
    stops
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chains(text: &str) -> Vec<String> {
        saved_stops(&text.lines().map(String::from).collect::<Vec<_>>()).into_iter().map(|(chain, _)| chain).collect()
    }

    #[test]
    fn finds_only_what_stops_incoming_or_forwarded_packets() {
        let iptables = ":INPUT ACCEPT [0:0]\n:FORWARD DROP [0:0]\n-A OUTPUT -j REJECT\n[3:4] -A INPUT -j REJECT --reject-with icmp-host-prohibited";
        assert_eq!(chains(iptables), ["FORWARD", "INPUT"]);
        let nft = "table inet f {\n chain out {\n type filter hook output priority 0; policy drop;\n }\n chain in {\n type filter hook input priority 0;\n reject\n }\n}";
        assert_eq!(chains(nft), ["in"]);
    }
}
