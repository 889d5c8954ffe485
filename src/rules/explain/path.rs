//! What became of one packet.

use std::fmt;
use std::net::SocketAddr;
use std::time::Duration;

use ipnet::IpNet;

use crate::kernel::netfilter::Hook;

/// A TCP SYN from outside.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Syn {
    pub source: SocketAddr,
    pub destination: SocketAddr,
    /// Index of the link that the rules see it arrive on.
    pub interface: u32,
    /// Index of the link that real clients arrive on.
    pub uplink: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Path {
    /// None: no rule was found that stops it.
    pub stop: Option<DropRule>,
    /// What other chains would do to it, had `stop` let it pass. Only a simulation tells this.
    pub later: Vec<DropRule>,
    /// Where DNAT, a redirect or IPVS sent it.
    pub backend: Option<SocketAddr>,
    /// How far the kernel saw it get. None: it was not traced, or it never reached PREROUTING.
    pub progress: Option<Progress>,
    /// The trace saw a SYN-ACK on its way back.
    pub replied: bool,
    /// Whether its source was changed. None: it was not seen to leave the node's IP layer.
    pub masqueraded: Option<bool>,
    /// The tightest limit that it shares with other sources. Only a simulation tells this, not a trace.
    pub limit: Option<RateLimit>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RateLimit {
    /// The time that it allows for each packet.
    pub interval: Duration,
    /// The table and chain of the rule.
    pub place: String,
}

/// The last hook that a traced packet entered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Progress {
    pub hook: Hook,
    /// It also came out of that hook. After `Prerouting`, that means that routing dropped it (no route, forwarding
    /// off, `rp_filter`); after `Input` it was delivered here; after `Postrouting` it was sent on.
    pub passed: bool,
}

/// The rule or policy that stopped a packet. `Display` gives one line of evidence.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DropRule {
    /// `iptables-nft`, `iptables-legacy` or `nftables`.
    pub backend: &'static str,
    /// `ip`, `ip6`, `inet`, `bridge` or `netdev`.
    pub family: &'static str,
    pub table: String,
    pub chain: String,
    pub hook: Hook,
    /// With its comment. None: the chain's policy.
    pub rule: Option<String>,
    pub verdict: Verdict,
    /// It stops the SYN-ACK, not the SYN. What is said below of sources and links is then said of where that goes.
    pub of_reply: bool,
    /// A reverse path filter decided it.
    pub reverse_path: bool,
    /// Traced, or found by a simulation that understood every rule that could have decided otherwise. If not, a guess.
    pub certain: bool,
    pub owner: Owner,
    /// It depends on chance or on a rate, so other packets get through.
    pub random: bool,
    /// It depends on what a probe cannot imitate, such as a client's MAC address, TCP options or history.
    pub sender_matters: bool,
    /// A rule on the way would have treated it otherwise on `Syn::uplink`.
    pub interface_matters: bool,
    /// A rule on the way would have treated another source address otherwise.
    pub source_matters: bool,
    /// Source ranges that those rules name, where they could be read; at most 16. They tell a firewall that admits
    /// the clients from one that admits only pods or single hosts.
    pub sources: Vec<IpNet>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Drop,
    Reject,
    /// Handed to a program, which did not hand it back.
    Queue,
    /// Led past the rules that would translate it.
    Detour,
}

/// Whose rule it is, going by the names of tables and chains.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner {
    /// The host's firewall, or anybody else.
    Host,
    /// The network policy of the named CNI.
    NetworkPolicy(&'static str),
    /// Calico, for a pod's link that Felix has not programmed. That is no policy, and stops everybody.
    UnknownInterface,
    /// kube-proxy: the Service has no endpoints.
    NoEndpoints,
    /// kube-proxy: policy Local, and no endpoint here.
    NoLocalEndpoints,
    /// kube-proxy: `loadBalancerSourceRanges`.
    SourceRanges,
}

impl fmt::Display for DropRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} table {} {}, chain {}", self.backend, self.family, self.table, self.chain)?;
        if !self.chain.eq_ignore_ascii_case(self.hook.name()) {
            write!(f, " ({} hook)", self.hook.name())?;
        }
        write!(f, ": {}", self.rule.as_deref().unwrap_or("policy DROP"))?;
        f.write_str(match self.verdict {
            Verdict::Detour => " (keeps it from the port's own rules)",
            _ if self.of_reply => " (stops the reply)",
            _ => "",
        })
    }
}
