//! Our TAP device: packets in and out, the filters that redirect them, and the source addresses that are routed to it.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::Range;
use std::rc::Rc;

use ipnet::IpNet;
use tokio::sync::mpsc;

use crate::datapath::snapshot::Injection;
use crate::kernel::Family;
use crate::kernel::net::packet::{self, Flow};
use crate::kernel::net::{MAIN_TABLE, Neighbour, Net, RouteType, Rule, Tap};

/// Each instance in a namespace has a slot: its device's name and its routing table.
const SLOTS: u8 = 4;
const FIRST_TABLE: u32 = 10270;
const DEFAULT_TABLES: [u32; 3] = [255, MAIN_TABLE, 253];
const SOURCE_PORTS: Range<u16> = 33000..61000;
const ETHERNET_HEADER: usize = 14;
const FRAME: usize = 1514;
/// Packets that wait for one connection. More are dropped, as a full queue would drop them.
const QUEUE: usize = 64;

pub struct TapDevice {
    net: Rc<Net>,
    tap: Tap,
    slot: u8,
    index: u32,
    /// The links that frames can be redirected to, in the order of their numbers.
    redirects: RefCell<Vec<u32>>,
    /// By the subnet that each stands in for.
    sources: RefCell<BTreeMap<IpNet, IpAddr>>,
    /// Rises with each repair.
    epoch: Cell<u64>,
    /// By the probe's own address and port.
    connections: RefCell<BTreeMap<SocketAddr, mpsc::Sender<Vec<u8>>>>,
    opened: Cell<u32>,
}

/// One connection through the device.
pub struct Connection {
    device: Rc<TapDevice>,
    redirect: Option<u8>,
    pub flow: Flow,
    pub replies: mpsc::Receiver<Vec<u8>>,
}

impl Connection {
    /// Takes an IP packet. The kernel routes and filters it before this returns.
    pub fn send(&self, packet: &[u8]) -> io::Result<()> {
        let ether_type = if self.flow.source.is_ipv4() { libc::ETH_P_IP } else { libc::ETH_P_IPV6 } as u16;
        let frame = [&self.device.mac()[..], &sender(self.redirect), &ether_type.to_be_bytes(), packet].concat();
        self.device.tap.send(&frame)
    }

    /// Reads what is queued. After a pause of this process, timers fire before the runtime has noticed it.
    pub fn catch_up(&self) {
        let mut frame = [0; FRAME];
        for _ in 0..1000 {
            let Ok(length) = self.device.tap.receive(&mut frame) else { return };
            self.device.deliver(&frame[..length.min(FRAME)]);
        }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.device.connections.borrow_mut().remove(&self.flow.source);
    }
}

/// The source MAC address picks the filter.
fn sender(redirect: Option<u8>) -> [u8; 6] {
    [0x02, b'n', b'g', redirect.unwrap_or(0xff), 0, 0]
}

impl TapDevice {
    pub fn create(net: Rc<Net>) -> io::Result<Rc<Self>> {
        let is_busy =
            |tap: &io::Result<Tap>| tap.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::ResourceBusy);
        let free = (0..SLOTS).map(|slot| (slot, Tap::create(slot))).find(|(_, tap)| !is_busy(tap));
        let (slot, tap) = free.ok_or_else(|| io::Error::other("too many instances of nodegate run here"))?;
        let tap = tap?;
        for stranded in (0..SLOTS).filter(|other| net.links().by_name(&Tap::name(*other)).is_err()) {
            net.policy().delete_all_to(table(stranded));
        }
        let device = Self {
            index: net.links().by_name(&Tap::name(slot))?.index,
            net,
            tap,
            slot,
            redirects: RefCell::default(),
            sources: RefCell::default(),
            epoch: Cell::new(0),
            connections: RefCell::default(),
            opened: Cell::new(crate::random::number() as u32),
        };
        device.reset()?;
        Ok(Rc::new(device))
    }

    /// Frames to any other address are dropped as meant for another host.
    fn mac(&self) -> [u8; 6] {
        [0x02, b'n', b'g', 0xff, 0xff, self.slot]
    }

    /// Mends whatever others have done to it. An error means that it is gone.
    pub fn maintain(&self) -> io::Result<()> {
        let redirects = self.redirects.borrow().len();
        let is_intact = self
            .net
            .links()
            .by_index(self.index)
            .is_ok_and(|link| link.up && !link.enslaved && link.mac == Some(self.mac()))
            && (redirects == 0 || self.net.redirects().count(self.index).ok() == Some(redirects))
            && self.sources.borrow().values().all(|source| {
                self.net.routes().entry(*source).is_ok_and(|route| route.link == self.index) || self.has_route(*source)
            });
        if is_intact { Ok(()) } else { self.reset() }
    }

    fn has_route(&self, source: IpAddr) -> bool {
        // It fails if the route is there, which somebody's new routing rule may pass over.
        self.net
            .routes()
            .add(MAIN_TABLE, source.into(), self.index)
            .is_err_and(|error| error.kind() == io::ErrorKind::AlreadyExists)
    }

    fn reset(&self) -> io::Result<()> {
        self.epoch.set(self.epoch.get() + 1);
        self.net.links().raise_quietly(self.index, self.mac())?;
        self.release(|_, _| true);
        self.net.policy().delete_all_to(table(self.slot));
        self.redirects.take();
        // Without traffic control in the kernel, probes arrive on this device.
        let _ = self.net.redirects().reset(self.index);
        Ok(())
    }

    /// Readies the way for probes from `subnet`. Without `by_uplink` they arrive on this device.
    pub fn injection(&self, subnet: IpNet, uplink: u32, by_uplink: bool) -> io::Result<Injection> {
        // A host may turn out to have the address after all.
        self.release(|known, source| known == subnet && self.is_taken(uplink, source));
        let known = self.sources.borrow().get(&subnet).copied();
        let source = known.map_or_else(|| self.claim_source(subnet, uplink), Ok)?;
        self.sources.borrow_mut().insert(subnet, source);
        self.outrank_policy(source);
        let redirect = by_uplink.then(|| self.redirect_to(uplink).ok()).flatten();
        Ok(Injection { source, device: self.index, redirect, epoch: self.epoch.get() })
    }

    /// Lets go of the sources that `unwanted` picks, by subnet and address.
    pub fn release(&self, unwanted: impl Fn(IpNet, IpAddr) -> bool) {
        let mut sources = self.sources.borrow_mut();
        let gone = Vec::from_iter(sources.extract_if(.., |subnet, source| unwanted(*subnet, *source)));
        for (_, source) in gone.into_iter().filter(|(_, source)| sources.values().all(|kept| kept != source)) {
            let _ = self.net.policy().delete(&Rule { to: source, table: table(self.slot) });
            let _ = self.net.routes().delete(MAIN_TABLE, source.into(), self.index);
        }
    }

    fn redirect_to(&self, link: u32) -> io::Result<u8> {
        let mut redirects = self.redirects.borrow_mut();
        let place = redirects.iter().position(|known| *known == link).unwrap_or(redirects.len());
        let number = u8::try_from(place).ok().filter(|number| *number < 0xff).ok_or(io::ErrorKind::QuotaExceeded)?;
        if place == redirects.len() {
            self.net.redirects().add(self.index, sender(Some(number)), link)?;
            redirects.push(link);
        }
        Ok(number)
    }

    fn is_taken(&self, uplink: u32, address: IpAddr) -> bool {
        matches!(self.net.neighbours().state(uplink, address), Neighbour::Reachable | Neighbour::Stale)
    }

    /// An address that no host has, routed to this device. Where it can, it lies in the uplink's subnet.
    fn claim_source(&self, subnet: IpNet, uplink: u32) -> io::Result<IpAddr> {
        let in_subnet: Option<IpAddr> = match subnet {
            IpNet::V4(subnet) if subnet.prefix_len() <= 30 => Some(subnet.network().into()),
            // The lowest IPv6 address is every router's. These interface identifiers are reserved (RFC 5453).
            IpNet::V6(subnet) if subnet.prefix_len() <= 64 => Some(
                Ipv6Addr::from(subnet.network().to_bits() | (0x0200_5eff_fe00_5200 + u128::from(self.slot))).into(),
            ),
            _ => None,
        };
        let family = Family::of(subnet.addr());
        // Before Linux 5.14 the lowest address is a broadcast address.
        let is_free = |address: &IpAddr| {
            self.net.routes().to(*address).is_ok_and(|route| route.kind == RouteType::Unicast)
                && self.net.routes().default(family).is_none_or(|route| route.gateway != Some(*address))
                && !self.is_taken(uplink, *address)
        };
        let claim = |source: IpAddr| self.net.routes().add(MAIN_TABLE, source.into(), self.index).map(|()| source);
        // From the IETF's own block (RFC 6890) and the discard prefix (RFC 6666), which are routed nowhere.
        let reserved: IpAddr = family.pick(
            Ipv4Addr::new(192, 0, 0, 200 + self.slot).into(),
            Ipv6Addr::new(0x100, 0, 0, 0, 0, 0, 0, 200 + u16::from(self.slot)).into(),
        );
        match in_subnet.filter(is_free).map(claim) {
            Some(Ok(source)) => Ok(source),
            _ if self.sources.borrow().values().any(|source| *source == reserved) => Ok(reserved),
            _ => claim(reserved),
        }
    }

    /// Policy routing may pass over the main table, and would send replies onto the network.
    fn outrank_policy(&self, source: IpAddr) {
        let (ours, rule) = (FIRST_TABLE..FIRST_TABLE + u32::from(SLOTS), Rule { to: source, table: table(self.slot) });
        let rules = self.net.policy().rules(Family::of(source)).unwrap_or_default();
        let mut ahead = rules.iter().take_while(|known| **known != (rule.table, Some(source)));
        if ahead.any(|(table, _)| !DEFAULT_TABLES.contains(table) && !ours.contains(table)) {
            self.epoch.set(self.epoch.get() + 1);
            let _ = self.net.policy().delete(&rule);
            let _ = self.net.routes().add(rule.table, IpNet::new_assert(source, 0).trunc(), self.index);
            let _ = self.net.policy().add(&rule);
        }
    }

    pub fn connect(self: &Rc<Self>, injection: Injection, target: SocketAddr) -> Connection {
        let count = self.opened.replace(self.opened.get().wrapping_add(1));
        let source = SocketAddr::new(injection.source, SOURCE_PORTS.start + (count % SOURCE_PORTS.len() as u32) as u16);
        let (sender, replies) = mpsc::channel(QUEUE);
        self.connections.borrow_mut().insert(source, sender);
        let flow = Flow { source, target, sequence: count.wrapping_mul(0x9e37_79b1) };
        Connection { device: self.clone(), redirect: injection.redirect, flow, replies }
    }

    /// Hands replies to their connections until the device is deleted.
    pub async fn listen(self: Rc<Self>) {
        let mut frame = [0; FRAME];
        while let Ok(length) = self.tap.next(&mut frame).await {
            self.deliver(&frame[..length.min(FRAME)]);
        }
    }

    fn deliver(&self, frame: &[u8]) {
        let packet = frame.get(ETHERNET_HEADER..).unwrap_or_default();
        if let Some((ours, _)) = packet::parse(packet)
            && let Some(connection) = self.connections.borrow().get(&ours)
        {
            let _ = connection.try_send(packet.into());
        }
    }
}

impl Drop for TapDevice {
    fn drop(&mut self) {
        // If ours was deleted, the name and the table may be another device's by now.
        if !self.net.links().by_name(&Tap::name(self.slot)).is_ok_and(|link| link.index != self.index) {
            self.net.policy().delete_all_to(table(self.slot));
        }
    }
}

fn table(slot: u8) -> u32 {
    FIRST_TABLE + u32::from(slot)
}
