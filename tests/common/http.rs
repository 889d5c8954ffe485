//! A real client, without the cost of starting a program for each request.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use socket2::{Domain, Socket, Type};

use super::Sandbox;

/// The kernel completes a handshake however busy the server is. This allows for one lost SYN.
const CONNECT_TIMEOUT: Duration = Duration::from_millis(1200);
const READ_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub struct Reply {
    /// 0 when there was no HTTP answer; the body then says why.
    pub code: u16,
    pub body: String,
}

impl Sandbox {
    /// Sends a GET from a namespace to `ADDRESS:PORT[/PATH]`.
    pub fn get(&self, ns: &str, target: &str) -> Reply {
        self.within(ns, || Reply::fetch(target))
    }

    pub fn connect(&self, ns: &str, address: &str) -> io::Result<TcpStream> {
        self.within(ns, || connect(address))
    }
}

impl Reply {
    /// Like `Sandbox::get`, for a thread that is already in the namespace.
    pub fn fetch(target: &str) -> Self {
        exchange(target, connect)
    }

    /// Like `fetch`, but from a given address, and with no time for a second SYN: every loss shows.
    pub fn fetch_once(source: &str, target: &str) -> Self {
        exchange(target, |address| {
            let source = SocketAddr::new(source.parse().unwrap(), 0);
            let socket = Socket::new(Domain::for_address(source), Type::STREAM, None)?;
            socket.bind(&source.into())?;
            socket.connect_timeout(&address.parse::<SocketAddr>().unwrap().into(), Duration::from_millis(800))?;
            socket.set_read_timeout(Some(Duration::from_secs(2)))?;
            Ok(socket.into())
        })
    }

    /// Sends a GET over a connection that the caller has made.
    pub fn over(mut stream: TcpStream, path: &str) -> io::Result<Self> {
        // HTTP/1.0 rules out chunks, and the close ends the body.
        stream.write_all(format!("GET {path} HTTP/1.0\r\nHost: {}\r\n\r\n", stream.peer_addr()?).as_bytes())?;
        let mut answer = String::new();
        stream.read_to_string(&mut answer)?;
        let parsed = answer
            .split_once("\r\n\r\n")
            .and_then(|(head, body)| Some(Self { code: head.split(' ').nth(1)?.parse().ok()?, body: body.into() }));
        parsed.ok_or_else(|| io::Error::other(format!("not HTTP: {answer:?}")))
    }

    pub fn metric(&self, series: &str) -> Option<f64> {
        metric(&self.body, series)
    }
}

/// The value of a Prometheus series in a scrape, named as it is written there.
pub fn metric(scrape: &str, series: &str) -> Option<f64> {
    scrape.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' ')?.parse().ok())
}

fn connect(address: &str) -> io::Result<TcpStream> {
    let address: SocketAddr = address.parse().unwrap_or_else(|_| panic!("{address} is not ADDRESS:PORT"));
    let stream = TcpStream::connect_timeout(&address, CONNECT_TIMEOUT)?;
    stream.set_read_timeout(Some(READ_TIMEOUT))?;
    Ok(stream)
}

fn exchange(target: &str, connect: impl FnOnce(&str) -> io::Result<TcpStream>) -> Reply {
    let (address, path) = target.split_once('/').unwrap_or((target, ""));
    let reply = connect(address).and_then(|stream| Reply::over(stream, &format!("/{path}")));
    reply.unwrap_or_else(|error| Reply { code: 0, body: error.to_string() })
}
