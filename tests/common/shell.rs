//! Running shell commands somewhere.

use std::process::Command;
use std::time::Duration;

use super::eventually;

pub const PATIENCE: Duration = Duration::from_secs(120);

#[derive(Debug)]
pub struct Ran {
    pub ok: bool,
    pub stdout: String,
    pub stderr: String,
}

impl Ran {
    pub fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
        let text = |bytes| String::from_utf8_lossy(bytes).trim().to_owned();
        Self { ok: output.status.success(), stdout: text(&output.stdout), stderr: text(&output.stderr) }
    }
}

pub trait Shell {
    /// Runs `script` with `sh -e`.
    fn try_sh(&self, script: &str) -> Ran;

    /// How long [`Shell::until`] waits here.
    fn patience(&self) -> Duration {
        PATIENCE
    }

    /// The trimmed output of a script that must succeed.
    #[track_caller]
    fn sh(&self, script: &str) -> String {
        let ran = self.try_sh(script);
        assert!(ran.ok, "failed: {script}\n{}\n{}", ran.stdout, ran.stderr);
        ran.stdout
    }

    /// Repeats `script` until it succeeds.
    #[track_caller]
    fn until(&self, script: &str) -> String {
        eventually(self.patience(), script, || {
            let ran = self.try_sh(script);
            if ran.ok { Ok(ran.stdout) } else { Err(format!("{}\n{}", ran.stdout, ran.stderr)) }
        })
    }
}

pub fn quote(text: &str) -> String {
    shlex::try_quote(text).unwrap().into()
}
