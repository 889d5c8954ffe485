//! logind's warning of a shutdown, and the lock that delays it.

use std::time::Duration;

use futures_util::StreamExt;
use zbus::{MessageStream, OwnedFd, Result};

use super::bus::{Bus, Object};

const LOGIND: Object<'static> = Object {
    service: "org.freedesktop.login1",
    path: "/org/freedesktop/login1",
    interface: "org.freedesktop.login1.Manager",
};
const SIGNAL: &str = "type='signal',sender='org.freedesktop.login1',path='/org/freedesktop/login1',\
    interface='org.freedesktop.login1.Manager',member='PrepareForShutdown'";

/// A shutdown waits until this is dropped, but no longer than `longest_delay`.
pub async fn delay_shutdown(bus: &Bus) -> Result<OwnedFd> {
    let request = ("shutdown", "nodegate", "Letting the load balancer stop sending traffic", "delay");
    bus.call(LOGIND, "Inhibit", &request).await?.body().deserialize()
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
        self.0.next().await.unwrap_or_else(|| Err(zbus::Error::Failure("the system bus closed".into()))).map(drop)
    }
}
