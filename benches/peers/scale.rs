//! A node of a large, busy cluster.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use crate::report::{self, Target, median_and_worst, milliseconds, quantile, share_of_a_core};
use crate::rig::{Lab, Mode, Plan, Reply, Service, meanwhile};
use crate::scenes::faults::{self, CONFIG};
use crate::servers::{self, HAPROXY, NODEGATE};
use crate::{commands, matrix};

const SERVICES: u32 = 10_000;
/// Every fifth Service is a NodePort.
const NODE_PORT_STRIDE: u32 = 5;
const USER_CHECKS: usize = 500;
const WINDOW: Duration = Duration::from_secs(40);
/// Some that kube-proxy's constant syncing does not undo.
const FAULTS: [&str; 5] = ["forwarding_off", "forward_reject", "foreign_table", "route_gone", "bridge_down"];

/// Labels and values.
type Column = Vec<(String, String)>;

pub fn run(modes: &[Mode]) {
    let (mut lab, changes, mut columns) = (crowded_cluster(), AtomicU32::new(0), Vec::new());
    for &mode in modes {
        eprintln!("{}: waiting for kube-proxy's first sync", mode.name());
        lab = lab.rebuild(faults::plan(mode));
        columns.push(measure(&lab, &changes));
    }
    let header: Vec<_> = std::iter::once("").chain(modes.iter().map(|mode| mode.name())).collect();
    let rows = columns[0].iter().enumerate();
    let rows = rows.map(|(row, (label, _))| report::row(label, columns.iter().map(|column| column[row].1.clone())));
    report::table("10,000 Services", &header, rows);
}

/// The same cluster with no changes.
pub fn idle(modes: &[Mode]) {
    let (mut lab, mut targets) = (crowded_cluster(), Vec::new());
    for &mode in modes {
        eprintln!("{}: waiting for kube-proxy's first sync", mode.name());
        lab = lab.rebuild(faults::plan(mode));
        let gate = lab.nodegate(1, CONFIG).becomes(200);
        sleep(WINDOW / 4);
        let (before, start) = (gate.usage().cpu, Instant::now());
        sleep(WINDOW);
        let cpu = 100.0 * (gate.usage().cpu - before).div_duration_f64(start.elapsed());
        let usage = gate.usage();
        eprintln!("{}: {:.1} MiB resident, {:.1} at the peak", mode.name(), usage.resident_mib, usage.peak_mib);
        targets.push(Target::at_most(&format!("Idle CPU, % of one core, {}", mode.name()), cpu, 2.0));
    }
    report::targets("10,000 Services", targets);
}

/// Each version moves the Service's pod to the other worker.
fn service(number: u32, version: u32) -> Service {
    let name = format!("service-{number}");
    let service = match number % NODE_PORT_STRIDE {
        0 => Service::new(&name, (30100 + number / NODE_PORT_STRIDE) as u16),
        _ => Service::cluster_ip(&name),
    };
    service.on(&[1 + ((number + version) % 2) as u8])
}

fn crowded_cluster() -> Lab {
    eprintln!("creating {SERVICES} Services");
    let lab = crate::build(Plan { proxies: &[], ..Mode::Nftables.into() });
    let services: Vec<_> = (0..SERVICES).map(|number| service(number, 0)).collect();
    thread::scope(|scope| {
        services.chunks(services.len() / 4).for_each(|part| drop(scope.spawn(|| lab.apply_all(part))))
    });
    lab
}

fn measure(lab: &Lab, changes: &AtomicU32) -> Column {
    servers::start_haproxy(lab);
    let (start, earlier, mut column) = (Instant::now(), changes.load(Relaxed), Column::new());
    let churn = || {
        const BATCH: u32 = 5;
        let first = changes.fetch_add(BATCH, Relaxed);
        let batch = (first..first + BATCH).map(|change| service(change % SERVICES, 1 + change / SERVICES));
        lab.apply_all(&Vec::from_iter(batch));
        let due = start + Duration::from_millis(100) * (first + BATCH - earlier);
        sleep(due.saturating_duration_since(Instant::now()));
    };
    meanwhile(1, Duration::ZERO, churn, || {
        measure_under_churn(lab, &mut |label, value| {
            eprintln!("{}: {label}: {value}", lab.mode().name());
            column.push((label.into(), value));
        });
        let rate = f64::from(changes.load(Relaxed) - earlier) / start.elapsed().as_secs_f64();
        column.insert(0, ("Endpoint changes a second".into(), format!("{rate:.1}")));
    });
    column
}

fn measure_under_churn(lab: &Lab, note: &mut dyn FnMut(&str, String)) {
    let gate = lab.gate(1);
    let mut watch = |variant: &str, config: &str| {
        gate.configure(config).wipe().launch();
        let ready = matrix::time_to(gate, 200, 3 * WINDOW).expect("nodegate gets ready");
        note(&format!("Start to 200, {variant}"), format!("{:.2} s", ready.as_secs_f64()));
        sleep(WINDOW / 4);
        let (before, start) = (gate.usage().cpu, Instant::now());
        let sync = mean_sync_over_a_window(lab);
        note(&format!("CPU, {variant}"), share_of_a_core(gate.usage().cpu - before, start.elapsed()));
        note(&format!("Peak memory, {variant}"), format!("{:.1} MiB", gate.usage().peak_mib));
        sync
    };
    // kube-proxy's first syncs are slow. Its time alone goes between the other two, so that drift favours neither.
    sleep(WINDOW);
    let first = watch("no `ports`", "");
    gate.stop();
    let alone = mean_sync_over_a_window(lab);
    let second = watch("three `ports`", CONFIG);
    let beside = f64::midpoint(first, second);
    note("kube-proxy's mean sync: alone, beside nodegate", format!("{alone:.2} s, {beside:.2} s"));
    note("`/healthz` p99: nodegate, HAProxy", latencies(lab));
    note("Fault to 503: median, worst", detection(lab));
    note("Peak memory after those faults", format!("{:.1} MiB", gate.usage().peak_mib));

    let check = |n| format!("[checks.user-{n}]\nkind = 'http'\nurl = 'http://10.244.1.2/{n}'\nrole = 'warn'\n");
    gate.reload(&format!("{CONFIG}\n{}", (0..USER_CHECKS).map(check).collect::<String>()));
    gate.shows(&format!("[+]user-{} ok", USER_CHECKS - 1));
    for (name, time) in commands::NAMES.iter().zip(commands::measure(lab)) {
        note(&format!("{name}, with {USER_CHECKS} user checks"), time);
    }
    note(&format!("Peak memory, with {USER_CHECKS} user checks"), format!("{:.1} MiB", gate.usage().peak_mib));
}

/// In seconds.
fn mean_sync_over_a_window(lab: &Lab) -> f64 {
    let totals = || {
        let metrics = lab.get("n1", "127.0.0.1:10249/metrics");
        let series = |total| format!("kubeproxy_sync_proxy_rules_duration_seconds_{total}{{ip_family=\"IPv4\"}}");
        ["sum", "count"].map(|total| metrics.metric(&series(total)).unwrap())
    };
    let before = totals();
    sleep(WINDOW);
    let after = totals();
    (after[0] - before[0]) / (after[1] - before[1])
}

/// A new connection for each request, the two servers in turn.
fn latencies(lab: &Lab) -> String {
    let time = |target| {
        sleep(Duration::from_millis(10));
        let start = Instant::now();
        let reply = Reply::fetch(target);
        assert_eq!(reply.code, 200, "{reply:?}");
        start.elapsed()
    };
    let (ours, theirs): (Vec<_>, Vec<_>) =
        lab.within("lb", || (0..1000).map(|_| (time(NODEGATE.target), time(HAPROXY.target))).unzip());
    format!("{}, {}", milliseconds(quantile(&ours, 0.99)), milliseconds(quantile(&theirs, 0.99)))
}

fn detection(lab: &Lab) -> String {
    let time = |(name, index)| {
        let (row, gate) = (faults::row(name), lab.gate(1));
        matrix::settle(index);
        row.enter(lab);
        let time = matrix::time_to(gate, 503, WINDOW).unwrap_or_else(|| panic!("nodegate misses {name}"));
        eprintln!("{name}: out after {time:.2?}");
        row.leave(lab);
        gate.becomes(200);
        time
    };
    median_and_worst(&FAULTS.into_iter().zip(0..).map(time).collect::<Vec<_>>())
}
