//! What the checks share.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use hyper::header::HeaderValue;
use tokio::sync::watch;

use super::exec::Launcher;
use crate::config::HostPort;
use crate::datapath::{Connector, Report};
use crate::rules::Rules;
use crate::systemd::Bus;
use crate::worker::Worker;

pub struct Context {
    pub bus: Bus,
    pub rules: Worker<Rules>,
    pub reports: watch::Receiver<Option<Arc<Report>>>,
    /// Set once the data path runs.
    pub connector: OnceCell<Connector>,
    /// Tells this process from every other, as a number and as a header.
    pub id: u32,
    pub identity: HeaderValue,
    pub state_dir: PathBuf,
    /// Every address that nodegate has bound.
    pub own_addresses: RefCell<Vec<SocketAddr>>,
    /// The ports that the ingress was last seen to serve.
    pub ingress_ports: RefCell<BTreeSet<u16>>,
    /// Ports of Local Services whose pods here still serve but are no longer ready, with the evidence.
    pub terminating: RefCell<BTreeMap<u16, String>>,
    /// kube-proxy's last word was that the node is on its way out of the cluster.
    pub ineligible: Cell<bool>,
    /// Counts the requests to run every check again at once.
    pub refresh: watch::Sender<u64>,
    /// The API server that kube-proxy talks to.
    pub(super) api_server: watch::Sender<Option<HostPort>>,
    pub(super) launcher: Launcher,
}

impl Context {
    pub fn new(reports: watch::Receiver<Option<Arc<Report>>>, state_dir: PathBuf) -> io::Result<Self> {
        let id = crate::random::number() as u32;
        Ok(Self {
            bus: Bus::default(),
            rules: Rules::spawn()?,
            reports,
            connector: OnceCell::new(),
            id,
            identity: id.into(),
            state_dir,
            own_addresses: RefCell::default(),
            ingress_ports: RefCell::default(),
            terminating: RefCell::default(),
            ineligible: Cell::new(false),
            refresh: watch::Sender::new(0),
            api_server: watch::Sender::new(None),
            launcher: Launcher::default(),
        })
    }

    pub fn latest_report(&self) -> Option<Arc<Report>> {
        self.reports.borrow().clone()
    }

    /// The data path's latest report, waiting for its first.
    pub async fn report(&self) -> Arc<Report> {
        let first = self.reports.clone().wait_for(Option::is_some).await.ok().and_then(|report| report.clone());
        match first {
            Some(report) => report,
            None => std::future::pending().await,
        }
    }

    pub(super) async fn has_listener(&self, port: u16) -> bool {
        self.report().await.listeners.iter().any(|listener| listener.address.port() == port)
    }

    /// Ends whatever `exec` checks have left running.
    pub async fn stop_commands(&self) {
        self.launcher.sweep().await;
    }
}
