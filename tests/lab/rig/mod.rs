//! The lab: a load balancer and some workers with a pod each, in namespaces with no link to the machine's network.
//!
//! | Namespace | IPv4, IPv6 if dual stack  | Holds                                                         |
//! |-----------|---------------------------|---------------------------------------------------------------|
//! | `lb`      | 10.80.0.1, fd00:80::1     | bridge `br0`, the load balancer, the client, and `FAR_CLIENT` |
//! | `nN`      | 10.80.0.1N, fd00:80::1N   | uplink `eth0`, bridge `cni0`, parts `proxyN`, `kubeletN`      |
//! | `pN`      | 10.244.N.2, fd00:244:N::2 | part `podN`, on ports 80 and 10254                            |
//!
//! A cluster's API server is at 10.80.0.2:6443.

#[path = "../../common/mod.rs"]
pub mod common;
mod control_plane;
mod gate;
mod kubernetes;
mod network;
pub mod peers;

use std::ops::Deref;
use std::path::Path;

pub use common::{Family, ROOT, Reply, Service, SetOnDrop, Usage, meanwhile, skip, stays, until, until_within};
use common::{NODEGATE, Ran, Sandbox, need, programs, quote, release_binary};
use control_plane::ControlPlane;
pub use gate::{Gate, User};
pub use kubernetes::Mode;
pub use network::FAR_CLIENT;
pub use peers::pool;
pub use rustix::process::Signal;

const FOR_EVERY_LAB: &str = "setpriv tc nft xtables-nft-multi xtables-legacy-multi conntrack ipset sysctl nginx \
    haproxy dnsmasq prometheus promtool tcpdump bridge";
const FOR_A_CLUSTER: &str = "etcd openssl kube-apiserver kube-proxy kubectl traefik portmap";

/// Builds a lab from nothing (no Kubernetes), a `Mode` or a `Plan`; ends the test if this machine cannot.
macro_rules! lab {
    () => {
        lab!($crate::rig::Plan::default())
    };
    ($plan:expr) => {
        match $crate::rig::Lab::build($plan.into()) {
            Some(lab) => lab,
            None => return,
        }
    };
}

/// Makes three tests of each `fn(Mode)`.
macro_rules! in_each_mode {
    ($($test:ident),+ $(,)?) => {$(
        mod $test {
            #[test]
            fn iptables_nft() {
                super::$test($crate::rig::Mode::IptablesNft)
            }
            #[test]
            fn iptables_legacy() {
                super::$test($crate::rig::Mode::IptablesLegacy)
            }
            #[test]
            fn nftables() {
                super::$test($crate::rig::Mode::Nftables)
            }
        }
    )+};
}

/// What a lab holds besides its network, pods and kubelet stand-ins. By default, nothing.
pub struct Plan {
    /// Two by default, and at most nine.
    pub workers: u8,
    /// Pods' IPv4 traffic between workers goes through `flannel.1`, and not by plain routes.
    pub vxlan: bool,
    /// With a mode, the lab is a cluster.
    pub mode: Option<Mode>,
    pub dual_stack: bool,
    /// Created before kube-proxy starts.
    pub services: Vec<Service>,
    /// Workers whose kube-proxy has synced when the lab is ready. `lab.start("proxy2")` starts another.
    pub proxies: &'static [u8],
    pub proxy_flags: &'static str,
}

impl Default for Plan {
    fn default() -> Self {
        let (mode, services, proxies, proxy_flags) = Default::default();
        Self { workers: 2, vxlan: false, mode, dual_stack: false, services, proxies, proxy_flags }
    }
}

impl From<Mode> for Plan {
    /// kube-proxy on worker 1, and three NodePorts: its own pod, the same under policy Local, and worker 2's pod.
    fn from(mode: Mode) -> Self {
        let services = vec![
            Service::new("here", 30080).on(&[1]),
            Service::new("local", 30081).on(&[1]).local(),
            Service::new("there", 30082).on(&[2]),
        ];
        Self { mode: Some(mode), services, proxies: &[1], ..Self::default() }
    }
}

/// Dereferences to its `Sandbox`, which runs the parts and holds the files.
pub struct Lab {
    sandbox: Sandbox,
    control_plane: Option<control_plane::Lease>,
    workers: u8,
    vxlan: bool,
    dual_stack: bool,
    mode: Mode,
}

impl Lab {
    /// `None` means that this machine lacks something, and that the test has been skipped.
    pub fn build(plan: Plan) -> Option<Self> {
        let cluster = plan.mode.is_some();
        let for_a_cluster = FOR_A_CLUSTER.split_whitespace().filter(|_| cluster);
        programs(&Vec::from_iter(FOR_EVERY_LAB.split_whitespace().chain(for_a_cluster)))?;
        need(Path::new("/dev/net/tun").exists(), "/dev/net/tun")?;
        Self::around(if cluster { Some(ControlPlane::lease()?) } else { None }, plan)
    }

    /// New workers in the same cluster, which keeps its objects.
    #[allow(dead_code, reason = "for the benchmark")]
    pub fn rebuild(mut self, plan: Plan) -> Self {
        let control_plane = self.control_plane.take();
        drop(self);
        Self::around(control_plane, plan).unwrap()
    }

    fn around(control_plane: Option<control_plane::Lease>, plan: Plan) -> Option<Self> {
        let mode = plan.mode.unwrap_or(Mode::IptablesNft);
        let Plan { workers, vxlan, dual_stack, .. } = plan;
        let lab = Self { sandbox: Sandbox::new()?, control_plane, workers, vxlan, dual_stack, mode };
        lab.install_programs();
        lab.wire();
        for worker in lab.workers() {
            let pod_ports = ["80 backlog=4096", "[::]:80", "10254", "[::]:10254"];
            lab.web(&format!("pod{worker}"), &format!("p{worker}"), &pod_ports);
            lab.web(&format!("kubelet{worker}"), &format!("n{worker}"), &["127.0.0.1:10248"]);
        }
        if let Some(control_plane) = &lab.control_plane {
            control_plane.plug_into(&lab);
            lab.form_cluster(&plan);
        }
        Some(lab)
    }

    /// The trimmed output of a Bash script in a network namespace. Any failing command fails the test.
    #[track_caller]
    pub fn sh(&self, ns: &str, script: &str) -> String {
        self.try_sh(ns, script).expect_ok(&format!("in {ns}: {script}"))
    }

    pub fn try_sh(&self, ns: &str, script: &str) -> Ran {
        self.try_sh_in(ns, script)
    }

    /// Whether a client at the load balancer's address gets a 200 from `ADDRESS:PORT[/PATH]`.
    pub fn client(&self, target: &str) -> bool {
        self.get("lb", target).code == 200
    }

    /// The same for a client at `FAR_CLIENT`, at its first try.
    pub fn far_client(&self, target: &str) -> bool {
        self.within("lb", || Reply::fetch_once(FAR_CLIENT, target)).code == 200
    }

    pub fn workers(&self) -> impl Iterator<Item = u8> + use<> {
        1..=self.workers
    }

    pub fn mode(&self) -> Mode {
        self.mode
    }

    /// Makes `iptables` mean the mode's backend, and lets any user reach nodegate and the TUN device, as on a node.
    fn install_programs(&self) {
        let backend = if self.mode == Mode::IptablesLegacy { "legacy" } else { "nft" };
        let nodegate = quote(release_binary().unwrap_or(NODEGATE.into()));
        self.sh(
            ROOT,
            &format!(
                "for tool in ip{{,6}}tables{{,-save,-restore}}; do ln -s $(type -P xtables-{backend}-multi) bin/$tool; done
                 touch bin/nodegate; mount --bind {nodegate} bin/nodegate
                 mknod -m 666 tun c 10 200; mount --bind tun /dev/net/tun"
            ),
        );
    }
}

impl Deref for Lab {
    type Target = Sandbox;

    fn deref(&self) -> &Sandbox {
        &self.sandbox
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        if std::thread::panicking() {
            for worker in self.workers() {
                self.gate(worker).print_status();
            }
        }
    }
}
