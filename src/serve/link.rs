//! An accepted connection.

use std::cell::Cell;
use std::io::{self, ErrorKind, Read};
use std::net::TcpStream;
use std::os::fd::{AsFd, BorrowedFd};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use rustix::io::Errno;
use rustix::net::{SendFlags, Shutdown, send, shutdown};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf};

use crate::time::{Uptime, uptime};

/// What the crowd needs to know to choose whom to drop.
#[derive(Default)]
pub struct Activity {
    /// Since when the client has owed us the rest of a request.
    pub owing_since: Cell<Option<Uptime>>,
    pub answered_at: Cell<Option<Uptime>>,
    /// The connection closes after this answer.
    pub is_last: Cell<bool>,
}

impl Activity {
    pub fn answered(&self, now: Uptime) {
        self.owing_since.set(None);
        self.answered_at.set(Some(now));
    }
}

/// A health check's request is usually there by the time we accept it, and its answer fits the send buffer.
/// Such a connection is served without ever being added to epoll.
enum Stream {
    Direct(TcpStream),
    Polled(tokio::net::TcpStream),
    Broken,
}

pub struct Link {
    stream: Stream,
    /// Bytes that were read while looking for a PROXY header, and belong to the request.
    pub unread: Vec<u8>,
    pub activity: Rc<Activity>,
}

impl Link {
    pub fn new(stream: TcpStream, activity: Rc<Activity>) -> Self {
        Self { stream: Stream::Direct(stream), unread: Vec::new(), activity }
    }

    fn socket(&self) -> io::Result<BorrowedFd<'_>> {
        match &self.stream {
            Stream::Direct(stream) => Ok(stream.as_fd()),
            Stream::Polled(stream) => Ok(stream.as_fd()),
            Stream::Broken => Err(ErrorKind::NotConnected.into()),
        }
    }

    fn polled(&mut self) -> io::Result<Pin<&mut tokio::net::TcpStream>> {
        if matches!(self.stream, Stream::Direct(_))
            && let Stream::Direct(stream) = std::mem::replace(&mut self.stream, Stream::Broken)
        {
            self.stream = Stream::Polled(tokio::net::TcpStream::from_std(stream)?);
        }
        match &mut self.stream {
            Stream::Polled(stream) => Ok(Pin::new(stream)),
            _ => Err(ErrorKind::NotConnected.into()),
        }
    }

    /// Closing with unread input sends a reset, which can overtake our answer and which Azure counts as a failure.
    pub async fn linger(mut self) {
        if let Ok(mut stream) = self.polled() {
            let _ = stream.shutdown().await;
            let _ = tokio::io::copy(&mut stream.take(1 << 20), &mut tokio::io::sink()).await;
        }
    }
}

impl AsyncRead for Link {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        if !self.unread.is_empty() {
            let fits = buf.remaining().min(self.unread.len());
            let rest = self.unread.split_off(fits);
            buf.put_slice(&std::mem::replace(&mut self.unread, rest));
            return Poll::Ready(Ok(()));
        }
        // Only before the first answer: a client that keeps the connection must take turns with the others.
        if self.activity.answered_at.get().is_none()
            && let Stream::Direct(stream) = &mut self.stream
        {
            match stream.read(buf.initialize_unfilled_to(buf.remaining().min(1024))) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                result => return Poll::Ready(result.map(|length| buf.advance(length))),
            }
        }
        ready!(self.polled()?.poll_read(cx, buf))?;
        if self.activity.owing_since.get().is_none() {
            self.activity.owing_since.set(Some(uptime()));
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Link {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        // The last answer waits for the FIN, so that one packet carries both.
        let more = if self.activity.is_last.get() { SendFlags::MORE } else { SendFlags::empty() };
        match send(self.socket()?, bytes, SendFlags::NOSIGNAL | more) {
            Err(Errno::AGAIN) => self.polled()?.poll_write(cx, bytes),
            result => Poll::Ready(Ok(result?)),
        }
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(shutdown(self.socket()?, Shutdown::Write)?))
    }
}
