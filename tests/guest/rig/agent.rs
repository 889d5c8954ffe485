//! Commands in the virtual machine, through QEMU's guest agent: a serial port, which no firewall under test can cut.

use crate::common::Ran;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, SystemTime};

/// Makes either end drop what an earlier connection left half said.
const FLUSH: u8 = 0xff;

struct Agent(BufReader<UnixStream>);

pub fn run(socket: &Path, script: &str) -> io::Result<Ran> {
    let mut agent = Agent::connect(socket)?;
    let started =
        agent.call("guest-exec", json!({"path": "/bin/sh", "arg": ["-ec", script], "capture-output": true}))?;
    loop {
        std::thread::sleep(Duration::from_millis(200));
        let status = agent.call("guest-exec-status", json!({"pid": started["pid"]}))?;
        if status["exited"] == true {
            let text = |key: &str| {
                let bytes = BASE64_STANDARD.decode(status[key].as_str().unwrap_or_default()).unwrap();
                String::from_utf8_lossy(&bytes).into_owned()
            };
            let code = status["exitcode"].as_i64().unwrap_or(-1) as i32;
            return Ok(Ran { code, stdout: text("out-data"), stderr: text("err-data") });
        }
    }
}

impl Agent {
    fn connect(socket: &Path) -> io::Result<Self> {
        let mut agent = Self(BufReader::new(UnixStream::connect(socket)?));
        agent.0.get_ref().set_read_timeout(Some(Duration::from_secs(30)))?;
        let id = SystemTime::UNIX_EPOCH.elapsed().unwrap().subsec_nanos();
        agent.0.get_mut().write_all(&[FLUSH])?;
        agent.send("guest-sync-delimited", json!({"id": id}))?;
        loop {
            agent.0.skip_until(FLUSH)?;
            if agent.receive()? == id {
                return Ok(agent);
            }
        }
    }

    fn call(&mut self, command: &str, arguments: Value) -> io::Result<Value> {
        self.send(command, arguments)?;
        self.receive()
    }

    fn send(&mut self, command: &str, arguments: Value) -> io::Result<()> {
        self.0.get_mut().write_all(format!("{}\n", json!({"execute": command, "arguments": arguments})).as_bytes())
    }

    fn receive(&mut self) -> io::Result<Value> {
        let mut line = String::new();
        self.0.read_line(&mut line)?;
        serde_json::from_str::<Value>(&line)?.get("return").cloned().ok_or_else(|| io::Error::other(line))
    }
}
