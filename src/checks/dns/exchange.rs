//! One DNS question to one server.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use simple_dns::{CLASS, Name, Packet, PacketFlag, Question, RCODE, TYPE, header_buffer};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UdpSocket};
use tokio::time::timeout;

use crate::kernel::netfilter::Family;

/// Each has a new socket, and so behind a Service perhaps another pod.
const ATTEMPTS: u32 = 3;
const HEADER: usize = 12;

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "UPPERCASE")]
pub enum Transport {
    Udp,
    Tcp,
}

/// The header says all that we ask.
#[derive(Clone, Copy, Debug)]
pub struct Answer {
    pub code: RCODE,
    pub records: u16,
    pub truncated: bool,
}

pub async fn ask(server: SocketAddr, over: Transport, name: &str, kind: TYPE, limit: Duration) -> io::Result<Answer> {
    let mut packet = Packet::new_query(crate::random::number() as u16);
    packet.set_flags(PacketFlag::RECURSION_DESIRED);
    packet.questions.push(Question::new(
        Name::new(name).map_err(io::Error::other)?,
        kind.into(),
        CLASS::IN.into(),
        false,
    ));
    let question = packet.build_bytes_vec().map_err(io::Error::other)?;

    // A later attempt does not end an earlier one, so a slow server has the whole time.
    let attempts = (0..ATTEMPTS).map(|attempt| {
        let (question, delay) = (&question, limit / ATTEMPTS * attempt);
        Box::pin(async move {
            tokio::time::sleep(delay).await;
            let exchange = async {
                if over == Transport::Udp { udp(server, question).await } else { tcp(server, question).await }
            };
            timeout(limit - delay, exchange).await.unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into()))
        })
    });
    futures_util::future::select_ok(attempts).await.map(|(answer, _)| answer)
}

async fn udp(server: SocketAddr, question: &[u8]) -> io::Result<Answer> {
    let socket = UdpSocket::bind((Family::of(server.ip()).address(0), 0)).await?;
    socket.connect(server).await?;
    socket.send(question).await?;
    let mut header = [0; HEADER];
    loop {
        if socket.recv(&mut header).await? == HEADER
            && let Some(answer) = answer(question, &header)
        {
            return Ok(answer);
        }
    }
}

async fn tcp(server: SocketAddr, question: &[u8]) -> io::Result<Answer> {
    let mut stream = TcpStream::connect(server).await?;
    stream.write_all(&[&(question.len() as u16).to_be_bytes(), question].concat()).await?;
    // Read it all: closing with input left would reset the connection.
    let mut reply = vec![0; stream.read_u16().await?.into()];
    stream.read_exact(&mut reply).await?;
    let header = reply.first_chunk().and_then(|header| answer(question, header));
    header.ok_or_else(|| io::Error::new(io::ErrorKind::InvalidData, "not a DNS answer"))
}

fn answer(question: &[u8], header: &[u8; HEADER]) -> Option<Answer> {
    let has = |flag| header_buffer::has_flags(header, flag).unwrap_or(false);
    let (code, records) = (header_buffer::rcode(header).ok()?, header_buffer::answers(header).ok()?);
    (question.starts_with(&header[..2]) && has(PacketFlag::RESPONSE)).then(|| Answer {
        code,
        records,
        truncated: has(PacketFlag::TRUNCATION),
    })
}

/// As `dig` prints it.
pub fn code_name(code: RCODE) -> String {
    match code {
        RCODE::ServerFailure => "SERVFAIL".into(),
        RCODE::NameError => "NXDOMAIN".into(),
        other => format!("{other:?}").to_uppercase(),
    }
}
