//! User data that installs nodegate on a new machine, made from the files in `systemd/` and `config/`.

mod butane;
mod cloud_init;
mod download;
mod files;
mod ignition;
pub mod settings;

pub use download::{Checksum, Url};
pub use settings::Preset;

use anyhow::ensure;

/// Bytes. EC2 allows 16 KB of user data, and the node's own join step needs its share.
const SIZE_LIMIT: usize = 12_000;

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
    /// The text of `nodegate.toml`.
    pub config: String,
}

impl Install {
    pub fn render(&self, format: Format) -> anyhow::Result<String> {
        let text = match format {
            Format::CloudInit if self.preset == Some(Preset::Eks) => cloud_init::multipart(self),
            Format::CloudInit => cloud_init::script(self),
            Format::Butane => butane::render(self),
            Format::Ignition => ignition::render(self),
        };
        ensure!(
            text.len() <= SIZE_LIMIT,
            "the user data would take {} bytes, and the limit is {SIZE_LIMIT}: use a shorter --url or fewer settings",
            text.len()
        );
        Ok(text)
    }
}
