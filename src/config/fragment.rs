//! One file's keys, and how a later file overrides an earlier one.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, ensure};
use serde::Deserialize;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::values::{
    Count, Flag, HttpStatus, KindName, List, Listen, ListenOrOff, LogLevel, Peer, RoleName, ServedPath, Span, Text,
    TrafficPort,
};
use crate::text::{printable, suggestion};

const MAX_LISTENERS: usize = 64;

/// Declares a table whose optional keys a later file overrides one by one.
macro_rules! table {
    ($name:ident { $($key:ident: $type:ty,)* } $($extra:tt)*) => {
        #[derive(Debug, Default, Deserialize)]
        #[serde(default, deny_unknown_fields)]
        pub struct $name {
            $(pub $key: Option<$type>,)*
            $($extra)*
        }

        impl $name {
            pub const KEYS: &[&str] = &[$(stringify!($key)),*];

            fn override_with(&mut self, later: &mut Self) {
                $(self.$key = later.$key.take().or(self.$key.take());)*
            }
        }
    };
}

table! {
    Fragment {
        listen: Listen,
        metrics_listen: ListenOrOff,
        state_dir: PathBuf,
        control_socket: PathBuf,
        ports: List<TrafficPort>,
        peers: List<Peer>,
        aliases: List<ServedPath>,
        outside_probe: Flag,
        log_level: LogLevel,
        lb_fall: Count,
        drain_timeout: Span,
        recovery_deadline: Span,
    }
    pub tcp_listener: Vec<ListenerTable>,
    pub kubernetes: Option<KubernetesTable>,
    pub checks: BTreeMap<String, CheckTable>,
    /// `FILE:LINE` of each key, by its dotted path.
    #[serde(skip)]
    pub origins: BTreeMap<String, String>,
}

table! {
    CheckTable {
        kind: KindName,
        role: RoleName,
        interval: Span,
        timeout: Span,
        fall: Count,
        rise: Count,
        url: String,
        path: String,
        host: String,
        status: List<HttpStatus>,
        body: String,
        ca_file: PathBuf,
        verify: Flag,
        address: String,
        query: String,
        unit: String,
        command: Vec<String>,
    }
    pub headers: BTreeMap<String, Text>,
}

table! {
    KubernetesTable {
        node: String,
        server: String,
        token_file: PathBuf,
        ca_file: PathBuf,
    }
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ListenerTable {
    pub listen: Listen,
    pub path: Option<ServedPath>,
}

struct Source<'a> {
    path: &'a Path,
    text: &'a str,
    line_starts: Vec<usize>,
    /// Each key's dotted path, by its offset in the file.
    keys: BTreeMap<usize, String>,
}

impl<'a> Source<'a> {
    fn new(text: &'a str, path: &'a Path) -> Self {
        let line_starts = [0].into_iter().chain(text.match_indices('\n').map(|(at, _)| at + 1)).collect();
        Self { path, text, line_starts, keys: BTreeMap::new() }
    }

    fn place(&self, offset: usize) -> String {
        format!("{}:{}", self.path.display(), self.line(offset))
    }

    fn line(&self, offset: usize) -> usize {
        self.line_starts.partition_point(|start| *start <= offset)
    }

    /// Never quotes the line itself, which may hold a password.
    fn error(&self, error: &toml::de::Error) -> anyhow::Error {
        let offset = error.span().map_or(0, |span| span.start);
        let message = match error.message().strip_prefix("unknown field ") {
            // serde quotes the key, and then each valid one, in backticks.
            Some(rest) => {
                let mut words = rest.split('`').skip(1).step_by(2);
                let key = words.next().unwrap_or_default();
                // TOML puts a key that follows a [table] into that table.
                let misplaced = Fragment::KEYS.contains(&key);
                let hint = if misplaced {
                    "; it belongs at the top of the file, before any [table]".into()
                } else {
                    suggestion(key, words)
                };
                format!("unknown key `{key}`{hint}")
            }
            None => match self.keys.range(..=offset).next_back() {
                // serde would quote the value, which may be a token.
                Some((_, key)) if key.ends_with(".headers") => format!("{key} must look like {{ X-Name = \"value\" }}"),
                Some((_, key)) => format!("{key}: {}", error.message()),
                None => error.message().into(),
            },
        };
        // A word processor's spaces and quotes look just like the real ones.
        let line = self.text.lines().nth(self.line(offset) - 1).and_then(|line| line.split('#').next());
        let odd = line.and_then(|line| line.chars().find(|c| !c.is_ascii() && *c != '\u{feff}'));
        let odd = odd.map(|c| format!(" (the line has the character U+{:04X})", u32::from(c))).unwrap_or_default();
        anyhow!("{}: {}{odd}", self.place(offset), printable(&message, 400))
    }

    /// Keys mean the same in any letter case, and with `-` for `_` except in the name of a check or a header.
    fn normalize(&mut self, table: &mut DeTable<'_>, parent: &str) -> Result<()> {
        for (key, mut value) in std::mem::take(table) {
            let lower = key.get_ref().to_lowercase();
            let is_header = parent.strip_prefix("checks.").is_some_and(|rest| rest.ends_with(".headers."));
            let name = if parent == "checks." || is_header { lower } else { lower.replace('-', "_") };
            let dotted = format!("{parent}{name}");
            let children = match value.get_mut() {
                DeValue::Array(items) => items.iter_mut().map(Spanned::get_mut).collect(),
                single => vec![single],
            };
            for child in children {
                if let DeValue::Table(child) = child {
                    self.normalize(child, &format!("{dotted}."))?;
                }
            }
            if table.insert(Spanned::new(key.span(), name.into()), value).is_some() {
                return Err(anyhow!("{}: `{}` is set twice", self.place(key.span().start), printable(&dotted, 100)));
            }
            self.keys.insert(key.span().start, dotted);
        }
        Ok(())
    }
}

impl Fragment {
    fn parse(text: &str, path: &Path) -> Result<Self> {
        let mut source = Source::new(text, path);
        let mut table = DeTable::parse(text).map_err(|error| source.error(&error))?;
        source.normalize(table.get_mut(), "")?;
        if let Some(DeValue::Table(checks)) = table.get_ref().get("checks").map(Spanned::get_ref) {
            super::checks::limit_count(checks.keys().map(|name| name.get_ref().as_ref()), path)?;
        }
        let mut fragment =
            Self::deserialize(toml::de::Deserializer::from(table)).map_err(|error| source.error(&error))?;
        fragment.origins = source.keys.iter().map(|(offset, key)| (key.clone(), source.place(*offset))).collect();

        let files = fragment.checks.values_mut().map(|check| &mut check.ca_file);
        let files = files.chain(fragment.kubernetes.iter_mut().flat_map(|it| [&mut it.token_file, &mut it.ca_file]));
        for file in [&mut fragment.state_dir, &mut fragment.control_socket].into_iter().chain(files).flatten() {
            *file = beside(path, file);
        }
        Ok(fragment)
    }

    /// The limits are applied file by file, so that a config far beyond them is refused before it fills the memory.
    pub fn absorb(&mut self, text: &str, path: &Path) -> Result<()> {
        let mut later = Self::parse(text, path)?;
        self.override_with(&mut later);
        self.tcp_listener.retain(|old| later.tcp_listener.iter().all(|new| new.listen != old.listen));
        self.tcp_listener.extend(later.tcp_listener);
        if let Some(table) = &mut later.kubernetes {
            self.kubernetes.get_or_insert_default().override_with(table);
        }
        for (name, mut check) in later.checks {
            let earlier = self.checks.entry(name).or_default();
            earlier.override_with(&mut check);
            earlier.headers.extend(check.headers);
        }
        self.origins.extend(later.origins);
        let listeners = self.tcp_listener.len();
        ensure!(
            listeners <= MAX_LISTENERS,
            "{}: more than {MAX_LISTENERS} TCP listeners",
            self.origins["tcp_listener"]
        );
        super::checks::limit_count(self.checks.keys().map(String::as_str), path)
    }
}

/// A relative path starts at the file that names it, so that every command finds the same place.
fn beside(config_file: &Path, path: &Path) -> PathBuf {
    let joined = config_file.with_file_name("").join(path);
    std::path::absolute(&joined).unwrap_or(joined)
}

pub fn salvage_path(text: &str, path: &Path, key: &str) -> Option<PathBuf> {
    let is_key = |name: &str| name.trim().trim_matches(['"', '\'', '\u{feff}']).to_lowercase().replace('-', "_") == key;
    // One line is parsed by itself, so that an error on another line cannot hide it.
    let line = text.lines().find(|line| line.split_once('=').is_some_and(|(name, _)| is_key(name)))?;
    let (_, value) = DeTable::parse_recoverable(line).0.into_inner().into_iter().next()?;
    Some(beside(path, Path::new(value.get_ref().as_str()?)))
}
