//! `nodegate run`: start, reload and stop.

mod commands;
mod engine;
mod introspect;
mod log;
mod node;
mod node_orders;
mod peers;
mod persistence;
mod pod;
mod publish;
pub mod report;
mod servers;
mod shutdown;

use std::rc::Rc;
use std::time::Duration;

use anyhow::{Result, ensure};
use rustix::fs::Mode;
use tokio::signal::unix::{SignalKind, signal};

pub use engine::Engine;
pub use servers::block_on;

use crate::boot::events::Kind;
use crate::checks::Runner;
use crate::config::{Config, Loader, Sources};
use crate::health::catalogue::node::CONFIG_INVALID;
use crate::kernel::{memory, process};
use crate::serve::control;
use crate::serve::sockets::Sockets;
use crate::systemd::notify;
use persistence::Persistence;
use servers::Servers;

/// How often the heap is trimmed of what floods of connections and large rule sets have left.
const TRIM_EVERY: Duration = Duration::from_secs(30);

pub fn run(loader: Loader) -> Result<()> {
    memory::tune_allocator();
    rustix::process::umask(Mode::from_raw_mode(0o077));
    let _log = log::Log::start()?;
    if process::in_pod() {
        return pod::run(loader);
    }
    let mut sockets = Sockets::inherit(process::inherited_descriptors());
    // A port that systemd holds open for a daemon that cannot start would pass a TCP check.
    block_on(async move { serve(&loader, &mut sockets).await.inspect_err(|_| sockets.release_unused(None)) })
}

fn load(loader: &Loader) -> Result<(Config, Vec<Runner>, Sources)> {
    let (config, sources) = loader.load()?;
    Runner::prepare(&config).map(|runners| (config, runners, sources))
}

/// Does all that can fail because of the config.
fn open(config: Config, sockets: &mut Sockets) -> Result<(Config, Vec<Runner>, control::Server)> {
    let runners = Runner::prepare(&config)?;
    sockets.release_unused(Some(&config));
    sockets.bind(&config)?;
    control::Server::bind(&config.control_socket).map(|control| (config, runners, control))
}

async fn serve(loader: &Loader, sockets: &mut Sockets) -> Result<()> {
    let (mut hangup, mut terminate, mut interrupt) =
        (signal(SignalKind::hangup())?, signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let current = loader.load().and_then(|(config, sources)| Ok((open(config, sockets)?, sources)));
    // What a reload would have refused must not stop a restart, which would take the node out.
    let ((config, runners, control), sources) = match current {
        Ok((opened, sources)) => (opened, Ok(sources)),
        Err(error) => match loader.last_good().and_then(|config| open(config, sockets).ok()) {
            Some(opened) => (opened, Err(error)),
            None => return Err(error),
        },
    };
    log::set_level(config.log_level);
    introduce(&config);

    let persistence = Rc::new(Persistence::resume(config)?);
    let (engine, mut servers) = (persistence.engine.clone(), Servers::new(process::raise_descriptor_limit()));
    match sources {
        Ok(sources) => persistence.save_config(sources),
        Err(error) => {
            let message = format!("started on the last good config, because the current one cannot be used: {error:#}");
            tracing::error!(reason = %CONFIG_INVALID, "{message}");
            engine.node.borrow_mut().own.config_error = Some(message);
        }
    }
    engine.evaluate();
    servers.start(&engine, sockets);
    engine.start(runners)?;
    notify::started();

    let handler = persistence.clone();
    let work = async {
        let commands = control.serve(async move |request| Box::pin(commands::handle(request, &handler)).await);
        tokio::join!(
            engine.run(notify::feed_watchdog),
            persistence.run(),
            shutdown::watch(&engine),
            commands,
            trim_heap()
        );
    };
    let reloads = async {
        while hangup.recv().await.is_some() {
            let result = reload(loader.clone(), &engine, sockets, &mut servers).await;
            record_reload(&engine, result.map(|sources| persistence.save_config(sources)));
        }
    };
    tokio::select! {
        () = Box::pin(work) => {}
        () = Box::pin(reloads) => {}
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }

    tracing::info!("stopping");
    // Keep answering until the last moment, so that the gap before the next process is short.
    engine.evaluate();
    engine.stop().await;
    persistence.finish().await;
    servers.finish().await;
    Ok(())
}

async fn trim_heap() {
    // Start-up, which allocates the most, is over by then.
    tokio::time::sleep(Duration::from_secs(2)).await;
    loop {
        memory::trim_heap();
        tokio::time::sleep(TRIM_EVERY).await;
    }
}

fn introduce(config: &Config) {
    let metrics = config.metrics_listen.map(|address| format!(", metrics on {address}")).unwrap_or_default();
    tracing::info!("nodegate {}: /healthz on {}{metrics}", env!("CARGO_PKG_VERSION"), config.listen);
    if let Some(risk) = crate::checks::lb::auto_repair_risk(config.listen.port()) {
        tracing::warn!("{}", risk.evidence);
    }
    let files = Vec::from_iter(config.files.iter().map(|file| file.display().to_string()));
    let files = if files.is_empty() { "no file, so the defaults apply".into() } else { crate::text::some_of(&files) };
    let (state, socket) = (config.state_dir.display(), config.control_socket.display());
    tracing::info!("config: {files}; state: {state}; control socket: {socket}");
}

async fn reload(loader: Loader, engine: &Rc<Engine>, sockets: &mut Sockets, servers: &mut Servers) -> Result<Sources> {
    let (config, runners, sources) = tokio::task::spawn_blocking(move || load(&loader)).await??;
    {
        let old = &engine.node.borrow().config;
        ensure!(config.state_dir == old.state_dir, "a change of `state_dir` needs a restart");
        ensure!(config.control_socket == old.control_socket, "a change of `control_socket` needs a restart");
    }
    sockets.bind(&config)?;
    servers.stop_accepting().await;
    sockets.release_unused(Some(&config));
    log::set_level(config.log_level);
    engine.node.borrow_mut().configure(config, crate::time::uptime());
    engine.reloaded.notify_one();
    engine.evaluate();
    servers.start(engine, sockets);
    engine.start(runners).map(|()| sources)
}

fn record_reload(engine: &Engine, result: Result<()>) {
    let mut node = engine.node.borrow_mut();
    node.own.config_error = result.err().map(|error| format!("{error:#}"));
    if let Some(error) = node.own.config_error.clone() {
        tracing::error!(reason = %CONFIG_INVALID, "reload failed, so the old config stays: {error}");
        node.state.note(
            Kind::Reload,
            "config-invalid",
            &format!("the reload failed, so the old config stays: {error}"),
        );
        node.published.counts.failed_reloads += 1;
    } else {
        tracing::info!("reloaded the config");
        node.state.note(Kind::Reload, "ok", "the config was reloaded");
        node.published.counts.reloads += 1;
    }
    drop(node);
    engine.evaluate();
}
