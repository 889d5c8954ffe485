//! The image and the generated manifest, under the real kubelet, containerd and DaemonSet controller.

use crate::rig::{
    Checker, Guest, Image, NODE, NODEGATE, Proxy, Ran, Shell, eventually, programs, quote, release_binary, source,
};

const KUBECTL: &str = "kubectl -n kube-system";

/// Leaves two versions of the image in /images, and a sandbox image, since the guest reaches no registry.
fn add_images(image: &Image) -> Option<()> {
    // `NODEGATE_BIN` must be static.
    let binary = release_binary().or_else(|| Some(crate::release::dist()?.join("nodegate-amd64")))?;
    let [wrap, binary] = [source("packaging/image"), binary].map(quote);
    image.site.sh(&format!(
        "mkdir root/images
         echo 'int main(void) {{ prctl(PR_SET_NAME, \"pause\"); return pause(); }}' |
           gcc -static -include unistd.h -include sys/prctl.h -xc -o pause -
         {wrap} root/images/pause.tar localhost/pause:1 amd64=pause
         {wrap} root/images/nodegate.tar localhost/nodegate:1 amd64={binary}"
    ));
    let config = "version = 2\n[plugins.'io.containerd.grpc.v1.cri']\nsandbox_image = 'localhost/pause:1'\n";
    image.write("/etc/containerd/config.toml", config);
    Some(())
}

fn start_controllers(guest: &Guest) {
    let flags = "--kubeconfig kubeconfig --leader-elect=false --secure-port 0";
    guest.site.spawn_script("scheduler", &format!("kube-scheduler {flags}"));
    guest.site.spawn_script(
        "controllers",
        &format!(
            "kube-controller-manager {flags} --root-ca-file pki/apiserver.crt \
             --controllers daemonset,serviceaccount,root-ca-cert-publisher,endpointslice,garbagecollector"
        ),
    );
}

fn apply(guest: &Guest, version: u8, config: &str) {
    guest.site.write("mine.toml", config);
    let arguments = format!("--image localhost/nodegate:{version} --preset kubeadm --port 30080 --config mine.toml");
    guest.site.sh(&format!("{} generate kubernetes {arguments} | {KUBECTL} apply -f -", quote(NODEGATE)));
}

/// Waits until the only pod is an available one of this version.
fn await_rollout(guest: &Guest, version: u8) {
    let rolled_out = format!(
        "{KUBECTL} get pods -o wide; {KUBECTL} rollout status daemonset/nodegate --timeout 5s
         [ \"$({KUBECTL} get pods -o jsonpath='{{.items[*].spec.containers[0].image}}')\" = localhost/nodegate:{version} ]"
    );
    eventually(guest.patience(), "the rollout", || {
        let ran = guest.site.try_sh(&rolled_out);
        if ran.ok() { Ok(()) } else { Err(ran.text()) }
    });
}

fn exec(guest: &Guest, command: &str) -> Ran {
    guest.site.try_sh(&format!("{KUBECTL} exec daemonset/nodegate -- nodegate {command}"))
}

/// One machine goes through it all, because emulated boots are slow.
#[test]
#[ignore = "slow: builds a release and boots a virtual machine"]
fn the_daemonset_probes_from_outside_explains_a_fault_reloads_and_upgrades_unnoticed() {
    let needed = programs(&["gcc", "kube-controller-manager", "kube-scheduler"]);
    let Some(image) = needed.and_then(|()| Image::machine()) else { return };
    let Some(_) = add_images(&image).and_then(|()| image.with_kubernetes(Proxy::IptablesNft)) else { return };
    let guest = image.boot();
    guest.sh("for file in /images/*; do ctr -n k8s.io images import $file; done
              ctr -n k8s.io images tag localhost/nodegate:1 localhost/nodegate:2");
    start_controllers(&guest);
    apply(&guest, 1, "");
    await_rollout(&guest, 1);
    guest.await_health(200, "[+]port/30080 ok");
    assert_eq!(guest.metric("nodegate_outside_probe_active"), 1.0);
    guest.until(&format!("iptables-save | grep 'nodegate-peers.*{NODE}:10270'"));
    // NET_ADMIN and NET_RAW.
    guest.sh("grep 'CapBnd:.0*3000$' /proc/$(pgrep -x nodegate)/status");

    // Only traffic from outside meets this rule.
    guest.sh("iptables -N OURS; iptables -A OURS -j REJECT; iptables -I FORWARD -j OURS");
    guest.site.sh(&format!("! curl -fsm 5 {NODE}:30080"));
    guest.await_health(503, "[-]port/30080 failed");
    let status = eventually(guest.patience(), "the cause", || {
        let ran = exec(&guest, "status");
        if ran.stdout.contains("OURS") { Ok(ran.stdout) } else { Err(format!("{ran:?}")) }
    });
    println!("{status}");
    guest.sh("iptables -D FORWARD -j OURS");
    guest.await_health(200, "ready");

    // The pod watches its Node with the manifest's token and role.
    guest.site.sh(&format!("{KUBECTL} annotate node n1 nodegate/drain=testing"));
    guest.await_health(503, "not ready");
    guest.site.sh(&format!("{KUBECTL} annotate node n1 nodegate/drain-"));
    guest.await_health(200, "[+]port/30080 ok");

    let checker = Checker::every(&guest, 0.2);
    checker.await_more(20);
    let doctor = exec(&guest, "doctor");
    println!("{}", doctor.stdout);
    assert!(doctor.ok() && doctor.stdout.contains("in-pod") && !doctor.stdout.contains("reboot-risk"), "{doctor:?}");

    let pid = guest.sh("pgrep -x nodegate");
    apply(&guest, 1, "aliases = ['/up']");
    guest.until("curl -fs localhost:10270/up");
    assert_eq!(guest.sh("pgrep -x nodegate"), pid);

    apply(&guest, 2, "aliases = ['/up']");
    await_rollout(&guest, 2);
    checker.await_more(20);
    checker.assert_only_200();
    println!("checks through the reload and the upgrade: {:?}", checker.runs());
    assert_ne!(guest.sh("pgrep -x nodegate"), pid);
    assert_eq!(guest.metric("nodegate_outside_probe_active"), 1.0);
    guest.sh("grep boots /var/lib/nodegate/state.json");

    drop(checker);
    guest.site.sh(&format!("{KUBECTL} delete daemonset nodegate"));
    guest.until("! { ip link; ip rule; nft list tables; ss -ltnp; } | grep nodegate");
}
