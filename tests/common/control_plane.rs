//! A real etcd and kube-apiserver in a sandbox, and calls to that API.

use serde_json::{Value, json};

use super::{ROOT, Sandbox, Shell, until_within};

const SERVER: &str = "https://127.0.0.1:6443";
const TOKEN: &str = "test";

/// Makes its user the administrator of the API server at this address.
pub fn kubeconfig(address: &str) -> String {
    let cluster = json!({"server": format!("https://{address}:6443"), "insecure-skip-tls-verify": true});
    let config = json!({
        "apiVersion": "v1", "kind": "Config", "current-context": "test",
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": TOKEN}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
    });
    config.to_string()
}

impl Sandbox {
    /// Starts part `etcd`, with its health port where kubeadm puts it.
    pub fn start_etcd(&self) {
        self.spawn("etcd", ROOT, "etcd --data-dir etcd --unsafe-no-fsync --listen-metrics-urls http://127.0.0.1:2381");
    }

    /// Starts part `apiserver` for that etcd, at an address of the sandbox, and waits until it is ready.
    ///
    /// It leaves the files `kubeconfig`, which `kubectl` finds by itself, and `pki/apiserver.crt`.
    pub fn start_api_server(&self, address: &str, flags: &str) {
        self.write("kubeconfig", &kubeconfig(address));
        self.write("tokens.csv", &format!("{TOKEN},admin,admin,system:masters\n"));
        self.sh("openssl ecparam -name prime256v1 -genkey -noout -out accounts.key");
        let command = format!(
            "env GOGC=300 kube-apiserver --etcd-servers http://127.0.0.1:2379 --advertise-address {address} \
             --cert-dir pki --token-auth-file tokens.csv --authorization-mode RBAC \
             --enable-priority-and-fairness=false --kubelet-preferred-address-types InternalIP \
             --service-cluster-ip-range 10.96.0.0/16,fd00:96::/112 --service-account-issuer https://test.invalid \
             --service-account-key-file accounts.key --service-account-signing-key-file accounts.key {flags}"
        );
        self.spawn("apiserver", ROOT, &command);
        let ready = format!(
            "for path in readyz api/v1/namespaces/{{kube-system,default/services/kubernetes}}; do
               curl -fsk -m5 --oauth2-bearer {TOKEN} {SERVER}/$path
             done"
        );
        until_within("the API server is ready", 180, || self.try_sh(&ready).ok());
    }

    /// Makes the calls in order over one connection. Any refusal fails the test.
    pub fn call_api(&self, requests: &[Request]) {
        for batch in requests.chunks(500) {
            let calls: Vec<_> = batch.iter().map(Request::as_curl_config).collect();
            let file = tempfile::NamedTempFile::new_in(self.outside("")).unwrap();
            std::fs::write(&file, calls.join("next\n")).unwrap();
            self.sh(&format!("curl -sS --fail-early -K {}", file.path().file_name().unwrap().display()));
        }
    }
}

/// One call to the API.
pub struct Request {
    method: &'static str,
    path: String,
    /// With its media type.
    body: Option<(&'static str, Value)>,
}

impl Request {
    /// The calls that create or change an object, with its status.
    pub fn apply(object: &Value) -> Vec<Self> {
        let patch = |path, media_type, body| Self { method: "PATCH", path, body: Some((media_type, body)) };
        let (path, mut object) = (path_of(object), object.clone());
        let status = object.as_object_mut().unwrap().remove("status");
        let mut calls =
            vec![patch(format!("{path}?fieldManager=test&force=true"), "application/apply-patch+yaml", object)];
        // An apply would refuse a Node's two addresses of one type.
        if let Some(status) = status {
            calls.push(patch(format!("{path}/status"), "application/merge-patch+json", json!({"status": status})));
        }
        calls
    }

    pub fn delete(object: &Value) -> Self {
        Self::delete_path(path_of(object))
    }

    pub fn delete_path(path: String) -> Self {
        Self { method: "DELETE", path, body: None }
    }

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

fn path_of(object: &Value) -> String {
    let (version, kind) = (object["apiVersion"].as_str().unwrap(), object["kind"].as_str().unwrap().to_lowercase());
    let name = object["metadata"]["name"].as_str().unwrap();
    let root = if version == "v1" { "api" } else { "apis" };
    match object["metadata"]["namespace"].as_str().unwrap_or("default") {
        _ if kind == "node" => format!("/api/v1/nodes/{name}"),
        namespace => format!("/{root}/{version}/namespaces/{namespace}/{kind}s/{name}"),
    }
}
