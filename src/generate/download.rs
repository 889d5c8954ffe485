//! Where a new machine gets the binary, and how it knows that it got the right one.

use anyhow::{Context, ensure};
use sha2::{Digest, Sha256};
use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::str::FromStr;

/// An HTTP or HTTPS URL that curl and Ignition both take. Printable ASCII, so it is always one line.
#[derive(Clone, Debug)]
pub struct Url(pub(super) String);

impl FromStr for Url {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        ensure!(text.starts_with("https://") || text.starts_with("http://"), "it must start with https:// or http://");
        ensure!(text.bytes().all(|byte| byte.is_ascii_graphic()), "percent-encode spaces and non-ASCII characters");
        let is_escape = |rest: &str| rest.get(..2).is_some_and(is_hex);
        ensure!(text.split('%').skip(1).all(is_escape), "each % must be followed by two hex digits");
        let uri: hyper::Uri = text.parse()?;
        let host = uri.host().filter(|host| !host.is_empty()).context("it names no host")?;
        let ends_with_host = uri.authority().is_some_and(|authority| authority.as_str().ends_with(host));
        ensure!(ends_with_host || uri.port_u16().is_some(), "its port is not a number up to 65535");
        Ok(Self(text.to_owned()))
    }
}

/// A SHA-256 in lower-case hex.
#[derive(Clone, Debug)]
pub struct Checksum(pub(super) String);

impl Checksum {
    pub fn of_binary(path: &Path) -> anyhow::Result<Self> {
        let mut file = File::open(path)?;
        let mut binary = Vec::new();
        file.by_ref().take(4).read_to_end(&mut binary)?;
        // Catches the .deb or the sysext here, and not on every machine of a fleet.
        ensure!(binary == b"\x7fELF", "it is not a Linux executable");
        file.read_to_end(&mut binary)?;
        Ok(Self(Sha256::digest(binary).iter().map(|byte| format!("{byte:02x}")).collect()))
    }
}

impl FromStr for Checksum {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        ensure!(text.len() == 64 && is_hex(text), "expected 64 hex digits, as sha256sum prints");
        Ok(Self(text.to_ascii_lowercase()))
    }
}

fn is_hex(text: &str) -> bool {
    text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn takes_the_urls_that_object_stores_hand_out() {
        for url in ["http://[fd00::1]:8080/nodegate", "https://u:p@example.com/a%20b?X-Amz-Signature=1&b=$c"] {
            assert_eq!(url.parse::<Url>().unwrap().0, url);
        }
    }

    #[test]
    fn says_what_is_wrong_with_a_url() {
        for (url, complaint) in [
            ("example.com/nodegate", "must start with"),
            ("-o/etc/passwd", "must start with"),
            ("https://example.com/a b", "percent-encode"),
            ("https://example.com/a\nreboot", "percent-encode"),
            ("https://example.com/100%", "two hex digits"),
            ("https://:80/nodegate", "no host"),
            ("https://example.com:99999/nodegate", "port"),
        ] {
            let error = url.parse::<Url>().unwrap_err().to_string();
            assert!(error.contains(complaint), "{url}: {error}");
        }
    }

    #[test]
    fn a_checksum_is_64_hex_digits_in_either_case() {
        assert_eq!("AB".repeat(32).parse::<Checksum>().unwrap().0, "ab".repeat(32));
        for bad in [String::new(), "a".repeat(63), "g".repeat(64)] {
            assert!(bad.parse::<Checksum>().is_err(), "{bad}");
        }
    }
}
