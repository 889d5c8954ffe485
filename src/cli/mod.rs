//! The command line. Exit status: 0 fine, 1 not ready or errors found, 2 could not run.

mod boots;
mod control;
mod doctor;
mod events;
mod generate;
mod output;
mod status;
mod validate;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};

use crate::config::{Loader, TrafficPort};
use crate::serve::control::Request;
use crate::time;
use output::Session;

/// One load balancer health check for a Kubernetes node, drawn from its real data path
#[derive(Parser)]
#[command(
    name = "nodegate",
    version,
    after_help = "Exit status: 0 fine, 1 not ready or errors found, 2 could not run."
)]
struct Cli {
    /// The config file; conf.d/*.toml beside it is read too [default: /etc/nodegate/nodegate.toml]
    #[arg(long, global = true, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Print the result as JSON
    #[arg(long, global = true)]
    json: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the daemon
    Run {
        /// A port where the load balancer sends traffic, in place of the config's `ports`; may be repeated
        #[arg(long = "port", value_name = "PORT", value_delimiter = ',')]
        ports: Vec<TrafficPort>,
    },
    /// Check the config without starting anything
    Validate,
    /// Show the verdict, its cause and what to try
    Status,
    /// Run every check now, and say why the load balancer finds this node unhealthy
    Doctor {
        /// Also look for pending LoadBalancer Services, through kubectl
        #[arg(long, value_name = "FILE")]
        kubeconfig: Option<PathBuf>,
    },
    /// Show what happened and when: changes of verdict, checks, drains and reloads
    Events {
        /// Show only what happened since then: 2h, or in UTC, 02:10 or "2026-03-01 02:10"
        #[arg(long, value_name = "WHEN", value_parser = events::parse_since)]
        since: Option<jiff::Timestamp>,
    },
    /// List the last boots, or show one as a timeline
    Boots {
        /// A boot id or its start; or 0 for this boot, -1 for the one before
        #[arg(allow_negative_numbers = true)]
        boot: Option<String>,
    },
    /// Wait until the node is ready
    WaitReady {
        /// Give up after this long
        #[arg(long, value_name = "DURATION", value_parser = time::parse, default_value = "10m")]
        timeout: Duration,
    },
    /// Take the node out of the load balancer
    Drain(control::DrainArgs),
    /// End a drain
    Undrain,
    /// Ignore a check for a while, when nodegate is wrong about it
    Mute {
        /// The check's name, as `status` shows it
        check: String,
        /// How long, such as 30m; at most 30 days
        #[arg(long = "for", value_name = "DURATION", value_parser = time::parse, required_unless_present = "off")]
        duration: Option<Duration>,
        /// End the mute now
        #[arg(long, conflicts_with = "duration")]
        off: bool,
    },
    /// Forget a component that you have removed, or all that was learnt of the ports and peers
    Forget {
        /// ingress, kubelet, runtime or service-proxy; or port/N, nodeports or peers, which all do the same
        check: String,
    },
    /// Print user data that installs nodegate on new machines, or a DaemonSet
    Generate(generate::Args),
}

/// For the man page and the completions.
pub fn command() -> clap::Command {
    Cli::command()
}

pub fn main() -> ExitCode {
    crate::kernel::process::use_built_in_name_lookups();
    let Cli { config, json, command } = Cli::parse();
    let session = Session { config, json };
    match execute(command, &session) {
        Ok(fine) => u8::from(!fine).into(),
        Err(error) => {
            session.print_error(&error);
            2.into()
        }
    }
}

/// Returns whether all is fine.
fn execute(command: Command, session: &Session) -> Result<bool> {
    match command {
        Command::Run { .. } if session.json => anyhow::bail!("`run` has no JSON output; use `nodegate status --json`"),
        Command::Run { ports } => crate::daemon::run(Loader { file: session.config.clone(), ports }).map(|()| true),
        Command::Validate => validate::run(session),
        Command::Status => status::run(session),
        Command::Doctor { kubeconfig } => doctor::run(kubeconfig.as_deref(), session),
        Command::Events { since } => events::run(since, session),
        Command::Boots { boot } => boots::run(boot.as_deref(), session),
        Command::WaitReady { timeout } => control::wait_ready(timeout, session),
        Command::Drain(args) => control::drain(args, session),
        Command::Undrain => control::order(&Request::Undrain, session),
        Command::Mute { check, duration, .. } => control::order(&Request::Mute { check, duration }, session),
        Command::Forget { check } => control::order(&Request::Forget { check }, session),
        Command::Generate(args) => generate::run(args, session).map(|()| true),
    }
}
