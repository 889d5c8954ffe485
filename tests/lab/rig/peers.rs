//! The other real programs around nodegate.

use serde_json::{Value, json};

use super::{Lab, until};

/// An HAProxy section that spreads `10.80.0.1:PORT` over NodePort 30080 of the servers `n1` and `n2`.
pub fn pool(name: &str, port: u16, directives: &str, server_options: &str) -> String {
    format!(
        "listen {name}\n bind 10.80.0.1:{port}\n {directives}\n default-server {server_options}\n \
         server n1 10.80.0.11:30080\n server n2 10.80.0.12:30080\n"
    )
}

/// One cell of HAProxy's statistics in CSV.
pub fn haproxy_cell<'a>(table: &'a str, pool: &str, server: &str, column: &str) -> &'a str {
    let index = table.split(',').position(|name| name == column).expect("a column of that name");
    let row = table.lines().find(|row| row.starts_with(&format!("{pool},{server},"))).expect("such a server");
    row.split(',').nth(index).unwrap()
}

impl Lab {
    /// Starts nginx as a part that answers 200 `ok` to everything. Each entry is a `listen` directive.
    pub fn web(&self, name: &str, ns: &str, listen: &[&str]) {
        let listen: String = listen.iter().map(|address| format!("listen {address}; ")).collect();
        self.nginx(name, ns, &format!("server {{ {listen} return 200 ok; }}"));
    }

    /// Starts nginx with these server blocks, and waits until it listens.
    pub fn nginx(&self, name: &str, ns: &str, servers: &str) {
        let temp = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"].map(|kind| format!("{kind}_temp_path tmp;"));
        let config = format!(
            "daemon off; master_process off; pid {name}.pid; events {{ worker_connections 1000; }}
             http {{ access_log off; {} {servers} }}",
            temp.concat()
        );
        self.write(&format!("{name}.conf"), &config);
        let pid_file = self.outside(&format!("{name}.pid"));
        let _ = std::fs::remove_file(&pid_file);
        self.spawn(name, ns, &format!("nginx -e stderr -p $PWD -c {name}.conf"));
        until(&format!("{name} listens"), || pid_file.exists());
    }

    /// Starts part `haproxy` in `lb` with these sections (see `pool`). It never retries, so that every loss shows.
    pub fn haproxy(&self, sections: &str) {
        let config = format!(
            "global\n nbthread 1\n maxconn 400\n\
             defaults\n mode http\n retries 0\n timeout connect 1s\n timeout client 10s\n timeout server 10s\n \
             timeout check 5s\n\
             listen stats\n bind 127.0.0.1:8404\n stats uri /stats\n{sections}\n"
        );
        self.spawn("haproxy", "lb", &format!("haproxy -db -f {}", self.write("haproxy.cfg", &config)));
        until("HAProxy answers", || self.get("lb", "127.0.0.1:8404/stats").code == 200);
    }

    /// A column of HAProxy's statistics for a server: `status` (`UP`, `DOWN`), `check_status`, `stot`, ...
    pub fn haproxy_stat(&self, pool: &str, server: &str, column: &str) -> String {
        haproxy_cell(&self.get("lb", "127.0.0.1:8404/stats;csv").body, pool, server, column).into()
    }

    /// Starts part `traefikN` on the worker's own network: port 80 leads to its pod, and 8080 has `/ping`.
    pub fn traefik(&self, worker: u8) {
        let routes = json!({"http": {
            "routers": {"all": {"rule": "PathPrefix(`/`)", "service": "pod", "entryPoints": ["web"]}},
            "services": {"pod": {"loadBalancer": {"servers": [{"url": format!("http://10.244.{worker}.2")}]}}},
        }});
        let routes = self.write(&format!("traefik{worker}.yaml"), &routes.to_string());
        let command = format!(
            "traefik --ping --entrypoints.web.address=:80 --providers.file.filename={routes} \
             --global.checknewversion=false"
        );
        self.spawn(&format!("traefik{worker}"), &format!("n{worker}"), &command);
        until("Traefik serves", || self.client(&format!("10.80.0.1{worker}:80")));
    }

    /// Starts part `prometheus` in `lb`, scraping `ADDRESS:PORT` every second.
    pub fn prometheus(&self, target: &str) {
        let job = json!({"job_name": "nodegate", "scrape_interval": "1s", "static_configs": [{"targets": [target]}]});
        let config = self.write("prometheus.yml", &json!({"scrape_configs": [job]}).to_string());
        let flags = "--storage.tsdb.path tsdb --web.listen-address 127.0.0.1:9090";
        self.spawn("prometheus", "lb", &format!("prometheus --config.file {config} {flags}"));
    }

    /// The first value of an instant query, which must be fit for a URL.
    pub fn query(&self, expression: &str) -> Option<f64> {
        let reply = self.get("lb", &format!("127.0.0.1:9090/api/v1/query?query={expression}"));
        serde_json::from_str::<Value>(&reply.body).ok()?["data"]["result"][0]["value"][1].as_str()?.parse().ok()
    }

    /// Publishes a port of the worker's pod with the CNI portmap plugin.
    pub fn hostport(&self, worker: u8, host_port: u16, pod_port: u16) {
        self.portmap("ADD", worker, host_port, pod_port);
    }

    pub fn remove_hostport(&self, worker: u8, host_port: u16, pod_port: u16) {
        self.portmap("DEL", worker, host_port, pod_port);
    }

    fn portmap(&self, verb: &str, n: u8, host_port: u16, pod_port: u16) {
        let sandbox = format!("/run/netns/p{n}");
        let ips = [format!("10.244.{n}.2/24"), format!("fd00:244:{n}::2/64")];
        let ips = ips.map(|address| json!({"address": address, "interface": 0}));
        let config = json!({
            "cniVersion": "1.0.0", "name": "lab", "type": "portmap",
            "runtimeConfig": {"portMappings": [{"hostPort": host_port, "containerPort": pod_port, "protocol": "tcp"}]},
            "prevResult": {
                "cniVersion": "1.0.0", "interfaces": [{"name": "eth0", "sandbox": sandbox}],
                "ips": ips[..if self.dual_stack { 2 } else { 1 }],
            },
        });
        let env = format!("CNI_COMMAND={verb} CNI_CONTAINERID=pod{host_port} CNI_NETNS={sandbox} CNI_IFNAME=eth0");
        self.sh(&format!("n{n}"), &format!("{env} CNI_PATH=$PWD portmap <<<'{config}'"));
    }
}
