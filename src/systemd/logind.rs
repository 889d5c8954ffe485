//! logind's warning of a shutdown, and the lock that delays it.

use std::os::fd::OwnedFd;
use std::time::Duration;

use futures_util::StreamExt;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use zbus::{Error, MessageStream, Result};

use super::bus::{Bus, Object, in_time};

const LOGIND: Object<'static> = Object {
    service: "org.freedesktop.login1",
    path: "/org/freedesktop/login1",
    interface: "org.freedesktop.login1.Manager",
};
const SIGNAL: &str = "type='signal',sender='org.freedesktop.login1',path='/org/freedesktop/login1',\
    interface='org.freedesktop.login1.Manager',member='PrepareForShutdown'";

/// Where `nodegate-inhibit.socket` listens.
const LOCK_HELPER: &str = "/run/nodegate-inhibit.sock";

/// A shutdown waits until this is dropped, but no longer than `longest_delay`.
pub struct Lock(OwnedFd);

impl Lock {
    pub async fn take(bus: &Bus) -> Result<Self> {
        let request = ("shutdown", "nodegate", "Letting the load balancer stop sending traffic", "delay");
        match bus.call(LOGIND, "Inhibit", &request).await {
            Ok(reply) => Ok(Self(reply.body().deserialize::<zbus::OwnedFd>()?.into())),
            Err(refusal) => in_time(Self::through_helper())
                .await
                .map_err(|error| Error::Failure(format!("{refusal}; and from nodegate-inhibit.socket: {error}"))),
        }
    }

    /// Without polkit, logind refuses everybody but root. The helper echoes once it holds the lock for us.
    async fn through_helper() -> Result<Self> {
        let mut helper = UnixStream::connect(LOCK_HELPER).await?;
        helper.write_u8(0).await?;
        helper.read_u8().await?;
        Ok(Self(helper.into_std()?.into()))
    }

    /// False once logind or the helper has closed its end.
    pub fn is_held(&self) -> bool {
        poll(&mut [PollFd::new(&self.0, PollFlags::empty())], Some(&Timespec::default())) == Ok(0)
    }
}

pub async fn longest_delay(bus: &Bus) -> Result<Duration> {
    bus.property(LOGIND, "InhibitDelayMaxUSec").await.map(Duration::from_micros)
}

pub async fn is_shutting_down(bus: &Bus) -> Result<bool> {
    bus.property(LOGIND, "PreparingForShutdown").await
}

pub struct Announcements(MessageStream);

impl Announcements {
    pub async fn subscribe(bus: &Bus) -> Result<Self> {
        MessageStream::for_match_rule(SIGNAL, &bus.connection().await?, None).await.map(Self)
    }

    /// Waits until a shutdown is announced or cancelled. Any user can send us such a signal, so it is only
    /// a reason to ask `is_shutting_down`.
    pub async fn next(&mut self) -> Result<()> {
        self.0.next().await.unwrap_or_else(|| Err(Error::Failure("the system bus closed".into()))).map(drop)
    }
}
