//! The `host` warning: what runs out, or is set up to go wrong, on the machine itself.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use sysinfo::{MemoryRefreshKind, System};

use crate::health::catalogue::warnings::{CONNTRACK_NEARLY_FULL, DISK_LOW, IPTABLES_MIXED, MEMORY_LOW};
use crate::health::{Observation, Reason};

/// Not `/`, which is a full read-only image on some systems.
const DIRECTORIES: [&str; 4] = ["/var/lib/kubelet", "/var/lib/containerd", "/var/lib/containers", "/var/log"];
const MIB: u64 = 1 << 20;

/// Something that can run out.
struct Gauge {
    what: String,
    free: u64,
    total: u64,
    /// It is low with less than this percentage free.
    least: u64,
    reason: Reason,
}

impl Gauge {
    fn is_low(&self) -> bool {
        u128::from(self.free) * 100 < u128::from(self.total) * u128::from(self.least)
    }

    fn describe(&self) -> String {
        format!("{}: {} of {} free", self.what, self.free, self.total)
    }
}

/// Blocks, for as long as a disk hangs. `iptables` is what `Rules::iptables_backends` found.
pub fn observe(iptables: io::Result<BTreeMap<&str, String>>, state_dir: &Path) -> Observation {
    let gauges = Vec::from_iter(conntrack().into_iter().chain(disks(state_dir)).chain([memory()]));
    let mut problems =
        Vec::from_iter(gauges.iter().filter(|gauge| gauge.is_low()).map(|gauge| (gauge.reason, gauge.describe())));
    let mut sound = Vec::from_iter(gauges.iter().map(Gauge::describe));
    match iptables {
        Ok(used) if used.len() > 1 => {
            problems
                .push((IPTABLES_MIXED, format!("rules in {}", Vec::from_iter(used.into_values()).join(" and in "))));
        }
        Ok(_) => {}
        Err(error) => sound.push(format!("iptables backends not compared: {error}")),
    }
    match problems.first() {
        Some(&(reason, _)) => {
            Observation::warn(reason, Vec::from_iter(problems.into_iter().map(|(_, text)| text)).join("; "))
        }
        None => Observation::pass(sound.join("; ")),
    }
}

fn conntrack() -> Option<Gauge> {
    let read = |name| {
        std::fs::read_to_string(format!("/proc/sys/net/netfilter/nf_conntrack_{name}")).ok()?.trim().parse::<u64>().ok()
    };
    let (used, total) = (read("count")?, read("max")?);
    Some(Gauge {
        what: "conntrack entries".into(),
        free: total.saturating_sub(used),
        total,
        least: 10,
        reason: CONNTRACK_NEARLY_FULL,
    })
}

fn disks(state_dir: &Path) -> Vec<Gauge> {
    let (mut devices, mut gauges) = (BTreeSet::new(), Vec::new());
    for path in DIRECTORIES.map(Path::new).into_iter().chain([state_dir]) {
        if path.metadata().is_ok_and(|found| devices.insert(found.dev()))
            && let Ok(disk) = rustix::fs::statvfs(path)
        {
            let gauge = |unit, free, total, least| Gauge {
                what: format!("{unit} under {}", path.display()),
                free,
                total,
                least,
                reason: DISK_LOW,
            };
            let mib = |blocks: u64| blocks.saturating_mul(disk.f_frsize) / MIB;
            gauges.push(gauge("MiB", mib(disk.f_bavail), mib(disk.f_blocks), 10));
            // Some file systems have no fixed number of inodes, and report none.
            gauges.extend((disk.f_files > 0).then(|| gauge("inodes", disk.f_favail, disk.f_files, 5)));
        }
    }
    gauges
}

fn memory() -> Gauge {
    let mut system = System::new();
    system.refresh_memory_specifics(MemoryRefreshKind::nothing().with_ram());
    let (free, total) = (system.available_memory() / MIB, system.total_memory() / MIB);
    Gauge { what: "MiB of memory".into(), free, total, least: 5, reason: MEMORY_LOW }
}
