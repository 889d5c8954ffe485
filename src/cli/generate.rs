//! `nodegate generate`

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use super::output::Session;
use crate::config::TrafficPort;
use crate::generate::settings::{self, Preset};
use crate::generate::{Checksum, Install, Url, butane, cloud_init, ignition, kubernetes};

/// Bytes. EC2 allows 16 KB of user data, and the node's own join step needs its share.
const SIZE_LIMIT: usize = 12_000;

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
enum Format {
    /// A shell script for cloud-init; MIME multipart with the eks preset
    CloudInit,
    /// Butane, variant flatcar 1.0.0
    Butane,
    /// Ignition, spec 3.3.0
    Ignition,
    /// A DaemonSet and what it needs, for kubectl apply
    Kubernetes,
}

#[derive(Debug, clap::Args)]
pub struct Args {
    format: Format,
    /// Where new machines download the static binary
    #[arg(long)]
    url: Option<Url>,
    /// The binary's SHA-256, which every machine verifies
    #[arg(long, value_name = "HEX", conflicts_with = "binary")]
    sha256: Option<Checksum>,
    /// Work out the SHA-256 from this copy of the binary
    #[arg(long, value_name = "FILE")]
    binary: Option<PathBuf>,
    /// The container image, for the kubernetes format
    #[arg(long, value_name = "REF", conflicts_with_all = ["url", "sha256", "binary"])]
    image: Option<String>,
    /// Settings for a kind of cluster
    #[arg(long, value_name = "NAME")]
    preset: Option<Preset>,
    /// A port where the load balancer sends traffic, in place of those of the preset and --config; may be repeated
    #[arg(long = "port", value_name = "PORT", value_delimiter = ',')]
    ports: Vec<TrafficPort>,
}

pub fn run(args: Args, session: &Session) -> Result<()> {
    ensure!(!session.json || args.format == Format::Ignition, "--json does not apply: only ignition is JSON");
    let config =
        settings::merge(args.preset, args.format == Format::Kubernetes, session.config.as_deref(), &args.ports)?;
    let text = match args.format {
        Format::CloudInit if args.preset == Some(Preset::Eks) => user_data(args, &config, cloud_init::multipart),
        Format::CloudInit => user_data(args, &config, cloud_init::script),
        Format::Butane => user_data(args, &config, butane::render),
        Format::Ignition => user_data(args, &config, ignition::render),
        Format::Kubernetes => kubernetes::render(&args.image.context("this format needs --image")?, &config),
    };
    Ok(std::io::stdout().write_all(text?.as_bytes())?)
}

fn user_data(args: Args, config: &str, render: fn(&Install) -> String) -> Result<String> {
    let url = args.url.context("this format needs --url")?;
    let checksum = match args.binary {
        Some(path) => Checksum::of_binary(&path).with_context(|| format!("cannot use --binary {}", path.display()))?,
        None => args.sha256.context("give --sha256 or --binary")?,
    };
    let config = format!("# From `nodegate generate`. Put your own settings in conf.d/*.toml.\n{config}");
    let text = render(&Install { url, checksum, config });
    let size = text.len();
    ensure!(
        size <= SIZE_LIMIT,
        "the user data would take {size} of {SIZE_LIMIT} bytes: use a shorter --url or fewer settings"
    );
    Ok(text)
}
