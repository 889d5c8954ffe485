//! What a part costs, as the kernel accounts for it.

use std::fs;
use std::time::Duration;

use super::Sandbox;

#[derive(Clone, Copy, Debug)]
#[allow(dead_code, reason = "some fields are for the benchmark")]
pub struct Usage {
    pub resident_mib: f64,
    pub peak_mib: f64,
    /// Heap and stacks: unlike the other two, much the same in a debug build.
    pub anonymous_mib: f64,
    pub descriptors: usize,
    /// User and system time of all threads, ended ones too.
    pub cpu: Duration,
}

impl Sandbox {
    pub fn usage(&self, part: &str) -> Usage {
        let process = format!("/proc/{}", self.pid(part));
        let status = fs::read_to_string(format!("{process}/status")).unwrap();
        let mib = |field: &str| {
            let value = status.lines().find_map(|line| line.strip_prefix(field)?.strip_suffix("kB"));
            value.unwrap().trim().parse::<f64>().unwrap() / 1024.0
        };
        let stat = fs::read_to_string(format!("{process}/stat")).unwrap();
        let after_name = stat.rsplit_once(") ").unwrap().1.split(' ');
        let ticks: u32 = after_name.skip(11).take(2).map(|ticks| ticks.parse::<u32>().unwrap()).sum();
        Usage {
            resident_mib: mib("VmRSS:"),
            peak_mib: mib("VmHWM:"),
            anonymous_mib: mib("RssAnon:"),
            descriptors: fs::read_dir(format!("{process}/fd")).unwrap().count(),
            cpu: Duration::from_secs(ticks.into()) / rustix::param::clock_ticks_per_second() as u32,
        }
    }
}

impl Usage {
    /// nodegate's ceiling under any abuse. The code of a debug build is larger than that by itself.
    #[track_caller]
    pub fn assert_within_budget(self) {
        let release = std::env::var_os("NODEGATE_BIN").is_some() || !cfg!(debug_assertions);
        assert!(if release { self.peak_mib } else { self.anonymous_mib } <= 16.0, "{self:?}");
    }
}
