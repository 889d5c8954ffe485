//! What a process costs, as the kernel accounts for it.

use std::fs;
use std::time::Duration;

use super::{Sandbox, release_binary};

#[derive(Clone, Copy, Debug)]
pub struct Usage {
    pub resident_mib: f64,
    pub peak_mib: f64,
    /// Heap and stacks: unlike the other two, much the same in a debug build.
    pub anonymous_mib: f64,
    pub descriptors: usize,
    /// User and system time of all threads, ended ones too.
    pub cpu: Duration,
}

/// A size in `/proc/PID/status`, such as `RssAnon`. `None` once the process has ended.
pub fn memory_mib(pid: u32, field: &str) -> Option<f64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let kib = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':')?.strip_suffix("kB"))?;
    Some(kib.trim().parse::<f64>().unwrap() / 1024.0)
}

impl Sandbox {
    pub fn usage(&self, part: &str) -> Usage {
        let pid = self.pid(part);
        let process = format!("/proc/{pid}");
        let mib = |field| memory_mib(pid, field).unwrap();
        let stat = fs::read_to_string(format!("{process}/stat")).unwrap();
        let after_name = stat.rsplit_once(") ").unwrap().1.split(' ');
        let ticks: u32 = after_name.skip(11).take(2).map(|ticks| ticks.parse::<u32>().unwrap()).sum();
        Usage {
            resident_mib: mib("VmRSS"),
            peak_mib: mib("VmHWM"),
            anonymous_mib: mib("RssAnon"),
            descriptors: fs::read_dir(format!("{process}/fd")).unwrap().count(),
            cpu: Duration::from_secs(ticks.into()) / rustix::param::clock_ticks_per_second() as u32,
        }
    }
}

impl Usage {
    /// nodegate's ceiling under any abuse. The code of a debug build is larger than that by itself.
    #[track_caller]
    pub fn assert_within_budget(self) {
        let release = release_binary().is_some() || !cfg!(debug_assertions);
        assert!(if release { self.peak_mib } else { self.anonymous_mib } <= 16.0, "{self:?}");
    }
}
