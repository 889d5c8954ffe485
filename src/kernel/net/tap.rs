//! The TAP device. It is not persistent, so it goes, with its routes, when the process does.

use std::io;

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

pub struct Tap(AsyncFd<tappers::Tap>);

impl Tap {
    pub const PREFIX: &str = "nodegate";

    pub fn name(number: u8) -> String {
        format!("{}{number}", Self::PREFIX)
    }

    /// Fails with `ResourceBusy` if the name is taken.
    pub fn create(number: u8) -> io::Result<Self> {
        let mut tap = tappers::Tap::new_named(tappers::Interface::new(Self::name(number))?)?;
        tap.set_nonblocking(true)?;
        super::register(tap, Interest::READABLE).map(Self)
    }

    /// The kernel routes and filters the frame before this returns.
    pub fn send(&self, frame: &[u8]) -> io::Result<()> {
        self.0.get_ref().send(frame).map(drop)
    }

    /// Never waits.
    pub fn receive(&self, frame: &mut [u8]) -> io::Result<usize> {
        self.0.get_ref().recv(frame)
    }

    /// Waits for a frame. Fails once the device has been deleted.
    pub async fn next(&self, frame: &mut [u8]) -> io::Result<usize> {
        self.0.async_io(Interest::READABLE | Interest::ERROR, |tap| tap.recv(frame)).await
    }
}
