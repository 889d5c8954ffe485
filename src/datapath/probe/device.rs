//! Our TAP device: its redirects, the source addresses that are routed to it, and the replies that come.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::rc::Rc;
use std::time::Duration;

use ipnet::IpNet;
use tokio::sync::oneshot;
use tokio::time::Instant;

use crate::datapath::node::Aim;
use crate::kernel::net::packet::{self, Flow};
use crate::kernel::net::{Answer, MAIN_TABLE, Net, RouteKind, Rule, Tap, sysctl};
use crate::kernel::netfilter::Family;

/// Each instance in a namespace has a slot: its device's name and its routing table.
pub const SLOTS: u8 = 4;
const FIRST_TABLE: u32 = 10270;
const DEFAULT_TABLES: [u32; 3] = [255, MAIN_TABLE, 253];
const FRAME: usize = 1514;

pub struct Device {
    pub net: Rc<Net>,
    pub tap: Tap,
    pub slot: u8,
    pub index: u32,
    /// The links that frames can be redirected to, in the order of their `sender` numbers.
    redirects: RefCell<Vec<u32>>,
    /// By the subnet that it stands in for, with when it was last used.
    sources: RefCell<BTreeMap<IpNet, (IpAddr, Instant)>>,
    pub waiting: RefCell<BTreeMap<Flow, oneshot::Sender<Answer>>>,
    pub sent: Cell<u32>,
}

impl Device {
    pub fn create(net: Rc<Net>) -> io::Result<Rc<Self>> {
        let is_busy =
            |tap: &io::Result<Tap>| tap.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::ResourceBusy);
        let free = (0..SLOTS).map(|slot| (slot, Tap::create(slot))).find(|(_, tap)| !is_busy(tap));
        let (slot, tap) = free.ok_or_else(|| io::Error::other("too many instances of nodegate run here"))?;
        let tap = tap?;
        for stranded in (0..SLOTS).filter(|other| net.link_named(&Tap::name(*other)).is_err()) {
            net.delete_rules_to(table(stranded));
        }
        let mut seed = [0; 4];
        let _ = rustix::rand::getrandom(&mut seed, rustix::rand::GetRandomFlags::NONBLOCK);
        let device = Self {
            index: net.link_named(&Tap::name(slot))?.index,
            net,
            tap,
            slot,
            redirects: RefCell::default(),
            sources: RefCell::default(),
            waiting: RefCell::default(),
            sent: Cell::new(u32::from_ne_bytes(seed)),
        };
        device.reset()?;
        Ok(Rc::new(device))
    }

    /// Frames to any other address are dropped as meant for another host.
    pub fn mac(&self) -> [u8; 6] {
        [0x02, b'n', b'g', 0xff, 0xff, self.slot]
    }

    pub fn table(&self) -> u32 {
        table(self.slot)
    }

    pub fn is_intact(&self) -> bool {
        let redirects = self.redirects.borrow().len();
        self.net.link(self.index).is_ok_and(|link| link.up && !link.enslaved && link.mac == Some(self.mac()))
            && (redirects == 0 || self.net.count_redirects(self.index).ok() == Some(redirects))
    }

    /// Back to a clean start. Sources and redirects return when they are next needed.
    pub fn reset(&self) -> io::Result<()> {
        self.net.raise_quiet_link(self.index, self.mac())?;
        self.sources.take().into_values().for_each(|(source, _)| self.release(source));
        self.net.delete_rules_to(self.table());
        self.redirects.take();
        // Without traffic control in the kernel, probes arrive on this device.
        let _ = self.net.reset_redirects(self.index);
        Ok(())
    }

    /// Lets go of sources that are no longer needed or have turned out to be a host's, and keeps our rules first.
    pub fn tidy(&self, aims: &[Aim]) {
        self.sources.borrow_mut().retain(|subnet, (source, used)| {
            let needed = used.elapsed() < Duration::from_secs(2) || aims.iter().any(|aim| aim.subnet == *subnet);
            let keep = needed && !sysctl::is_neighbour(*source);
            if keep {
                self.outrank_policy(*source)
            } else {
                self.release(*source)
            }
            keep
        });
    }

    /// The source MAC address of frames that are to arrive on `link`.
    pub fn sender(&self, link: u32) -> io::Result<[u8; 6]> {
        let mut redirects = self.redirects.borrow_mut();
        let place = redirects.iter().position(|known| *known == link).unwrap_or(redirects.len());
        let number = u8::try_from(place).ok().filter(|number| *number < 0xff).ok_or(io::ErrorKind::QuotaExceeded)?;
        let sender = [0x02, b'n', b'g', number, 0, 0];
        if place == redirects.len() {
            self.net.add_redirect(self.index, sender, link)?;
            redirects.push(link);
        }
        Ok(sender)
    }

    /// An address that no host has, routed to this device. Where it can, it lies in the uplink's subnet.
    pub fn source(&self, aim: &Aim) -> io::Result<IpAddr> {
        let mut sources = self.sources.borrow_mut();
        if let Some((source, _)) = sources.remove(&aim.subnet) {
            if self.net.route(source).is_ok_and(|route| route.link == self.index) {
                sources.insert(aim.subnet, (source, Instant::now()));
                return Ok(source);
            }
            self.release(source);
        }
        let claim = |source: IpAddr| self.net.add_route(MAIN_TABLE, source.into(), self.index).map(|()| source);
        let source = match self.in_subnet(aim).map(claim) {
            Some(Ok(source)) => source,
            _ => match reserved(aim.family(), self.slot) {
                shared if sources.values().any(|(source, _)| *source == shared) => shared,
                reserved => claim(reserved)?,
            },
        };
        self.outrank_policy(source);
        sources.insert(aim.subnet, (source, Instant::now()));
        Ok(source)
    }

    /// Sends whatever is looked up in our table to this device.
    pub fn fill_table(&self, to: IpAddr) -> io::Result<()> {
        let everywhere = IpNet::new(to, 0).map_err(io::Error::other)?.trunc();
        match self.net.add_route(self.table(), everywhere, self.index) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
            result => result,
        }
    }

    /// Hands replies to their probes until the device is deleted.
    pub async fn listen(self: Rc<Self>) {
        let mut frame = [0; FRAME];
        while let Ok(length) = self.tap.next(&mut frame).await {
            self.deliver(&frame[..length.min(FRAME)]);
        }
    }

    /// Reads what is queued. After a pause of this process, timers fire before the runtime has noticed it.
    pub fn catch_up(&self) {
        let mut frame = [0; FRAME];
        for _ in 0..1000 {
            let Ok(length) = self.tap.receive(&mut frame) else { return };
            self.deliver(&frame[..length.min(FRAME)]);
        }
    }

    fn deliver(&self, frame: &[u8]) {
        let Some((flow, answer)) = packet::parse(frame) else { return };
        if let Some(probe) = self.waiting.borrow_mut().remove(&flow) {
            let _ = probe.send(answer);
        }
    }

    fn in_subnet(&self, aim: &Aim) -> Option<IpAddr> {
        let candidate = match aim.subnet {
            IpNet::V4(subnet) if subnet.prefix_len() <= 30 => subnet.network().into(),
            // The lowest IPv6 address is every router's. These interface identifiers are reserved (RFC 5453).
            IpNet::V6(subnet) if subnet.prefix_len() <= 64 => {
                Ipv6Addr::from(subnet.network().to_bits() | (0x0200_5eff_fe00_5200 + u128::from(self.slot))).into()
            }
            _ => return None,
        };
        // Before Linux 5.14 the lowest address is a broadcast address.
        let plain = self.net.route(candidate).is_ok_and(|route| route.kind == RouteKind::Unicast);
        (plain && aim.gateway != Some(candidate) && !sysctl::is_neighbour(candidate)).then_some(candidate)
    }

    /// Policy routing may pass over the main table, and would send replies onto the network.
    fn outrank_policy(&self, source: IpAddr) {
        let ours = FIRST_TABLE..FIRST_TABLE + u32::from(SLOTS);
        let rules = self.net.rules(Family::of(source)).unwrap_or_default();
        let mut ahead = rules.iter().take_while(|rule| **rule != (self.table(), Some(source)));
        if ahead.any(|(table, _)| !DEFAULT_TABLES.contains(table) && !ours.contains(table)) {
            let rule = self.rule(source);
            let _ = self.net.delete_rule(&rule);
            let _ = self.fill_table(source).and_then(|()| self.net.add_rule(&rule));
        }
    }

    fn release(&self, source: IpAddr) {
        let _ = self.net.delete_rule(&self.rule(source));
        let _ = self.net.delete_route(MAIN_TABLE, source.into(), self.index);
    }

    fn rule(&self, source: IpAddr) -> Rule {
        Rule { to: source, table: self.table() }
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        // If ours was deleted, the name and the table may be another device's by now.
        if !self.net.link_named(&Tap::name(self.slot)).is_ok_and(|link| link.index != self.index) {
            self.net.delete_rules_to(self.table());
        }
    }
}

fn table(slot: u8) -> u32 {
    FIRST_TABLE + u32::from(slot)
}

/// From the IETF's own block (RFC 6890) and the discard prefix (RFC 6666), which are routed nowhere.
fn reserved(family: Family, slot: u8) -> IpAddr {
    match family {
        Family::V4 => Ipv4Addr::new(192, 0, 0, 200 + slot).into(),
        Family::V6 => Ipv6Addr::new(0x100, 0, 0, 0, 0, 0, 0, 200 + u16::from(slot)).into(),
    }
}
