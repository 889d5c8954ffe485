//! The target of an HTTP check, and the answer that it expects.

use std::fmt;
use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::Engine;
use hyper::Uri;
use hyper::header::{
    AUTHORIZATION, CONNECTION, CONTENT_LENGTH, HOST, HeaderMap, HeaderName, HeaderValue, TRANSFER_ENCODING,
};

use super::fragment::CheckTable;
use super::{HostPort, IDENTITY_HEADER};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Trust {
    /// The machine's own CA bundle.
    System,
    CaFile(PathBuf),
    Anybody,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Expect {
    /// Empty means the check's default.
    pub status: Vec<u16>,
    pub body: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HttpTarget {
    pub address: HostPort,
    /// The path and the query.
    pub path: Uri,
    pub headers: HeaderMap,
    /// Set for HTTPS.
    pub tls: Option<Trust>,
    pub expect: Expect,
}

/// Leaves out the password and the query, which may be secrets.
impl fmt::Display for HttpTarget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "http{}://{}{}", if self.tls.is_some() { "s" } else { "" }, self.address, self.path.path())
    }
}

impl HttpTarget {
    pub fn new(address: HostPort, path: Uri) -> Self {
        Self { address, path, headers: HeaderMap::new(), tls: None, expect: Expect::default() }
    }

    pub fn loopback(port: u16, path: &'static str) -> Self {
        Self::new(SocketAddr::from(([127, 0, 0, 1], port)).into(), Uri::from_static(path))
    }

    /// The name that the certificate must carry.
    pub fn server_name(&self) -> String {
        let named = self.headers.get(HOST).and_then(|host| HostPort::parse(host.to_str().ok()?, Some(443)).ok());
        named.map_or_else(|| self.address.host.clone(), |named| named.host)
    }

    pub(super) fn from_url(url: &str, table: &CheckTable) -> Result<Self> {
        const FORM: &str = "`url` must look like \"http://127.0.0.1:8080/healthz\"";
        let uri: Uri = url.trim().parse().context(FORM)?;
        let secure = match uri.scheme_str().map(str::to_lowercase).as_deref() {
            Some("http") => false,
            Some("https") => true,
            _ => bail!(FORM),
        };
        let authority = uri.authority().context(FORM)?.as_str();
        let (login, host) = authority.rsplit_once('@').unwrap_or(("", authority));
        let address = HostPort::parse(host, Some(if secure { 443 } else { 80 })).map_err(|_| anyhow!(FORM))?;
        let query = uri.query().map(|query| format!("?{query}")).unwrap_or_default();
        let mut target = Self::new(address, format!("{}{query}", uri.path()).parse()?).tuned(table, secure)?;
        if !login.is_empty() {
            let login: Vec<u8> = percent_encoding::percent_decode_str(login).collect();
            target.add_header(AUTHORIZATION, &format!("Basic {}", base64::prelude::BASE64_STANDARD.encode(login)))?;
        }
        Ok(target)
    }

    /// For a traffic port, whose address is only known when it is probed. `verify` or `ca_file` means HTTPS.
    pub(super) fn from_path(path: &str, is_https: bool, table: &CheckTable) -> Result<Self> {
        let uri = path.trim().parse().ok().filter(|_| path.trim().starts_with('/'));
        let mut target = Self::loopback(0, "/");
        target.path = uri.context("`path` must look like \"/healthz\"")?;
        let told = table.verify.is_some() || table.ca_file.is_some();
        let mut target = target.tuned(table, told)?;
        // No certificate names a node's address, and this only asks whether the ingress answers.
        if is_https && !told {
            target.tls = Some(Trust::Anybody);
        }
        Ok(target)
    }

    /// The value may be a secret, so no error quotes it.
    fn add_header(&mut self, name: HeaderName, value: &str) -> Result<()> {
        let mut value =
            HeaderValue::try_from(value).map_err(|_| anyhow!("`headers`: {name} holds a control character"))?;
        value.set_sensitive(true);
        ensure!(self.headers.insert(&name, value).is_none(), "`headers` sets {name}, and so does `host` or `url`");
        Ok(())
    }

    fn tuned(mut self, table: &CheckTable, secure: bool) -> Result<Self> {
        let verify = table.verify.as_ref().map(|flag| flag.0);
        ensure!(secure || (verify, &table.ca_file) == (None, &None), "`ca_file` and `verify` need an https `url`");
        self.tls = match (&table.ca_file, verify) {
            _ if !secure => None,
            (Some(_), Some(false)) => bail!("`ca_file` has no use with `verify = false`"),
            (Some(file), _) => Some(Trust::CaFile(file.clone())),
            (None, Some(false)) => Some(Trust::Anybody),
            (None, _) => Some(Trust::System),
        };
        if let Some(host) = table.host.as_deref().map(str::trim) {
            HostPort::parse(host, Some(80)).map_err(|_| anyhow!("`host` must be a host name, not {host:?}"))?;
            self.add_header(HOST, host)?;
        }
        for (name, value) in &table.headers {
            let name = name.parse().map_err(|_| anyhow!("`headers`: {name:?} is not a header's name"))?;
            let reserved = [CONNECTION, CONTENT_LENGTH, TRANSFER_ENCODING, IDENTITY_HEADER].contains(&name);
            ensure!(!reserved, "`headers` cannot set {name}, which nodegate controls");
            self.add_header(name, &value.0)?;
        }
        ensure!(
            table.status.as_ref().is_none_or(|list| !list.0.is_empty()),
            "`status` is empty, so nothing could pass"
        );
        self.expect.status = table.status.iter().flat_map(|list| &list.0).map(|status| status.0).collect();
        self.expect.body.clone_from(&table.body);
        Ok(self)
    }
}
