//! Legacy iptables. Asking for a table creates it, so callers ask only for those that they know to exist.

mod entry;
mod extension;
#[cfg(test)]
mod fuzz;
mod table;

use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;

pub use entry::Entry;
pub(super) use extension::{Extension, conntrack_states};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};
pub use table::{Filter, Table};

use super::bytes::Bytes;
use super::netlink::{Attrs, Body, Socket, unless_missing};
use super::{Family, Hook};

const GET_INFO: libc::c_int = 64;
const GET_ENTRIES: libc::c_int = 65;
const NAME: usize = 32;
const NFNL_MSG_HOOK_GET: u16 = 12 << 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Raw,
    Mangle,
    Nat,
    Filter,
    Security,
}

impl Kind {
    pub const ALL: [Self; 5] = [Self::Raw, Self::Mangle, Self::Nat, Self::Filter, Self::Security];

    pub fn name(self) -> &'static str {
        ["raw", "mangle", "nat", "filter", "security"][self as usize]
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|kind| kind.name() == name)
    }

    pub fn priority(self, hook: Hook) -> i32 {
        let nat = if matches!(hook, Hook::Prerouting | Hook::Output) { -100 } else { 100 };
        [-300, -150, nat, 0, 50][self as usize]
    }
}

/// `ipt_getinfo`. It costs nothing to get, and differs after all changes but those that keep every size.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Info {
    /// For each hook, the offsets of its first rule and of its policy.
    hooks: [Option<(u32, u32)>; 5],
    entries: u32,
    pub size: u32,
}

impl Info {
    fn parse(bytes: &[u8]) -> Option<Self> {
        let word = |index: usize| bytes.ne32(NAME + 4 * index);
        let valid = word(0)?;
        let hooks = std::array::from_fn(|hook| word(1 + hook).zip(word(6 + hook)).filter(|_| valid >> hook & 1 != 0));
        Some(Self { hooks, entries: word(11)?, size: word(12)? })
    }

    fn hooks(&self) -> impl Iterator<Item = (Hook, Range<u32>)> {
        Hook::INET.into_iter().zip(self.hooks).filter_map(|(hook, span)| span.map(|(start, end)| (hook, start..end)))
    }

    /// Whether the built-in chains are as long as in `other`.
    pub fn same_entries(&self, other: &Self) -> bool {
        self.hooks == other.hooks
    }
}

/// The tables that exist. None: only root may read the list.
pub fn listed(family: Family) -> Option<Vec<Kind>> {
    match std::fs::read_to_string(format!("/proc/thread-self/net/{}_tables_names", family.pick("ip", "ip6"))) {
        Ok(names) => Some(names.lines().filter_map(Kind::named).collect()),
        Err(error) => (error.kind() == io::ErrorKind::NotFound).then(Vec::new),
    }
}

/// The tables whose functions hang on the output hook. That leaves out `nat`, and needs CONFIG_NETFILTER_NETLINK_HOOK.
pub struct Hooks(Option<Socket>);

impl Default for Hooks {
    fn default() -> Self {
        Self(Some(Socket::default()))
    }
}

impl Hooks {
    pub fn tables(&mut self, family: Family) -> Vec<Kind> {
        let mut found = Vec::new();
        let Some(socket) = &mut self.0 else { return found };
        let request = Body::netfilter(family.number()).be32(1, libc::NF_INET_LOCAL_OUT as u32);
        let result = socket.dump(NFNL_MSG_HOOK_GET, &request, |payload| found.extend(hooked(Attrs::after(4, payload))));
        if matches!(unless_missing(result.map(Some)), Ok(None)) {
            // Each further request would have the kernel run modprobe.
            self.0 = None;
        }
        found
    }
}

/// Whether the `nat` table of some network namespace has rules. False where its code is not a module.
pub fn nat_module_in_use(family: Family) -> bool {
    let count = std::fs::read_to_string(format!("/sys/module/{}table_nat/refcnt", family.pick("ip", "ip6")));
    count.is_ok_and(|count| count.trim() != "0")
}

fn hooked(hook: Attrs) -> Option<Kind> {
    let (priority, function) = (hook.be32(2)? as i32, hook.text(4)?);
    let legacy =
        ["ipt_do_table", "ip6t_do_table", "iptable_", "ip6table_"].iter().any(|name| function.starts_with(name));
    Kind::ALL.into_iter().find(|kind| legacy && kind.priority(Hook::Output) == priority)
}

pub fn info(family: Family, kind: Kind) -> io::Result<Info> {
    let mut bytes = [0; NAME + 4 * 13];
    get(family, kind, GET_INFO, &mut bytes)?;
    Info::parse(&bytes).ok_or_else(|| malformed(kind))
}

/// The kernel gives a table only whole and under a lock, so it is consistent, and for a moment all of it is in memory:
/// some 25 MB at 10,000 Services.
pub fn read(family: Family, kind: Kind, filter: Filter) -> io::Result<Table> {
    const HEADER: usize = NAME + 8;
    let mut attempts = 0;
    loop {
        attempts += 1;
        let info = info(family, kind)?;
        let mut buffer = vec![0; HEADER + info.size as usize];
        buffer[NAME..NAME + 4].copy_from_slice(&info.size.to_ne_bytes());
        match get(family, kind, GET_ENTRIES, &mut buffer) {
            // Replaced since we asked for its size.
            Err(error) if error.kind() == io::ErrorKind::WouldBlock && attempts < 5 => {}
            Err(error) => return Err(error),
            Ok(()) => {
                return Table::parse(family, kind, info, &buffer[HEADER..], filter).ok_or_else(|| malformed(kind));
            }
        }
    }
}

fn malformed(kind: Kind) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("legacy iptables table {} is malformed", kind.name()))
}

/// The buffer is both the request, which starts with the table's name, and the answer.
fn get(family: Family, kind: Kind, option: libc::c_int, buffer: &mut [u8]) -> io::Result<()> {
    let domain = family.pick(AddressFamily::INET, AddressFamily::INET6);
    let socket = socket_with(domain, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
    buffer[..kind.name().len()].copy_from_slice(kind.name().as_bytes());
    let (level, mut length) = (family.pick(libc::IPPROTO_IP, libc::IPPROTO_IPV6), buffer.len() as libc::socklen_t);
    // SAFETY: the kernel writes at most `length` bytes, which the buffer has.
    if unsafe { libc::getsockopt(socket.as_raw_fd(), level, option, buffer.as_mut_ptr().cast(), &raw mut length) } >= 0
    {
        return Ok(());
    }
    Err(super::explain_error(&format!("legacy iptables table {}", kind.name()), io::Error::last_os_error()))
}
