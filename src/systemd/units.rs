//! The state of systemd's units.

use std::fmt;
use std::time::Duration;

use zbus::Result;
use zbus::wire::OwnedObjectPath;

use super::bus::{Bus, Object};

const MANAGER: Object<'static> = Object {
    service: "org.freedesktop.systemd1",
    path: "/org/freedesktop/systemd1",
    interface: "org.freedesktop.systemd1.Manager",
};

/// Name, description, load state, active state, sub-state, alias, object, and three fields about its job.
type Row = (String, String, String, String, String, String, OwnedObjectPath, u32, String, OwnedObjectPath);

#[derive(Clone, Debug)]
pub struct Unit {
    pub name: String,
    pub exists: bool,
    /// `active`, `failed`, `activating` and so on.
    pub state: String,
    path: OwnedObjectPath,
}

impl fmt::Display for Unit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.exists { write!(f, "{} is {}", self.name, self.state) } else { write!(f, "there is no {}", self.name) }
    }
}

impl Unit {
    /// Makes systemd load those that it does not hold in memory.
    pub async fn named(bus: &Bus, names: &[&str]) -> Result<Vec<Self>> {
        units(&bus.call(MANAGER, "ListUnitsByNames", &(names,)).await?)
    }

    /// Only those in memory, which every running or enabled unit is. It costs systemd no disk reads.
    pub async fn matching(bus: &Bus, patterns: &[&str]) -> Result<Vec<Self>> {
        let mut found = units(&bus.call(MANAGER, "ListUnitsByPatterns", &(Vec::<&str>::new(), patterns)).await?)?;
        found.retain(|unit| unit.exists);
        found.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(found)
    }

    pub fn is_active(&self) -> bool {
        matches!(self.state.as_str(), "active" | "reloading" | "refreshing")
    }

    fn object(&self) -> Object<'_> {
        Object { path: self.path.as_str(), interface: "org.freedesktop.systemd1.Unit", ..MANAGER }
    }

    /// `enabled`, `disabled`, `masked`, `static` and so on.
    pub async fn file_state(&self, bus: &Bus) -> Result<String> {
        bus.property(self.object(), "UnitFileState").await
    }

    pub async fn active_for(&self, bus: &Bus) -> Result<Duration> {
        let since: u64 = bus.property(self.object(), "ActiveEnterTimestampMonotonic").await?;
        Ok(crate::time::clock(rustix::time::ClockId::Monotonic).saturating_sub(Duration::from_micros(since)))
    }

    /// The units that start this one when they start.
    pub async fn pulled_in_by(&self, bus: &Bus) -> Vec<String> {
        let mut names = Vec::new();
        // Older versions of systemd lack UpheldBy.
        for relation in ["WantedBy", "RequiredBy", "BoundBy", "UpheldBy", "TriggeredBy"] {
            names.extend(bus.property::<Vec<String>>(self.object(), relation).await.unwrap_or_default());
        }
        names
    }
}

fn units(reply: &zbus::Message) -> Result<Vec<Unit>> {
    let rows: Vec<Row> = reply.body().deserialize()?;
    Ok(rows
        .into_iter()
        .map(|row| Unit { name: row.0, exists: row.2 != "not-found", state: row.3, path: row.6 })
        .collect())
}

pub async fn system_is_stopping(bus: &Bus) -> Result<bool> {
    Ok(bus.property::<String>(MANAGER, "SystemState").await? == "stopping")
}
