//! A rolling reboot, as clients see it.

use crate::scenes::rolling_reboot::{Check, plan, run};

#[test]
fn a_rolling_reboot_loses_no_request() {
    let lab = lab!(plan());
    let outcome = run(&lab, Check::Nodegate, true);
    assert!(outcome.sent > 400 && outcome.lost.is_empty(), "{outcome:?}");
    for worker in [1, 2] {
        assert_eq!(lab.gate(worker).cli("boots --json").json()["boots"].as_array().unwrap().len(), 2);
    }
}

/// Shows that the run above can lose requests at all.
#[test]
fn a_reboot_with_no_drain_loses_requests() {
    let lab = lab!(plan());
    assert!(!run(&lab, Check::KubeProxy, false).lost.is_empty());
}
