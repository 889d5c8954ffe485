//! A rolling reboot, as clients see it.

use crate::scenes::rolling_reboot::{Check, plan, run};

#[test]
fn a_rolling_reboot_loses_no_request() {
    let lab = lab!(plan());
    let outcome = run(&lab, Check::Nodegate);
    assert!(outcome.sent > 400 && outcome.lost.is_empty(), "{outcome:?}");
    for worker in [1, 2] {
        assert_eq!(lab.gate(worker).cli("boots --json").json()["boots"].as_array().unwrap().len(), 2);
    }
}

/// Shows that the run above can lose requests at all.
#[test]
fn the_same_reboot_loses_requests_when_kube_proxy_answers_the_checks() {
    let lab = lab!(plan());
    assert!(!run(&lab, Check::KubeProxy).lost.is_empty());
}
