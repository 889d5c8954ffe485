//! A probe from this node that the application never sees, and that needs no privilege.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use socket2::{Domain, SockAddr, Socket, Type};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::Answer;

/// A connection attempt whose last ACK the kernel holds back for 200 ms. Dropping it sends a reset instead.
pub struct HalfOpen {
    socket: AsyncFd<Socket>,
    refused_at_once: Option<Answer>,
}

impl HalfOpen {
    /// An error is this process's trouble, and says nothing of the target.
    pub fn start(target: SocketAddr) -> io::Result<Self> {
        let socket = Socket::new(Domain::for_address(target), Type::STREAM.nonblocking(), None)?;
        socket.set_tcp_quickack(false)?;
        socket.set_linger(Some(Duration::ZERO))?;
        let refused_at_once = match socket.connect(&SockAddr::from(target)) {
            Ok(()) => None,
            Err(error) => match error.raw_os_error() {
                Some(libc::EINPROGRESS) => None,
                Some(libc::EADDRNOTAVAIL | libc::EAGAIN | libc::ENOBUFS | libc::ENOMEM) => return Err(error),
                _ => Some(answer(&error)),
            },
        };
        Ok(Self { socket: super::register(socket, Interest::WRITABLE)?, refused_at_once })
    }

    /// Goes on with a connection that was accepted.
    pub fn into_stream(self) -> io::Result<tokio::net::TcpStream> {
        tokio::net::TcpStream::from_std(self.socket.into_inner().into())
    }

    pub async fn ready(&self) {
        if self.refused_at_once.is_none() {
            let _ = self.socket.writable().await;
        }
    }

    /// Asks the kernel and not the runtime, whose news is late after a pause. Tells a failure only once.
    pub fn answer(&self) -> Option<Answer> {
        let socket = self.socket.get_ref();
        self.refused_at_once.or_else(|| {
            poll(&mut [PollFd::new(socket, PollFlags::OUT)], Some(&Timespec::default())).ok().filter(|n| *n > 0)?;
            Some(socket.take_error().ok()?.map_or(Answer::Accepted, |error| answer(&error)))
        })
    }
}

fn answer(error: &io::Error) -> Answer {
    match error.kind() {
        io::ErrorKind::ConnectionRefused => Answer::Refused,
        // It was accepted first.
        io::ErrorKind::ConnectionReset | io::ErrorKind::BrokenPipe => Answer::Accepted,
        io::ErrorKind::TimedOut => Answer::Silent,
        _ => Answer::Unreachable,
    }
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use super::*;

    async fn probe(target: SocketAddr) -> Option<Answer> {
        let probe = HalfOpen::start(target).unwrap();
        probe.ready().await;
        probe.answer()
    }

    #[tokio::test]
    async fn tells_open_from_closed_unseen_by_the_application() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        let address = listener.local_addr().unwrap();
        // A stall of 200 ms lets one handshake complete, so one unseen probe is the proof.
        let mut unseen = false;
        for _ in 0..5 {
            assert_eq!(probe(address).await, Some(Answer::Accepted));
            unseen |= listener.accept().is_err();
        }
        assert!(unseen);
        // Shutting down, unlike closing, also ends the copy that a forked test may hold.
        socket2::SockRef::from(&listener).shutdown(std::net::Shutdown::Both).unwrap();
        assert_eq!(probe(address).await, Some(Answer::Refused));
    }
}
