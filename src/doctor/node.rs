//! What the checks find: in the daemon if it is running, and otherwise in this process.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;
use tokio::time::timeout;

use super::{Finding, PATIENCE, Severity, of_status, processes};
use crate::boot::{Identity, State, Store};
use crate::checks::Runner;
use crate::config::{Config, covers};
use crate::daemon::{Engine, report};
use crate::health::catalogue::checks::{NO_PERMISSION, STALLED};
use crate::health::catalogue::datapath::CHECK_PORT_SHADOWED;
use crate::health::catalogue::node::NOT_RUNNING;
use crate::kernel::netfilter::listeners;
use crate::serve::control::{self, NotAllowed, NotRunning, Request};
use crate::status::Status;
use crate::systemd::{Bus, Unit};
use crate::time::uptime;

const DAEMON_PATIENCE: Duration = Duration::from_millis(800);

pub async fn findings(socket: PathBuf, config: Option<&Config>, bus: &Bus) -> Result<Vec<Finding>> {
    let ask = move || {
        // The brief answer comes at once from any daemon that is alive.
        let brief: Status = control::ask(&socket, &Request::Status { full: false }, DAEMON_PATIENCE)?;
        anyhow::Ok(control::ask(&socket, &Request::Refresh, PATIENCE + DAEMON_PATIENCE).unwrap_or(brief))
    };
    let mut findings = match tokio::task::spawn_blocking(ask).await? {
        Ok(status) => return Ok(of_status(&status, true)),
        Err(error) if error.is::<NotRunning>() => {
            // Without its unit, nodegate has not been installed, and no load balancer depends on it.
            let installed =
                Unit::named(bus, &["nodegate.service"]).await.is_ok_and(|units| units.iter().any(|unit| unit.exists));
            let absent =
                Finding::new(if installed { Severity::Error } else { Severity::Info }, NOT_RUNNING, error.to_string());
            config.into_iter().flat_map(port_conflicts).chain([absent]).collect()
        }
        Err(error) if error.is::<NotAllowed>() => {
            vec![Finding::new(Severity::Warning, NO_PERMISSION, error.to_string()).advising("Run doctor with sudo.")]
        }
        Err(error) => vec![Finding::new(Severity::Error, STALLED, format!("{error:#}"))],
    };
    if let Some(config) = config {
        findings.extend(of_status(&run_checks(config.clone()).await?, false));
    }
    Ok(findings)
}

/// Other processes on the ports that the daemon would bind.
fn port_conflicts(config: &Config) -> Vec<Finding> {
    let listeners = listeners().unwrap_or_default();
    let taken = config.bindings().filter_map(|(key, address)| {
        let holder = listeners.iter().find(|it| covers(address, it.address) || covers(it.address, address))?;
        let who = processes::holder_of(holder.inode).unwrap_or_else(|| format!("a process of user {}", holder.uid));
        let evidence = format!(
            "{who} listens on {} (`{key}`), so nodegate cannot start and the load balancer never reaches it",
            holder.address
        );
        let finding = Finding::new(Severity::Error, CHECK_PORT_SHADOWED, evidence);
        Some(match who.starts_with("nodegate ") {
            true => {
                finding.advising("That is another nodegate. To ask it, run this as its user and with its --config.")
            }
            false => finding.advising(format!("Move that process to another port, or change `{key}`.")),
        })
    });
    taken.collect()
}

async fn run_checks(config: Config) -> Result<Status> {
    let (identity, now) = (Identity::read()?, uptime());
    let mut state = Store::peek(&config.state_dir, &identity).ok().flatten().unwrap_or_else(|| State::new(&identity));
    state.begin(&identity, None, now, Timestamp::now());
    let runners = Runner::prepare(&config)?;
    let engine = Engine::new(config, state, now)?;
    engine.start(runners)?;
    // They are not ours while the daemon is down.
    engine.context.own_addresses.take();

    let status = tokio::select! {
        () = engine.run(|| ()) => report::status(&engine),
        status = timeout(PATIENCE + DAEMON_PATIENCE, report::fresh_status(&engine)) => status.unwrap_or_else(|_| report::status(&engine)),
    };
    engine.stop().await;
    Ok(status)
}
