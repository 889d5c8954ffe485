//! The demo that the README starts with.

use crate::Here;
use crate::common::{Shell, need, programs};

/// `prefix` decides who runs it. The files are copied to where any user can reach them.
fn tells_the_whole_story(prefix: &str) {
    let Some(()) = programs(&["unshare", "setpriv", "ip", "curl", "nft"]) else { return };
    let allowed = Here.try_sh(&format!("{prefix} unshare --map-root-user --net ip link set lo up")).ok();
    let Some(()) = need(allowed, "a kernel that lets this user create namespaces") else { return };
    let dir = tempfile::tempdir().unwrap();
    let dir = dir.path().display();
    let story = Here.sh(&format!(
        "install -m 755 examples/demo \"$NODEGATE\" {dir}; chmod 755 {dir}; cd {dir}
         NODEGATE_BIN={dir}/nodegate {prefix} ./demo"
    ));
    let words = story.split_whitespace().collect::<Vec<_>>().join(" ");
    let mut rest = words.as_str();
    let (works, fails) = (["port 80: 200", "/healthz: 200"], ["port 80: no answer", "/healthz: 503"]);
    let cause = match Here.try_sh(&format!("{prefix} test -w /dev/net/tun")).ok() {
        true => ["NOT READY", "packet-dropped (port/80)", "inet demo"],
        false => ["NOT READY", "port-not-served (port/80)", "Evidence"],
    };
    for step in [&works[..], &fails, &cause, &works].concat() {
        rest = rest.split_once(step).unwrap_or_else(|| panic!("{step:?} is missing or out of order in:\n{story}")).1;
    }
    assert!(!Here.try_sh("nft list tables").stdout.contains("inet demo"), "the rule escaped its namespace");
}

#[test]
fn it_shows_a_fault_its_cause_and_the_repair() {
    tells_the_whole_story("");
}

#[test]
fn it_needs_no_root() {
    let is_root = rustix::process::geteuid().is_root();
    tells_the_whole_story(if is_root { "setpriv --reuid 65534 --regid 65534 --clear-groups" } else { "" });
}
