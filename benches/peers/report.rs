//! Markdown for the docs, on standard output. Progress goes to standard error.

use std::time::Duration;

pub fn machine() {
    let read = |path| std::fs::read_to_string(path).unwrap();
    let cpus = read("/proc/cpuinfo");
    let model = cpus.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
    let lab = crate::build(crate::rig::Mode::IptablesNft.into());
    let versions = lab.sh(
        "lb",
        "nodegate --version; kube-proxy --version; haproxy -v | awk '{ print $1, $3; exit }'
         prometheus-blackbox-exporter --version 2>&1 | awk '{ print \"blackbox_exporter\", $3; exit }'",
    );
    println!(
        "{} cores of {}, Linux {}; {}.",
        std::thread::available_parallelism().unwrap(),
        model.map_or(std::env::consts::ARCH, |(_, name)| name),
        read("/proc/sys/kernel/osrelease").trim(),
        versions.replace('\n', ", ")
    );
}

pub fn table(title: &str, header: &[&str], rows: impl IntoIterator<Item = Vec<String>>) {
    println!("\n### {title}\n\n| {} |\n|{}", header.join(" | "), "---|".repeat(header.len()));
    for row in rows {
        println!("| {} |", row.join(" | "));
    }
}

pub fn row(label: &str, cells: impl IntoIterator<Item = String>) -> Vec<String> {
    std::iter::once(label.to_owned()).chain(cells).collect()
}

/// 0.5 gives the median, and 1.0 the largest.
pub fn quantile<T: Copy + PartialOrd>(values: &[T], fraction: f64) -> T {
    let mut sorted = values.to_vec();
    sorted.sort_by(|a, b| a.partial_cmp(b).unwrap());
    sorted[((sorted.len() - 1) as f64 * fraction).round() as usize]
}

pub fn milliseconds(time: Duration) -> String {
    format!("{:.1} ms", time.as_secs_f64() * 1e3)
}

pub fn median_and_worst(times: &[Duration]) -> String {
    if times.is_empty() {
        return "never".into();
    }
    format!("{:.2} s, {:.2} s", quantile(times, 0.5).as_secs_f64(), quantile(times, 1.0).as_secs_f64())
}

pub fn share_of_a_core(cpu: Duration, window: Duration) -> String {
    format!("{:.2}%", 100.0 * cpu.div_duration_f64(window))
}

/// A figure that the project has promised to keep to.
pub struct Target(Vec<String>);

impl Target {
    pub fn at_most(name: &str, measured: f64, limit: f64) -> Self {
        Self::new(name, measured, format!("at most {limit}"), measured <= limit)
    }

    pub fn at_least(name: &str, measured: f64, limit: f64) -> Self {
        Self::new(name, measured, format!("at least {limit}"), measured >= limit)
    }

    fn new(name: &str, measured: f64, limit: String, met: bool) -> Self {
        Self(row(name, [format!("{measured:.2}"), limit, if met { "met" } else { "**missed**" }.into()]))
    }
}

pub fn targets(title: &str, targets: impl IntoIterator<Item = Target>) {
    table(&format!("{title}: targets"), &["", "Measured", "Target", ""], targets.into_iter().map(|target| target.0));
}
