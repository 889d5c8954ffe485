//! One connection to the system bus, made when first needed and again when it breaks.

use std::time::Duration;

use serde::Serialize;
use tokio::sync::Mutex;
use zbus::wire::{DynamicType, OwnedVariant};
use zbus::{Connection, Error, Message, Result};

const PATIENCE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Bus(Mutex<Option<Connection>>);

#[derive(Clone, Copy)]
pub(super) struct Object<'a> {
    pub service: &'a str,
    pub path: &'a str,
    pub interface: &'a str,
}

pub(super) async fn in_time<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let late = |_| Err(Error::Failure("the system bus does not answer".into()));
    tokio::time::timeout(PATIENCE, Box::pin(work)).await.unwrap_or_else(late)
}

impl Bus {
    /// Whether systemd runs this machine.
    pub fn expected(&self) -> bool {
        sd_notify::booted().unwrap_or(false)
    }

    pub(super) async fn connection(&self) -> Result<Connection> {
        if !self.expected() {
            return Err(Error::Failure("systemd does not run this machine".into()));
        }
        in_time(async {
            let mut slot = self.0.lock().await;
            match slot.as_ref().filter(|connection| !connection.is_closed()) {
                Some(connection) => Ok(connection.clone()),
                None => Ok(slot.insert(Connection::system().await?).clone()),
            }
        })
        .await
    }

    pub(super) async fn call(
        &self,
        at: Object<'_>,
        method: &str,
        body: &(impl Serialize + DynamicType),
    ) -> Result<Message> {
        let connection = self.connection().await?;
        in_time(connection.call_method(Some(at.service), at.path, Some(at.interface), method, body)).await
    }

    pub(super) async fn property<T: TryFrom<OwnedVariant>>(&self, of: Object<'_>, name: &str) -> Result<T> {
        let properties = Object { interface: "org.freedesktop.DBus.Properties", ..of };
        let value: OwnedVariant = self.call(properties, "Get", &(of.interface, name)).await?.body().deserialize()?;
        value.try_into().map_err(|_| Error::IncorrectType)
    }
}
