//! Running shell commands somewhere.

use std::ffi::OsStr;
use std::process::{Command, Output};
use std::time::Duration;

use super::{NODEGATE, eventually, search_path, source};

pub const PATIENCE: Duration = Duration::from_secs(120);

/// How a command ended, and all that it printed.
#[derive(Debug)]
pub struct Ran {
    /// -1 if it did not exit by itself.
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl From<Output> for Ran {
    fn from(output: Output) -> Self {
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        Self { code: output.status.code().unwrap_or(-1), stdout: text(&output.stdout), stderr: text(&output.stderr) }
    }
}

impl Ran {
    pub fn of(command: &mut Command) -> Self {
        command.output().unwrap_or_else(|error| panic!("{command:?}: {error}")).into()
    }

    pub fn ok(&self) -> bool {
        self.code == 0
    }

    /// Standard output, then standard error.
    pub fn text(&self) -> String {
        format!("{}{}", self.stdout, self.stderr)
    }

    /// Standard output as JSON, whatever the exit status.
    #[track_caller]
    pub fn json(&self) -> serde_json::Value {
        match serde_json::from_str(&self.stdout) {
            Ok(value) => value,
            Err(error) => panic!("{error} in {self:?}"),
        }
    }

    /// The trimmed output. Fails the test, naming `what` was run, unless the command succeeded.
    #[track_caller]
    pub fn expect_ok(self, what: &str) -> String {
        assert!(self.ok(), "{what}\nexit {}: {}", self.code, self.text());
        self.stdout.trim().into()
    }
}

pub trait Shell {
    /// Runs `script` in a shell that stops at the first failing command.
    fn try_sh(&self, script: &str) -> Ran;

    /// How long [`Shell::until`] waits here.
    fn patience(&self) -> Duration {
        PATIENCE
    }

    /// The trimmed output of a script that must succeed.
    #[track_caller]
    fn sh(&self, script: &str) -> String {
        self.try_sh(script).expect_ok(script)
    }

    /// Repeats `script` until it succeeds.
    #[track_caller]
    fn until(&self, script: &str) {
        eventually(self.patience(), script, || {
            let ran = self.try_sh(script);
            if ran.ok() { Ok(()) } else { Err(ran.text()) }
        })
    }
}

/// This machine, at the top of the repository. `$NODEGATE` is the binary under test.
pub struct Here;

impl Shell for Here {
    fn try_sh(&self, script: &str) -> Ran {
        let mut shell = Command::new("sh");
        shell.args(["-ec", script]).current_dir(source("."));
        Ran::of(shell.env("PATH", search_path()).env("NODEGATE", NODEGATE))
    }
}

/// Text or a path as one word for a shell.
pub fn quote(text: impl AsRef<OsStr>) -> String {
    shlex::try_quote(text.as_ref().to_str().unwrap()).unwrap().into()
}
