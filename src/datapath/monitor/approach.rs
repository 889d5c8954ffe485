//! Whether a port is probed from outside or from the node itself.

use std::net::SocketAddr;

use super::reviewer::Reviewer;
use crate::datapath::diagnosis::Doubt;
use crate::datapath::snapshot::Injection;
use crate::datapath::target::Target;
use crate::datapath::{Path, Server};
use crate::health::Observation;
use crate::health::catalogue::datapath::OUTSIDE_PROBE_INCONCLUSIVE;
use crate::rules::{ChainStatus, Endpoints};

#[derive(Default)]
pub struct Approach {
    /// Why the probe from outside does not count.
    doubt: Option<String>,
    /// The probe must arrive on our own device, and not on the uplink.
    by_device: bool,
}

pub struct Paths {
    pub outside: Option<Path>,
    pub inside: Option<SocketAddr>,
    /// The way of the probes that count.
    pub chosen: Path,
}

impl Approach {
    pub fn is_in_doubt(&self) -> bool {
        self.doubt.is_some()
    }

    /// Returns whether the probes that count now take another way.
    pub fn reconsider(&mut self, doubt: Option<Doubt>) -> bool {
        let before = (self.by_device, self.is_in_doubt());
        self.by_device |= doubt == Some(Doubt::ReversePath);
        self.doubt = match doubt {
            Some(Doubt::Stop(why) | Doubt::Untried(why)) => Some(why),
            _ => None,
        };
        before != (self.by_device, self.is_in_doubt())
    }

    pub fn paths(&self, target: &Target, server: &Server, reviewer: &Reviewer) -> Paths {
        let injection = target.interface.injection.as_ref().ok().filter(|_| reviewer.outside_limit().is_none());
        let outside = injection.map(|injection| {
            let redirect = injection.redirect.filter(|_| !self.by_device);
            Path::Outside(Injection { redirect, ..*injection }, target.address)
        });
        let is_translated = target.endpoints() == Some(Endpoints::Some) && target.proxy == Some(ChainStatus::Intact);
        let inside = match server {
            // Under policy Local, a connection from this node to its own address would reach other nodes' pods too.
            Server::Service { local: true, backends, .. } => backends.first().copied(),
            _ => (target.is_local || is_translated || target.proxy.is_none()).then_some(target.address),
        };
        let chosen = outside.filter(|_| !self.is_in_doubt()).or(inside.map(Path::Inside)).unwrap_or(Path::Nowhere);
        Paths { outside, inside, chosen }
    }

    /// Why the port is not probed from outside.
    pub fn fallback(&self, target: &Target, reviewer: &Reviewer) -> Option<Observation> {
        let limit =
            reviewer.outside_limit().map(|it| format!("it would use up the clients' rate limit in {}", it.place));
        let why = limit.or(self.doubt.clone()).map(|why| Observation::unknown(OUTSIDE_PROBE_INCONCLUSIVE, why));
        target.interface.injection.clone().err().or(why)
    }
}
