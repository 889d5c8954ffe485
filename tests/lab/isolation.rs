//! The lab itself: other tests rely on it to carry real traffic and to leave nothing behind.

use std::path::Path;

use crate::rig::{Family, Mode, Plan, Service, until};

#[test]
fn a_lab_takes_its_processes_and_files_with_it() {
    let lab = lab!();
    let (process, file) = (format!("/proc/{}", lab.pid("pod1")), lab.write("note", "private"));
    assert!(Path::new(&process).exists());
    assert!(!Path::new(&file).exists());
    drop(lab);
    assert!(!Path::new(&process).exists());
}

#[test]
fn each_mode_carries_both_families_and_inherits_no_services() {
    for (mode, port) in Mode::ALL.into_iter().zip(31000..) {
        let services = vec![Service::new(mode.name(), port).on(&[2]).family(Family::Dual)];
        let lab = lab!(Plan { dual_stack: true, services, ..mode.into() });
        lab.hostport(1, 8000, 80);
        for node in ["10.80.0.11", "[fd00:80::11]"] {
            until("the NodePort works", || lab.client(&format!("{node}:{port}")));
            until("the hostPort works", || lab.client(&format!("{node}:8000")));
            assert!(!lab.client(&format!("{node}:{}", port - 1)));
        }
    }
}
