//! etcd and kube-apiserver. They are the costly part of a lab, so labs borrow them in turn.

use std::ops::Deref;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::Value;

use super::sandbox::{ROOT, Sandbox};
use super::until_within;

const SERVER: &str = "https://10.80.0.2:6443";
const TOKEN: &str = "lab";

static IDLE: Mutex<Vec<ControlPlane>> = Mutex::new(Vec::new());

pub struct ControlPlane {
    sandbox: Sandbox,
    /// Holds so much that starting another is quicker than emptying this one.
    crowded: AtomicBool,
}

/// One call to the API.
pub struct Request {
    pub method: &'static str,
    pub path: String,
    /// With its media type.
    pub body: Option<(&'static str, Value)>,
}

impl ControlPlane {
    /// An empty one.
    pub fn lease() -> Lease {
        let idle = IDLE.lock().unwrap().pop();
        Lease(Some(idle.inspect(Self::empty).unwrap_or_else(Self::start)))
    }

    /// Moves its cable to the lab's `lb` bridge, as the link `to-api`.
    pub fn plug_into(&self, lab: &Sandbox) {
        self.sandbox.sh_from_outside(&format!(
            "ip link del lab 2>/dev/null || true
             ip neigh flush all
             ip link add lab master br0 up type veth peer name to-api netns {}",
            lab.holder_pid()
        ));
        lab.sh(ROOT, "ip link set to-api netns lb; ip -n lb link set to-api master br0 up");
        let kubeconfig = serde_json::json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "lab",
            "clusters": [{"name": "lab", "cluster": {"server": SERVER, "insecure-skip-tls-verify": true}}],
            "users": [{"name": "lab", "user": {"token": TOKEN}}],
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
        });
        lab.write("kubeconfig", &kubeconfig.to_string());
    }

    fn start() -> Self {
        let sandbox = Sandbox::new();
        sandbox.sh(
            ROOT,
            &format!(
                "ip link set lo up; ip link add br0 address 02:00:0a:50:00:02 up type bridge
                 ip addr add 10.80.0.2/24 dev br0; ip route add default via 10.80.0.1
                 openssl ecparam -name prime256v1 -genkey -noout -out key.pem
                 openssl req -x509 -key key.pem -subj /CN=lab -addext subjectAltName=IP:10.80.0.2 -out cert.pem
                 echo {TOKEN},admin,admin,system:masters >tokens.csv"
            ),
        );
        sandbox.spawn("etcd", ROOT, "etcd --data-dir etcd --unsafe-no-fsync");
        sandbox.spawn(
            "apiserver",
            ROOT,
            "env GOGC=300 kube-apiserver --etcd-servers http://127.0.0.1:2379 --advertise-address 10.80.0.2 \
             --tls-cert-file cert.pem --tls-private-key-file key.pem --token-auth-file tokens.csv \
             --authorization-mode RBAC --enable-priority-and-fairness=false \
             --service-cluster-ip-range 10.96.0.0/16,fd00:96::/112 --service-account-issuer https://lab.invalid \
             --service-account-key-file key.pem --service-account-signing-key-file key.pem",
        );
        let ready = format!(
            "for path in readyz api/v1/namespaces/{{kube-system,default/services/kubernetes}}; do
               curl -fsk -m5 --oauth2-bearer {TOKEN} {SERVER}/$path
             done"
        );
        until_within("the API server is ready", 180, || sandbox.try_sh(ROOT, &ready).ok());
        Self { sandbox, crowded: AtomicBool::new(false) }
    }

    fn empty(&self) {
        let mut paths = vec!["/api/v1/nodes".to_owned()];
        for namespace in ["default", "kube-system"] {
            for (group, kind) in
                [("api/v1", "services"), ("api/v1", "events"), (super::kubernetes::SLICES, "endpointslices")]
            {
                paths.push(format!("/{group}/namespaces/{namespace}/{kind}?fieldSelector=metadata.name!=kubernetes"));
            }
        }
        self.send(&paths.into_iter().map(|path| Request { method: "DELETE", path, body: None }).collect::<Vec<_>>());
    }

    /// Makes the calls in order over one connection. Any refusal fails the test.
    pub fn send(&self, requests: &[Request]) {
        self.crowded.fetch_or(requests.len() > 200, Ordering::Relaxed);
        for batch in requests.chunks(500) {
            let calls: Vec<_> = batch.iter().map(Request::as_curl_config).collect();
            let file = tempfile::NamedTempFile::new_in(self.sandbox.outside("")).unwrap();
            std::fs::write(&file, calls.join("next\n")).unwrap();
            self.sandbox.sh(ROOT, &format!("curl -sS --fail-early -K {}", file.path().file_name().unwrap().display()));
        }
    }
}

impl Request {
    fn as_curl_config(&self) -> String {
        let Self { method, path, body } = self;
        let mut config =
            format!("url {SERVER}{path}\nrequest {method}\ninsecure\nfail-with-body\noauth2-bearer {TOKEN}\n");
        if let Some((media_type, body)) = body {
            let quoted = Value::from(body.to_string());
            config += &format!("header Content-Type:{media_type}\ndata {quoted}\n");
        }
        config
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
