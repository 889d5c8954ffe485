//! What outlives the process: boot history, drains, the last good state, and the verdict over a restart.

mod drains;
pub mod events;
mod expiry;
pub mod facts;
pub mod handoff;
pub mod history;
mod state;
mod store;

pub use drains::{Drain, Drains, NodeOrders};
pub use expiry::Expiry;
pub use state::{LastGood, State};
pub use store::Store;

/// Which machine this is, and which of its boots.
#[derive(Clone, Debug)]
pub struct Identity {
    pub machine: String,
    pub boot: String,
    pub kernel: String,
}

/// A small file of the kernel's, or nothing.
pub fn read_trimmed(path: impl AsRef<std::path::Path>) -> Option<String> {
    std::fs::read_to_string(path).ok().map(|text| text.trim().into())
}

impl Identity {
    pub fn read() -> anyhow::Result<Self> {
        const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";
        // Images are often baked with their machine id. On EC2 the asset tag is the instance's id.
        let instance = read_trimmed("/sys/class/dmi/id/board_asset_tag").filter(|tag| tag.starts_with("i-"));
        Ok(Self {
            machine: read_trimmed("/etc/machine-id").unwrap_or_default() + &instance.unwrap_or_default(),
            boot: read_trimmed(BOOT_ID).ok_or_else(|| anyhow::anyhow!("cannot read {BOOT_ID}"))?,
            kernel: rustix::system::uname().release().to_string_lossy().into(),
        })
    }
}

#[cfg(test)]
mod tests;
