//! Writes the man pages and shell completions that the packages carry: `cargo run --example manual DIR`.

use anyhow::Context;
use clap_complete::Shell;
use std::path::Path;

fn main() -> anyhow::Result<()> {
    write(std::env::args_os().nth(1).context("usage: manual DIR")?.as_ref())
}

pub fn write(dir: &Path) -> anyhow::Result<()> {
    std::fs::create_dir_all(dir)?;
    for shell in [Shell::Bash, Shell::Fish, Shell::Zsh] {
        clap_complete::generate_to(shell, &mut nodegate::cli::command(), "nodegate", dir)?;
    }
    Ok(clap_mangen::generate_to(nodegate::cli::command(), dir)?)
}
