//! Faults, bad clients, bad upstreams and churn, all mixed, while a load balancer keeps asking.

use std::io::Write;
use std::net::TcpStream;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use crate::rig::{Gate, Lab, Mode, Service, SetOnDrop, Usage, until_within};
use crate::scenes::faults::{self, CONFIG, ROWS, Row};

/// Checks that only warn, on a server that never answers, one that redirects, and a command that floods.
const BAD_UPSTREAMS: &str = "
[checks.hangs]
kind = 'http'
url = 'http://127.0.0.1:8001/'
role = 'warn'
[checks.redirects]
kind = 'http'
url = 'http://127.0.0.1:8002/'
role = 'warn'
[checks.floods]
kind = 'exec'
command = ['/bin/sh', '-c', 'trap \"\" TERM; sleep 100 & head -c 1000000 /dev/zero; wait']
role = 'warn'
";

const JUNK: [&[u8]; 5] = [
    b"",
    b"GET /healthz HTTP/1.1\r\nHost:",
    b"\x16\x03\x01\x02\x00\x01\x00\x01\xfc\x03\x03",
    b"\r\n\r\n\0\r\nQUIT\n\x21\x11\xff\xff",
    &[b'A'; 20_000],
];

#[test]
fn a_short_soak_gets_right_answers() {
    soak(Duration::from_secs(30));
}

#[test]
#[ignore = "30 minutes, or NODEGATE_SOAK_MINUTES; tests/run --slow"]
fn a_long_soak_is_prompt_and_leaks_nothing() {
    let minutes = std::env::var("NODEGATE_SOAK_MINUTES").map_or(30, |text| text.parse().expect("whole minutes"));
    let Some(Record { slowest, usage }) = soak(Duration::from_secs(60 * minutes)) else { return };
    // The first third is for buffers and bounded histories to fill. Medians leave out work in progress.
    let third = usage.len() / 3;
    assert!(third > 0, "too short to show a trend");
    let medians = |value: fn(&Usage) -> f64| {
        [&usage[third..2 * third], &usage[2 * third..]].map(|samples| {
            let mut values: Vec<_> = samples.iter().map(value).collect();
            values.sort_by(f64::total_cmp);
            values[values.len() / 2]
        })
    };
    let (memory, descriptors) = (medians(|usage| usage.anonymous_mib), medians(|usage| usage.descriptors as f64));
    println!(
        "{} rounds; slowest answer {slowest:.0?}; peak {:.1} MiB; from the second third to the last, heap {memory:.2?} \
         MiB and descriptors {descriptors:?}",
        usage.len(),
        usage[usage.len() - 1].peak_mib
    );
    assert!(slowest < Duration::from_secs(1));
    assert!(memory[1] <= memory[0] + 0.25);
    assert!(descriptors[1] <= descriptors[0] + 2.0);
}

struct Record {
    slowest: Duration,
    /// After each round.
    usage: Vec<Usage>,
}

fn soak(length: Duration) -> Option<Record> {
    let lab = Lab::build(faults::plan(Mode::IptablesNft))?;
    lab.web("hangs", "n1", &["8001"]);
    lab.signal("hangs", crate::rig::Signal::STOP);
    lab.nginx("redirects", "n1", "server { listen 8002; return 302 /again; }");
    let config = format!("{CONFIG}\n{BAD_UPSTREAMS}");
    let gate = lab.nodegate(1, &config).becomes(200);

    let (done, expected) = (AtomicBool::new(false), Mutex::new(Some(200)));
    thread::scope(|scope| {
        let balancer = scope.spawn(|| keep_asking(gate, &expected, &done));
        let stop_asking = SetOnDrop(&done);
        let (start, mut usage) = (Instant::now(), Vec::new());
        // A stride that shares no factor with the table's length visits every row, and mixes faults with the rest.
        for (round, row) in ROWS.iter().cycle().step_by(7).enumerate() {
            eprintln!("[{:.0?}] {}: {:?}", start.elapsed(), row.name, usage.last());
            let crowd = lab.within("lb", bad_clients);
            let service = Service::new("churn", 31000 + (round % 1000) as u16).on(&[2]);
            lab.apply(&service);
            gate.reload(if round % 2 == 0 { "ports = 'broken" } else { &config });
            pass_through(&lab, row, &expected);
            lab.delete(&service);
            drop(crowd);
            assert_eq!(gate.configure(&config).status()["ready"], true);
            assert_eq!(gate.metrics().metric("nodegate_ready"), Some(1.0));
            sleep(Duration::from_secs(2));
            usage.push(gate.usage());
            gate.usage().assert_within_budget();
            if start.elapsed() > length || balancer.is_finished() {
                break;
            }
        }
        drop(stop_asking);
        Some(Record { slowest: balancer.join().expect("the load balancer's answers are right"), usage })
    })
}

/// Enters and leaves a row. No code is expected while the verdict is on its way to a new one.
fn pass_through(lab: &Lab, row: &Row, expected: &Mutex<Option<u16>>) {
    let change_to = |code, change: &dyn Fn()| {
        if row.is_fault() {
            *expected.lock().unwrap() = None;
        }
        change();
        // A check that keeps failing is held back for longer each time.
        until_within(&format!("/healthz says {code}"), 180, || lab.gate(1).code() == code);
        *expected.lock().unwrap() = Some(code);
    };
    // A sync that is still due for the new Service would undo some faults.
    sleep(Duration::from_secs(2));
    change_to(if row.is_fault() { 503 } else { 200 }, &|| row.enter(lab));
    sleep(Duration::from_secs(3));
    change_to(200, &|| row.leave(lab));
}

/// Returns the longest wait for an answer.
fn keep_asking(gate: Gate, expected: &Mutex<Option<u16>>, done: &AtomicBool) -> Duration {
    let mut slowest = Duration::ZERO;
    while !done.load(Relaxed) {
        let (expected, asked, reply) = {
            let expected = expected.lock().unwrap();
            (*expected, Instant::now(), gate.get("/healthz"))
        };
        slowest = slowest.max(asked.elapsed());
        assert!(expected.map_or(reply.code != 0, |code| reply.code == code), "expected {expected:?}, got {reply:?}");
        sleep(Duration::from_millis(100));
    }
    slowest
}

/// Connections that send a little rubbish and then stay open.
fn bad_clients() -> Vec<TcpStream> {
    let connect = |junk: &&[u8]| {
        let mut stream = TcpStream::connect("10.80.0.11:10270").unwrap();
        // The server may have hung up already.
        let _ = stream.write_all(junk);
        stream
    };
    JUNK.iter().cycle().take(400).map(connect).collect()
}
