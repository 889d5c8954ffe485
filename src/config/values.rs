//! Single values, read as leniently as is unambiguous.

use std::fmt;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::str::FromStr;
use std::time::Duration;

use serde::de::{self, Deserialize, Deserializer, IntoDeserializer, SeqAccess, Visitor};
use tracing::Level;

use crate::datapath::PortSpec;
use crate::health::Role;
use crate::text::suggestion;

/// Declares a value that is parsed from text, whether or not the file puts it in quotes.
macro_rules! value {
    ($(#[$doc:meta])* $name:ident($inner:ty), $parse:expr) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq)]
        pub struct $name(pub $inner);

        impl FromStr for $name {
            type Err = String;

            fn from_str(text: &str) -> Result<Self, String> {
                let parse: fn(&str) -> Result<$inner, String> = $parse;
                parse(text.trim()).map(Self)
            }
        }

        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                deserializer.deserialize_any(Scalar(Self::from_str))
            }
        }
    };
}

/// Parses inside the deserializer, which then knows the line of a bad item in a list.
struct Scalar<T>(fn(&str) -> Result<T, String>);

impl<T> Visitor<'_> for Scalar<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a single value")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
        self.0(text).map_err(E::custom)
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_f64<E: de::Error>(self, number: f64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_bool<E: de::Error>(self, flag: bool) -> Result<T, E> {
        self.visit_str(&flag.to_string())
    }
}

/// A list, or one item without the brackets.
#[derive(Clone, Debug, PartialEq)]
pub struct List<T>(pub Vec<T>);

impl<'de, T: Deserialize<'de>> Deserialize<'de> for List<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(List(Vec::new()))
    }
}

impl<'de, T: Deserialize<'de>> Visitor<'de> for List<T> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<Self, A::Error> {
        Vec::deserialize(de::value::SeqAccessDeserializer::new(items)).map(Self)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Self, E> {
        T::deserialize(text.into_deserializer()).map(|item| Self(vec![item]))
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<Self, E> {
        self.visit_str(&number.to_string())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Http,
    Tcp,
    Dns,
    Unit,
    Exec,
}

/// A host name or an address, and a port.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HostPort {
    pub host: String,
    pub port: u16,
}

impl From<SocketAddr> for HostPort {
    fn from(address: SocketAddr) -> Self {
        Self { host: address.ip().to_string(), port: address.port() }
    }
}

impl fmt::Display for HostPort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}

impl HostPort {
    pub fn parse(text: &str, default_port: Option<u16>) -> Result<Self, String> {
        if let Ok(address) = text.parse::<SocketAddr>() {
            return port(&address.port().to_string()).map(|_| address.into());
        }
        let bare_ipv6 = text.trim_matches(['[', ']']).parse::<Ipv6Addr>().ok();
        let (host, number) = match (bare_ipv6, text.rsplit_once(':')) {
            (Some(address), _) => (address.to_string(), default_port),
            (None, Some((host, number))) => (host.to_lowercase(), Some(port(number)?)),
            (None, None) => (text.to_lowercase(), default_port),
        };
        let is_name = host.contains(|c: char| c.is_ascii_alphabetic())
            && host.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c));
        match number {
            Some(port) if is_name || host.parse::<std::net::IpAddr>().is_ok() => Ok(Self { host, port }),
            _ => Err(format!("{text:?} is not a host and port, such as \"127.0.0.1:2379\" or \"[::1]:2379\"")),
        }
    }
}

fn number(text: &str, what: &str, range: std::ops::RangeInclusive<u16>) -> Result<u16, String> {
    let (first, last) = (range.start(), range.end());
    let parsed = text.parse().ok().filter(|number| range.contains(number));
    parsed.ok_or_else(|| format!("{text:?} is not {what} from {first} to {last}"))
}

pub fn port(text: &str) -> Result<u16, String> {
    number(text, "a port", 1..=65535)
}

fn listen(text: &str) -> Result<SocketAddr, String> {
    let (host, number) = text.rsplit_once(':').unwrap_or(("", text));
    let address = match host.to_lowercase().as_str() {
        "" | "*" => port(number).ok().map(|port| (Ipv6Addr::UNSPECIFIED, port).into()),
        "localhost" => port(number).ok().map(|port| (Ipv4Addr::LOCALHOST, port).into()),
        _ => text.parse().ok().filter(|address: &SocketAddr| address.port() != 0),
    };
    address.ok_or_else(|| format!("{text:?} is not an address and a port from 1 to 65535, such as \"[::]:10270\""))
}

/// An entry of `ports`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum PortEntry {
    Number(PortSpec),
    /// `namespace/name`, perhaps with `:port`.
    Service(String),
}

fn service_port(text: &str) -> Option<String> {
    let is_label = |it: &str| (1..=63).contains(&it.len()) && it.chars().all(|c| c.is_ascii_alphanumeric() || c == '-');
    let (service, its_port) = text.split_once(':').map_or((text, None), |(service, port)| (service, Some(port)));
    let (namespace, name) = service.split_once('/')?;
    let is_port =
        |it: &str| is_label(it) && (it.contains(char::is_alphabetic) || port(it).is_ok_and(|n| n.to_string() == it));
    // "80/tcp" is a port as Docker writes it.
    let is_docker = port(namespace).is_ok() && its_port.is_none();
    (is_label(namespace) && is_label(name) && its_port.is_none_or(is_port) && !is_docker).then(|| text.to_lowercase())
}

fn port_entry(text: &str) -> Result<PortEntry, String> {
    if !text.starts_with(|c: char| c.is_ascii_digit() || "[:-".contains(c)) || text.contains('/') {
        let wrong = || format!("{text:?} is not a port, or a Service's port such as \"NAMESPACE/NAME:https\"");
        return service_port(text).map(PortEntry::Service).ok_or_else(wrong);
    }
    traffic_port(text).map(PortEntry::Number)
}

fn traffic_port(text: &str) -> Result<PortSpec, String> {
    if !text.contains(':') {
        return port(text).map(|port| PortSpec { port, address: None });
    }
    let address = text.parse().ok().filter(|address: &SocketAddr| address.port() != 0);
    let address =
        address.ok_or_else(|| format!("{text:?} is not a port, or an address and a port such as \"10.0.0.5:80\""))?;
    Ok(PortSpec { port: address.port(), address: Some(address.ip()).filter(|ip| !ip.is_unspecified()) })
}

fn served_path(text: &str) -> Result<String, String> {
    match text.parse::<hyper::Uri>() {
        Ok(uri) if text.starts_with('/') && uri.path() == text => Ok(super::canonical_path(text).into()),
        _ => Err(format!("{text:?} is not a path such as \"/healthz\"")),
    }
}

fn one_of<T: Copy>(text: &str, choices: &[(&str, T)]) -> Result<T, String> {
    let found = choices.iter().find(|(word, _)| word.eq_ignore_ascii_case(text));
    found.map(|(_, value)| *value).ok_or_else(|| {
        let words: Vec<&str> = choices.iter().map(|(word, _)| *word).collect();
        format!("{text:?} is not one of {}{}", words.join(", "), suggestion(&text.to_lowercase(), words.clone()))
    })
}

const KINDS: [(&str, Kind); 5] =
    [("http", Kind::Http), ("tcp", Kind::Tcp), ("dns", Kind::Dns), ("unit", Kind::Unit), ("exec", Kind::Exec)];
const LEVELS: [(&str, Level); 4] =
    [("error", Level::ERROR), ("warn", Level::WARN), ("info", Level::INFO), ("debug", Level::DEBUG)];
const ROLES: [(&str, Option<Role>); 4] =
    [("gate", Some(Role::Gate)), ("boot", Some(Role::Boot)), ("warn", Some(Role::Warn)), ("off", None)];

value!(Listen(SocketAddr), listen);
value!(ListenOrOff(Option<SocketAddr>), |text| match text.eq_ignore_ascii_case("off") {
    true => Ok(None),
    false => listen(text).map(Some),
});
value!(TrafficPort(PortEntry), port_entry);
value!(
    /// None is `off`. Port 0 stands for the check port.
    Peer(Option<HostPort>),
    |text| match text.eq_ignore_ascii_case("off") {
        true => Ok(None),
        false => HostPort::parse(text, Some(0)).map(Some).map_err(|_| {
            format!("{text:?} is not an address or a DNS name, such as \"10.0.0.5\" or \"workers.example.com:10270\"")
        }),
    }
);
value!(ServedPath(String), served_path);
value!(Span(Duration), crate::time::parse);
value!(Count(u32), |text| number(text, "a count", 1..=1000).map(u32::from));
value!(HttpStatus(u16), |text| number(text, "an HTTP status", 100..=599));
value!(Flag(bool), |text| one_of(text, &[("true", true), ("false", false)]));
value!(LogLevel(Level), |text| one_of(text, &LEVELS));
value!(Text(String), |text| Ok(text.into()));
value!(KindName(Kind), |text| one_of(text, &KINDS));
value!(
    /// None is `off`.
    RoleName(Option<Role>),
    |text| one_of(text, &ROLES)
);
