//! User data that installs nodegate on a new machine, made from the files in `systemd/` and `config/`.

mod butane;
mod cloud_init;
mod download;
mod files;
mod ignition;
mod preset;

pub use download::{Checksum, Url};
pub use preset::Preset;

use crate::config::Config;
use anyhow::ensure;

/// Bytes. EC2 allows 16 KB of user data, and the node's own join step needs its share.
const SIZE_LIMIT: usize = 6000;

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Format {
    /// A shell script for cloud-init; MIME multipart with the eks preset
    CloudInit,
    /// Butane, variant flatcar 1.0.0
    Butane,
    /// Ignition, spec 3.3.0
    Ignition,
}

/// What to install.
pub struct Install {
    pub url: Url,
    pub checksum: Checksum,
    pub preset: Option<Preset>,
    /// If there are any, they replace the preset's.
    pub ports: Vec<u16>,
}

impl Install {
    pub fn render(&self, format: Format) -> anyhow::Result<String> {
        Config::from_text(&self.config(), "the generated config")?;
        let text = match format {
            Format::CloudInit if self.preset == Some(Preset::Eks) => cloud_init::multipart(self),
            Format::CloudInit => cloud_init::script(self),
            Format::Butane => butane::render(self),
            Format::Ignition => ignition::render(self),
        };
        ensure!(
            text.len() <= SIZE_LIMIT,
            "the user data would take {} bytes, and the limit is {SIZE_LIMIT}: use a shorter --url or fewer --port",
            text.len()
        );
        Ok(text)
    }

    fn config(&self) -> String {
        preset::config(self.preset, &self.ports)
    }
}
