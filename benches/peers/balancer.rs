//! One HAProxy with a pool for each checker and port, so that all checkers face the same fault at the same time.

use std::collections::BTreeSet;
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use crate::rig::peers::haproxy_cell;
use crate::rig::{Lab, Reply};

pub const CHECKERS: [&str; 4] = ["kube-proxy's port", "blackbox_exporter", "HAProxy on the traffic ports", "nodegate"];
const KUBE_PROXY: usize = 0;
const BLACKBOX: usize = 1;
const DIRECT: usize = 2;
/// Between the requests to each checker's pools. They do not wait for each other, as real clients do not.
const PAUSE: Duration = Duration::from_millis(50);
/// A worker is out if it is out for this long at the end of the watch.
const LAST: Duration = Duration::from_secs(2);

pub struct Balancer<'a> {
    pub lab: &'a Lab,
    pub workers: &'a [u8],
    pub ports: &'a [u16],
    /// The address that traffic comes from. Checks always come from the load balancer's own.
    pub client: &'a str,
    /// A sound server that is in every pool besides the workers.
    pub stand_in: Option<&'a str>,
}

/// What one checker did during a watch.
#[derive(Default)]
pub struct Record {
    /// Workers and ports.
    ever_out: BTreeSet<(u8, u16)>,
    in_at_the_end: BTreeSet<(u8, u16)>,
    sent: usize,
    lost: usize,
}

impl Record {
    pub fn took_out(&self, worker: u8, ports: &[u16]) -> bool {
        ports.iter().all(|port| !self.in_at_the_end.contains(&(worker, *port)))
    }

    pub fn kept_in(&self, worker: u8, ports: &[u16]) -> bool {
        ports.iter().all(|port| !self.ever_out.contains(&(worker, *port)))
    }

    pub fn percent_lost(&self) -> f64 {
        100.0 * self.lost as f64 / self.sent as f64
    }
}

impl Balancer<'_> {
    /// Every checker gets the same timing: a check each second, with rise 2 and fall 2.
    pub fn start(&self) {
        let mut sections = BTreeSet::new();
        for checker in 0..CHECKERS.len() {
            for (index, &port) in self.ports.iter().enumerate() {
                let mut pool = format!(
                    "listen pool-{checker}-{port}\n bind {}\n timeout connect 800ms\n timeout server 2s\n",
                    frontend(checker, index)
                );
                for &n in self.workers {
                    let check = check_name(checker, n, port);
                    pool += &format!(" server n{n} 10.80.0.1{n}:{port} source {} track {check}/it\n", self.client);
                    sections.insert(format!(
                        "backend {check}\n option httpchk\n timeout check 2s\n{} \
                         server it 10.80.0.1{n}:80 check inter 1s rise 2 fall 2\n",
                        self.steps(checker, n, port)
                    ));
                }
                pool.extend(self.stand_in.map(|address| format!(" server sound {address}\n")));
                sections.insert(pool);
            }
        }
        self.lab.haproxy(&String::from_iter(sections));
    }

    fn steps(&self, checker: usize, n: u8, port: u16) -> String {
        let ask = |port: u16, path: &str, expect: &str| {
            format!(
                " http-check connect port {port}\n http-check send meth GET uri {path}\n http-check expect {expect}\n"
            )
        };
        let probe =
            |port| ask(9115, &format!("/probe?module=http&target=10.80.0.1{n}:{port}"), "string \"probe_success 1\"");
        match checker {
            KUBE_PROXY => ask(10256, "/healthz", "status 200"),
            BLACKBOX => self.ports.iter().map(probe).collect(),
            DIRECT => ask(port, "/", "status 200"),
            _ => ask(10270, "/healthz", "status 200"),
        }
    }

    pub fn stop(&self) {
        self.lab.stop("haproxy");
    }

    /// Sends requests to every pool for `length`, and notes who is in each.
    pub fn watch(&self, length: Duration) -> [Record; 4] {
        let mut records = <[Record; 4]>::default();
        let start = Instant::now();
        self.lab.within("lb", || {
            thread::scope(|scope| {
                let mut requests = Vec::new();
                for round in (0..).take_while(|_| start.elapsed() < length) {
                    for checker in 0..CHECKERS.len() {
                        let target = frontend(checker, round % self.ports.len());
                        requests.push((checker, scope.spawn(move || Reply::fetch(&target).code)));
                    }
                    if round % 4 == 0 {
                        self.note_pools(&mut records, start.elapsed() + LAST >= length);
                    }
                    sleep(PAUSE);
                }
                for (checker, request) in requests {
                    records[checker].sent += 1;
                    records[checker].lost += usize::from(request.join().unwrap() != 200);
                }
            });
        });
        records
    }

    fn note_pools(&self, records: &mut [Record; 4], at_the_end: bool) {
        let table = Reply::fetch("127.0.0.1:8404/stats;csv").body;
        for (checker, record) in records.iter_mut().enumerate() {
            for (&n, &port) in self.workers.iter().flat_map(|n| self.ports.iter().map(move |port| (n, port))) {
                if haproxy_cell(&table, &check_name(checker, n, port), "it", "status").starts_with("DOWN") {
                    record.ever_out.insert((n, port));
                } else if at_the_end {
                    record.in_at_the_end.insert((n, port));
                }
            }
        }
    }
}

fn frontend(checker: usize, port_index: usize) -> String {
    format!("127.0.0.1:{}", 9000 + 10 * checker + port_index)
}

/// Only HAProxy's own check tells ports apart. The others give one verdict for the worker.
fn check_name(checker: usize, n: u8, port: u16) -> String {
    format!("check-{checker}-n{n}-{}", if checker == DIRECT { port } else { 0 })
}

/// For each checker, whether it was right and the percentage of requests that its pools lost.
pub type Scores = [(bool, f64); 4];

pub fn cell((right, lost): (bool, f64)) -> String {
    format!("{} {lost:.0}%", if right { "✓" } else { "**✗**" })
}

/// The cells of a table's last two rows.
pub fn totals(rows: &[Scores]) -> [[String; 4]; 2] {
    let of = |checker: usize| rows.iter().map(move |row| row[checker]);
    let right = |checker| format!("**{} of {}**", of(checker).filter(|it| it.0).count(), rows.len());
    let lost = |checker| format!("**{:.1}%**", of(checker).map(|it| it.1).sum::<f64>() / rows.len() as f64);
    [std::array::from_fn(right), std::array::from_fn(lost)]
}
