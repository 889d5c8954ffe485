//! Writes the man pages and shell completions that the packages carry: `cargo run --example manual DIR`.

use anyhow::Context;
use clap_complete::Shell;

fn main() -> anyhow::Result<()> {
    let dir = std::env::args_os().nth(1).context("usage: manual DIR")?;
    std::fs::create_dir_all(&dir)?;
    for shell in [Shell::Bash, Shell::Fish, Shell::Zsh] {
        clap_complete::generate_to(shell, &mut nodegate::cli::command(), "nodegate", &dir)?;
    }
    Ok(clap_mangen::generate_to(nodegate::cli::command(), &dir)?)
}
