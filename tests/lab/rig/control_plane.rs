//! etcd and kube-apiserver. They are the costly part of a lab, so labs borrow them in turn.

use std::ops::Deref;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use super::common::{Request, Sandbox, Shell, kubeconfig};

const ADDRESS: &str = "10.80.0.2";

static IDLE: Mutex<Vec<ControlPlane>> = Mutex::new(Vec::new());

pub struct ControlPlane {
    sandbox: Sandbox,
    /// Holds so much that starting another is quicker than emptying this one.
    crowded: AtomicBool,
}

impl ControlPlane {
    /// An empty one.
    pub fn lease() -> Option<Lease> {
        let idle = IDLE.lock().unwrap().pop();
        idle.inspect(Self::empty).or_else(Self::start).map(|it| Lease(Some(it)))
    }

    /// Moves its cable to the lab's `lb` bridge, as the link `to-api`.
    pub fn plug_into(&self, lab: &Sandbox) {
        self.sandbox.sh_from_outside(&format!(
            "ip link del lab 2>/dev/null || true
             ip neigh flush all
             ip link add lab master br0 up type veth peer name to-api netns {}",
            lab.holder_pid()
        ));
        lab.sh("ip link set to-api netns lb; ip -n lb link set to-api master br0 up");
        lab.write("kubeconfig", &kubeconfig(ADDRESS));
    }

    fn start() -> Option<Self> {
        let sandbox = Sandbox::new()?;
        sandbox.sh(&format!(
            "ip link add br0 address 02:00:0a:50:00:02 up type bridge
             ip addr add {ADDRESS}/24 dev br0; ip route add default via 10.80.0.1"
        ));
        sandbox.start_etcd();
        sandbox.start_api_server(ADDRESS, "");
        Some(Self { sandbox, crowded: AtomicBool::new(false) })
    }

    fn empty(&self) {
        let mut paths = vec!["/api/v1/nodes".to_owned()];
        for namespace in ["default", "kube-system"] {
            for (group, kind) in
                [("api/v1", "services"), ("api/v1", "events"), ("apis/discovery.k8s.io/v1", "endpointslices")]
            {
                paths.push(format!("/{group}/namespaces/{namespace}/{kind}?fieldSelector=metadata.name!=kubernetes"));
            }
        }
        self.send(&Vec::from_iter(paths.into_iter().map(Request::delete_path)));
    }

    pub fn send(&self, requests: &[Request]) {
        self.crowded.fetch_or(requests.len() > 200, Ordering::Relaxed);
        self.sandbox.call_api(requests);
    }
}

pub struct Lease(Option<ControlPlane>);

impl Deref for Lease {
    type Target = ControlPlane;

    fn deref(&self) -> &ControlPlane {
        self.0.as_ref().unwrap()
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if !self.crowded.load(Ordering::Relaxed) {
            IDLE.lock().unwrap().extend(self.0.take());
        }
    }
}
