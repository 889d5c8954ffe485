//! The driver's hold on the node: netlink, the rules' thread and our device. It takes the snapshots.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;
use std::sync::Arc;

use tokio::task::AbortHandle;

use super::clients::ClientWatch;
use super::network::{self, Address, MOST_ARRIVALS};
use super::tap::TapDevice;
use crate::datapath::monitor::Read;
use crate::datapath::snapshot::{Interface, Network, Snapshot};
use crate::datapath::target::MOST_BALANCER_ADDRESSES;
use crate::health::Observation;
use crate::health::catalogue::checks::{NO_PERMISSION, PROBE_ERROR};
use crate::health::catalogue::datapath::{OUTSIDE_PROBE_OFF, OUTSIDE_PROBE_UNAVAILABLE};
use crate::kernel::Family;
use crate::kernel::net::{Net, sysctl};
use crate::kernel::netfilter::{Listener, listeners};
use crate::rules::{ChainStatus, Endpoints, Need, Rules, RulesetSnapshot};
use crate::well_known::EBPF_LINKS;
use crate::worker::Worker;

pub struct Host {
    pub net: Rc<Net>,
    pub rules: Worker<Rules>,
    /// With the task that reads it.
    device: RefCell<Option<(Rc<TapDevice>, AbortHandle)>>,
    last: RefCell<Option<Snapshot>>,
    pub clients: ClientWatch,
}

impl Host {
    pub fn new(rules: Worker<Rules>) -> Self {
        Self {
            net: Rc::default(),
            rules,
            device: RefCell::default(),
            last: RefCell::default(),
            clients: ClientWatch::default(),
        }
    }

    pub fn device(&self) -> Option<Rc<TapDevice>> {
        self.device.borrow().as_ref().map(|(device, _)| device.clone())
    }

    pub fn is_local(&self, address: IpAddr) -> bool {
        self.last.borrow().as_ref().is_some_and(|snapshot| snapshot.is_local(address))
    }

    /// Only the rules keep a packet to a load balancer's address from leaving the node, so they are read now.
    pub async fn is_translated(&self, target: SocketAddr) -> bool {
        let read = move |rules: &mut Rules| {
            let family = Family::of(target.ip());
            let RulesetSnapshot { proxy, ports, .. } = rules.snapshot(family, Need::Routine).ok()?;
            let service = ports.load_balancers.get(&target).filter(|service| service.endpoints == Endpoints::Some)?;
            let backends = rules.backends(family, service).ok()?;
            Some(
                proxy?.chain_status == ChainStatus::Intact
                    && backends.flushed.is_none()
                    && !backends.addresses.is_empty(),
            )
        };
        self.rules.run(read).await.unwrap_or(false)
    }

    pub async fn snapshot(&self, read: Read) -> Snapshot {
        let known = self.last.borrow().as_ref().map(|last| last.network.clone()).filter(|_| !read.network);
        let network = known.unwrap_or_else(|| Arc::new(self.network(&read)));
        let need = if read.urgent { Need::Urgent } else { Need::Routine };
        let from_rules = move |rules: &mut Rules| {
            (Family::ALL.map(|family| rules.snapshot(family, need).map_err(unreadable)), listeners())
        };
        let (rules, listeners) = self.rules.run(from_rules).await;

        let (listeners, own_listeners) = match (listeners, self.last.borrow().as_ref()) {
            (Ok(now), last) if last.is_none_or(|last| last.listeners != now) => (now.clone(), own_sockets(&now)),
            (_, last) => last.map(|last| (last.listeners.clone(), last.own_listeners.clone())).unwrap_or_default(),
        };
        let mapped = rules.iter().flatten().flat_map(|rules| rules.ports.load_balancers.keys());
        let wanted = mapped
            .filter(|address| read.ports.contains(&address.port()))
            .take(4 * MOST_BALANCER_ADDRESSES)
            .map(SocketAddr::ip);
        let mut snapshot = Snapshot {
            local_addresses: wanted
                .chain(read.addresses)
                .filter(|address| self.net.routes().is_local(*address))
                .collect(),
            return_paths: network
                .interfaces()
                .map(|it| (it.address, network::return_path(&self.net, it.address)))
                .collect(),
            unknown_nat: false,
            network,
            rules,
            listeners,
            own_listeners,
        };
        let family = snapshot.network.arrivals[0].family();
        if snapshot.proxy_has_no_rules() && snapshot.rules(family).is_some_and(|rules| rules.proxy.is_none()) {
            snapshot.unknown_nat = self.rules.run(move |rules| rules.has_nat_rules(family)).await.unwrap_or(false);
        }
        self.last.replace(Some(snapshot.clone()));
        snapshot
    }

    /// Reads the interfaces, and fits our device to them.
    fn network(&self, read: &Read) -> Network {
        let (net, device) = (&*self.net, self.maintain_device(read.outside_probe));
        let all = std::cell::LazyCell::new(|| network::all(net));
        let primary = Family::ALL.map(|family| network::primary(net, family));
        let find = |address: &IpAddr| {
            let mut known = primary.iter().flatten().chain(std::iter::once_with(|| all.iter()).flatten());
            match address.is_loopback() {
                true => Some(Address { address: *address, ..Address::loopback() }),
                false => net.routes().is_local(*address).then(|| known.find(|it| it.address == *address).cloned())?,
            }
        };
        let mut arrivals = network::arrivals(net, &read.checkers);
        let is_checked = !arrivals.is_empty();
        if !is_checked {
            // A node that has lost its default route still has its address.
            let first =
                primary.iter().flatten().next().or_else(|| all.first()).cloned().unwrap_or_else(Address::loopback);
            let expected = read.worked_at.iter().filter(|address| **address != first.address && !address.is_loopback());
            arrivals.extend([first.clone()].into_iter().chain(expected.filter_map(find)).take(MOST_ARRIVALS));
        }
        let asked = read.addresses.iter().filter_map(find);
        let mut others = Vec::from_iter(primary.iter().flatten().cloned().chain(asked));
        others.retain(|other| arrivals.iter().all(|known| known.address != other.address));

        let interface = |it: &Address, is_checked: bool| {
            let (family, subnet, link) = (Family::of(it.address), it.subnet(net), &it.link);
            let unavailable = |why: String| Observation::unknown(OUTSIDE_PROBE_UNAVAILABLE, why);
            // Under strict `rp_filter`, the uplink would drop our packets.
            let by_uplink = !(it.address.is_ipv4() && sysctl::strict_reverse_path(&link.name));
            let injection = device.clone().and_then(|device| match it.address.is_loopback() {
                true => Err(unavailable("nothing from outside can reach a loopback address".into())),
                false => device
                    .injection(subnet, link.index, by_uplink)
                    .map_err(|error| unavailable(format!("cannot route replies: {error}"))),
            });
            let (is_down, forwarding_off) = (!(link.up && link.carrier), sysctl::forwarding_off(family, &link.name));
            Interface {
                address: it.address,
                link: link.index,
                name: link.name.clone(),
                subnet,
                mtu: link.mtu,
                is_down,
                forwarding_off,
                is_checked,
                injection,
            }
        };
        let network = Network {
            arrivals: arrivals.iter().map(|it| interface(it, is_checked)).collect(),
            others: others.iter().map(|it| interface(it, false)).collect(),
            ebpf: EBPF_LINKS.iter().any(|name| net.links().by_name(name).is_ok()),
        };
        device.iter().for_each(|device| device.release(|subnet, _| network.interfaces().all(|it| it.subnet != subnet)));
        network
    }

    /// Creates, mends or removes the device, or says why there is none.
    fn maintain_device(&self, wanted: bool) -> Result<Rc<TapDevice>, Observation> {
        let mut slot = self.device.borrow_mut();
        slot.take_if(|(device, _)| !wanted || device.maintain().is_err()).inspect(|(_, reader)| reader.abort());
        if !wanted {
            return Err(Observation::unknown(OUTSIDE_PROBE_OFF, "outside_probe = false"));
        }
        if let Some((device, _)) = &*slot {
            return Ok(device.clone());
        }
        let device = TapDevice::create(self.net.clone()).map_err(|error| {
            let text = format!("cannot create a TAP device with /dev/net/tun: {error}");
            match error.kind() {
                io::ErrorKind::PermissionDenied => {
                    Observation::unknown(NO_PERMISSION, format!("{text}; this needs CAP_NET_ADMIN"))
                }
                _ => Observation::unknown(OUTSIDE_PROBE_UNAVAILABLE, text),
            }
        })?;
        *slot = Some((device.clone(), tokio::task::spawn_local(device.clone().listen()).abort_handle()));
        Ok(device)
    }
}

fn unreadable(error: io::Error) -> Observation {
    match error.kind() {
        io::ErrorKind::PermissionDenied => Observation::unknown(
            NO_PERMISSION,
            "the rules that hold the NodePorts cannot be read without CAP_NET_ADMIN",
        ),
        _ => Observation::unknown(PROBE_ERROR, format!("the rules cannot be read: {error}")),
    }
}

/// A socket that systemd kept over a restart may belong to another user, so only its inode tells.
fn own_sockets(listeners: &[Listener]) -> BTreeSet<u32> {
    let descriptors = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let inodes = descriptors.filter_map(|entry| {
        let target = std::fs::read_link(entry.path()).ok()?;
        target.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?.parse().ok()
    });
    inodes.filter(|inode| listeners.iter().any(|listener| listener.inode == *inode)).collect()
}
