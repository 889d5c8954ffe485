//! `nodegate generate`

use super::output::Session;
use crate::generate::{Checksum, Format, Install, Preset, Url, settings};
use anyhow::{Context, ensure};
use std::io::Write;
use std::path::PathBuf;

#[derive(Debug, clap::Args)]
#[command(group = clap::ArgGroup::new("checksum").required(true))]
pub struct Args {
    format: Format,
    /// Where new machines download the static binary
    #[arg(long)]
    url: Url,
    /// The binary's SHA-256, which every machine verifies
    #[arg(long, value_name = "HEX", group = "checksum")]
    sha256: Option<Checksum>,
    /// Work out the SHA-256 from this copy of the binary
    #[arg(long, value_name = "FILE", group = "checksum")]
    binary: Option<PathBuf>,
    /// Settings for a kind of cluster
    #[arg(long, value_name = "NAME")]
    preset: Option<Preset>,
    /// A port where the load balancer sends traffic, in place of those of the preset and --config; may be repeated
    #[arg(long = "port", value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    ports: Vec<u16>,
}

pub fn run(args: Args, session: &Session) -> anyhow::Result<()> {
    ensure!(!session.json || matches!(args.format, Format::Ignition), "--json does not apply: only ignition is JSON");
    let config = settings::merge(args.preset, session.config.as_deref(), &args.ports)?;
    let checksum = match args.binary {
        Some(path) => Checksum::of_binary(&path).with_context(|| format!("cannot use --binary {}", path.display()))?,
        None => args.sha256.context("give --sha256 or --binary")?,
    };
    let install = Install { url: args.url, checksum, preset: args.preset, config };
    Ok(std::io::stdout().write_all(install.render(args.format)?.as_bytes())?)
}
