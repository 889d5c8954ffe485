//! Health checks from outside, with a record of the answers.

use super::NODE;
use super::guest::Guest;
use crate::common::{Sandbox, Shell};

pub struct Checker<'a>(&'a Sandbox);

impl<'a> Checker<'a> {
    /// One check every `seconds`, as a load balancer sends them.
    pub fn every(guest: &'a Guest, seconds: f32) -> Self {
        Self::start(guest, "", seconds)
    }

    /// Checks without a pause, each on a new connection.
    pub fn flat_out(guest: &'a Guest) -> Self {
        Self::start(guest, "?[1-100]", 0.0)
    }

    fn start(guest: &'a Guest, repeat: &str, pause: f32) -> Self {
        guest.site.sh("rm -f stop-checks checks.log");
        guest.site.spawn_script(
            "checks",
            &format!(
                "while [ ! -e stop-checks ]; do
                   curl -sm 10 -H 'Connection: close' -w '%{{stderr}}%{{http_code}}\\n' \
                     'http://{NODE}:10270/healthz{repeat}' >/dev/null || :
                   sleep {pause}
                 done"
            ),
        );
        Self(&guest.site)
    }

    /// Waits for this many more answers.
    pub fn await_more(&self, count: usize) {
        let wanted = self.0.log("checks").lines().count() + count;
        self.0.until(&format!("[ $(wc -l <checks.log) -ge {wanted} ]"));
    }

    /// Each run of equal answers, as its status and length. Status 0 is a check that got no answer.
    pub fn runs(&self) -> Vec<(u16, usize)> {
        let log = self.0.log("checks");
        let whole_lines = log.split_inclusive('\n').filter_map(|line| line.strip_suffix('\n'));
        let statuses: Vec<u16> = whole_lines.map(|line| line.parse().unwrap()).collect();
        statuses.chunk_by(|a, b| a == b).map(|run| (run[0], run.len())).collect()
    }

    #[track_caller]
    pub fn assert_only_200(&self) {
        assert!(matches!(self.runs()[..], [(200, _)]), "{:?}", self.runs());
    }
}

impl Drop for Checker<'_> {
    fn drop(&mut self) {
        // Otherwise the last curl could add to the next checker's record.
        self.0.write("stop-checks", "");
        while self.0.running("checks") {
            std::thread::sleep(std::time::Duration::from_millis(50));
        }
    }
}
