//! Sending probes: from outside through our device, and from the node itself.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use futures_util::future::try_join_all;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::Host;
use super::tap::Connection;
use crate::datapath::Path;
use crate::datapath::diagnosis::SERVER_PATIENCE;
use crate::datapath::evidence::{Burst, Closing};
use crate::kernel::net::packet::{self, Flow, Reply, Segment};
use crate::kernel::net::{Answer, HalfOpen};

/// Between the probes of a burst, so that one lost moment does not take them all.
const GAP: Duration = Duration::from_millis(4);
/// A FIN that is not acknowledged is sent again after each of these, which add up to less than `SERVER_PATIENCE`.
const RETRANSMIT: [Duration; 3] = [Duration::from_millis(200), Duration::from_millis(500), Duration::from_secs(1)];
const FULL_SIZE_PATIENCE: Duration = Duration::from_millis(600);

/// A SYN and its answer. Dropping it resets the connection, so that neither the server nor conntrack keeps it.
pub struct Attempt {
    pub answer: Answer,
    latency: Duration,
    mss: Option<u16>,
    socket: Socket,
}

enum Socket {
    None,
    Outside(Probe),
    Inside(TcpStream),
}

/// A connection through our device.
pub struct Probe {
    pub connection: Connection,
    /// The server's sequence number.
    theirs: Option<u32>,
    fin_acknowledged: bool,
    /// A reset that conntrack knows nothing of is not translated, and to a foreign address it would be forwarded.
    needs_reset: bool,
}

impl Probe {
    fn send(&self, segment: Segment) -> io::Result<()> {
        self.connection.send(&packet::build(self.connection.flow, segment).ok_or(io::ErrorKind::InvalidInput)?)
    }

    async fn reply(&mut self, deadline: Instant) -> Option<Reply> {
        let packet = timeout_at(deadline, self.connection.replies.recv()).await.unwrap_or_else(|_| {
            self.connection.catch_up();
            self.connection.replies.try_recv().ok()
        });
        packet::parse(&packet?).map(|(_, reply)| reply)
    }

    /// The answer to a SYN of `size` bytes, or None.
    pub async fn open(&mut self, size: usize, patience: Duration) -> io::Result<Option<Reply>> {
        let deadline = Instant::now() + patience;
        self.send(Segment::Syn { size })?;
        while let Some(reply) = self.reply(deadline).await {
            match reply {
                Reply::SynAck { sequence, acknowledged, .. }
                    if acknowledged.wrapping_sub(self.connection.flow.sequence) as usize <= size + 1 =>
                {
                    (self.theirs, self.needs_reset) = (Some(sequence), true);
                }
                Reply::Error(Answer::Refused) => self.needs_reset = false,
                Reply::Error(_) | Reply::TooBig => {}
                _ => continue,
            }
            return Ok(Some(reply));
        }
        Ok(None)
    }

    async fn half_close(&mut self) -> Option<Closing> {
        let (theirs, deadline) = (self.theirs?, Instant::now() + SERVER_PATIENCE);
        self.send(Segment::Ack { theirs, fin: false }).ok()?;
        for pause in RETRANSMIT.into_iter().chain([SERVER_PATIENCE]) {
            if !self.fin_acknowledged {
                self.send(Segment::Ack { theirs, fin: true }).ok()?;
            }
            let until = deadline.min(Instant::now() + pause);
            while let Some(reply) = self.reply(until).await {
                match reply {
                    Reply::Ack { acknowledged } => {
                        self.fin_acknowledged |= acknowledged == self.connection.flow.sequence.wrapping_add(2)
                    }
                    Reply::Data | Reply::Error(Answer::Refused) => {
                        self.fin_acknowledged = true;
                        return Some(Closing::Closed);
                    }
                    _ => {}
                }
            }
        }
        Some(if self.fin_acknowledged { Closing::Ignored } else { Closing::Lost })
    }
}

impl Drop for Probe {
    fn drop(&mut self) {
        if self.needs_reset {
            let _ = self.send(Segment::Reset { after_fin: self.fin_acknowledged });
        }
    }
}

impl Attempt {
    fn without_socket(answer: Answer, started: Instant) -> Self {
        Self { answer, latency: started.elapsed(), mss: None, socket: Socket::None }
    }

    /// Finishes the handshake, says that we have nothing to send, and waits for the server to close too.
    pub async fn half_close(self) -> Option<Closing> {
        match self.socket {
            Socket::None => None,
            Socket::Outside(mut probe) => probe.half_close().await,
            Socket::Inside(mut stream) => {
                stream.shutdown().await.ok()?;
                let closed = timeout(SERVER_PATIENCE, stream.read(&mut [0])).await.is_ok();
                Some(if closed { Closing::Closed } else { Closing::Ignored })
            }
        }
    }
}

/// None: the packet might leave the node, which it must not with our made-up source.
pub async fn connect(host: &Host, path: Path) -> io::Result<Option<Connection>> {
    let Path::Outside(injection, target) = path else { return Ok(None) };
    if !host.is_local(target.ip()) && !host.is_translated(target).await {
        return Ok(None);
    }
    Ok(Some(host.device().ok_or_else(|| io::Error::other("our TAP device is gone"))?.connect(injection, target)))
}

pub async fn new_probe(host: &Host, path: Path) -> io::Result<Option<Probe>> {
    Ok(connect(host, path).await?.map(|connection| {
        let needs_reset = host.is_local(connection.flow.target.ip());
        Probe { connection, theirs: None, fin_acknowledged: false, needs_reset }
    }))
}

/// Without `goes_on`, the server's application never hears of it. An error is our own trouble.
pub async fn attempt(host: &Host, path: Path, patience: Duration, goes_on: bool) -> io::Result<Attempt> {
    let probe = new_probe(host, path).await?;
    let started = Instant::now();
    if let Some(mut probe) = probe {
        let (answer, mss) = match probe.open(0, patience).await? {
            Some(Reply::SynAck { mss, .. }) => (Answer::Accepted, mss),
            Some(Reply::Error(answer)) => (answer, None),
            _ => (Answer::Silent, None),
        };
        let socket = if goes_on { Socket::Outside(probe) } else { Socket::None };
        return Ok(Attempt { answer, latency: started.elapsed(), mss, socket });
    }
    let Path::Inside(target) = path else { return Ok(Attempt::without_socket(Answer::Refused, started)) };
    let probe = HalfOpen::start(target)?;
    let _ = timeout(patience, probe.ready()).await;
    let mut attempt = Attempt::without_socket(probe.answer().unwrap_or_default(), started);
    if goes_on && attempt.answer == Answer::Accepted {
        attempt.socket = Socket::Inside(probe.into_stream()?);
    }
    Ok(attempt)
}

/// With `goes_on`, also returns the first attempt, still open.
pub async fn burst(
    host: &Host,
    path: Path,
    count: usize,
    patience: Duration,
    goes_on: bool,
) -> io::Result<(Burst, Option<Attempt>)> {
    let attempts = try_join_all((0..count as u32).map(async |number| {
        if number > 0 {
            sleep(GAP * number).await;
        }
        attempt(host, path, patience, goes_on && number == 0).await
    }));
    let attempts = attempts.await?;
    let accepted = attempts.iter().filter(|attempt| attempt.answer == Answer::Accepted);
    let burst = Burst {
        answers: attempts.iter().map(|attempt| attempt.answer).collect(),
        latency: accepted.clone().map(|attempt| attempt.latency).max(),
        mss: accepted.filter_map(|attempt| attempt.mss).min(),
    };
    Ok((burst, attempts.into_iter().next()))
}

/// Straight to an address from this node, with a second try.
pub async fn ask(host: &Host, address: SocketAddr, patience: Duration) -> io::Result<Answer> {
    match attempt(host, Path::Inside(address), patience, false).await?.answer {
        Answer::Silent => Ok(attempt(host, Path::Inside(address), patience, false).await?.answer),
        answer => Ok(answer),
    }
}

/// Any answer will do, also "fragmentation needed": only silence is a black hole.
/// With `which`, also returns the backend that it met.
pub async fn full_size(
    host: &Host,
    path: Path,
    size: usize,
    patience: Duration,
    which: bool,
) -> Option<(bool, Option<SocketAddr>)> {
    let mut probe = new_probe(host, path).await.ok()??;
    let is_answered = probe.open(size, patience.max(FULL_SIZE_PATIENCE)).await.ok()?.is_some();
    // conntrack sends a small SYN of the same connection to the same backend, which tells a dead one from a black hole.
    if !is_answered && !matches!(probe.open(0, patience).await.ok()?, Some(Reply::SynAck { .. })) {
        return None;
    }
    let Flow { source, target, .. } = probe.connection.flow;
    Some((is_answered, if which { host.rules.run(move |rules| rules.backend_of(source, target)).await } else { None }))
}

/// One SYN to each until one is accepted. Where the firewall drops them, they reach nobody.
pub async fn scan(host: &Host, paths: &[Path]) -> Option<SocketAddr> {
    const PATIENCE: Duration = Duration::from_millis(250);
    for batch in paths.chunks(512) {
        let tries = batch.iter().zip(0..).map(async |(path, number)| {
            sleep(Duration::from_micros(100) * number).await;
            let (Path::Outside(_, address) | Path::Inside(address)) = *path else { return None };
            (attempt(host, *path, PATIENCE, false).await.ok()?.answer == Answer::Accepted).then_some(address)
        });
        if let Some(found) = futures_util::future::join_all(tries).await.into_iter().flatten().next() {
            return Some(found);
        }
    }
    None
}
