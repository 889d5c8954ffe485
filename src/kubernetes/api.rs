//! The two requests to the API server: list one Node, and watch it.

use std::cell::Cell;
use std::io::Read;
use std::time::Duration;

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use hyper::header::{AUTHORIZATION, HeaderValue};
use serde::Deserialize;

use super::node::{Metadata, Node};
use crate::checks::http::Client;
use crate::checks::{Context, tls};
use crate::config::{NodeWatch, open_file};
use crate::text::printable;
use crate::time::human;

/// etcd stores no object above 1.5 MiB.
const MAX_OBJECT: usize = 4 << 20;
const MAX_TOKEN: u64 = 64 << 10;
const PATIENCE: Duration = Duration::from_secs(10);

pub struct Api(Client);

#[derive(Deserialize)]
struct NodeList {
    metadata: Metadata,
    items: Vec<Node>,
}

#[derive(Deserialize)]
struct WatchEvent {
    #[serde(rename = "type")]
    kind: String,
    object: Node,
}

impl Api {
    /// Reads the token and the CA afresh, because the kubelet rotates them. It blocks.
    pub fn new(settings: &NodeWatch) -> Result<Self> {
        let mut target = settings.server.clone();
        if let Some(file) = &settings.token_file {
            let mut token = String::new();
            let mut read = || anyhow::Ok(open_file(file)?.take(MAX_TOKEN).read_to_string(&mut token)?);
            read().with_context(|| format!("cannot read {}", file.display()))?;
            let mut header = HeaderValue::try_from(format!("Bearer {}", token.trim()))
                .map_err(|_| anyhow!("{} does not hold a token", file.display()))?;
            header.set_sensitive(true);
            target.headers.insert(AUTHORIZATION, header);
        }
        let tls = target.tls.as_ref().map(tls::connector).transpose()?;
        Ok(Self(Client::new(target, tls)))
    }

    /// The Node, if it exists, and the version to watch from. The read is consistent, so a server that lags behind
    /// cannot end a drain.
    pub async fn list(&self, name: &str, context: &Context) -> Result<(Option<Node>, String)> {
        let body = self.request(name, "", PATIENCE, context, |_| true).await?;
        let list: NodeList = serde_json::from_slice(&body).context("the answer is not a list of Nodes")?;
        Ok((list.items.into_iter().find(|node| node.metadata.name == name), list.metadata.resource_version))
    }

    /// Calls `changed` with each new state of the Node, or None when it is deleted, until the watch ends or expires.
    pub async fn watch(
        &self,
        name: &str,
        version: &str,
        length: Duration,
        context: &Context,
        changed: impl Fn(Option<Node>),
    ) -> Result<()> {
        let query = format!("&watch=true&resourceVersion={version}&timeoutSeconds={}", length.as_secs());
        let take_lines = |buffer: &mut Vec<u8>| {
            while let Some(end) = buffer.iter().position(|byte| *byte == b'\n') {
                match serde_json::from_slice::<WatchEvent>(&buffer[..end]) {
                    Ok(event) if event.object.metadata.name == name => {
                        changed((event.kind != "DELETED").then_some(event.object));
                    }
                    // An error, such as that the version has expired. The next list starts afresh.
                    _ => return false,
                }
                *buffer = buffer.split_off(end + 1);
            }
            true
        };
        self.request(name, &query, length + PATIENCE, context, take_lines).await.map(drop)
    }

    /// Returns what `consume` has left of the body. That says whether it wants more.
    async fn request(
        &self,
        name: &str,
        query: &str,
        timeout: Duration,
        context: &Context,
        mut consume: impl FnMut(&mut Vec<u8>) -> bool,
    ) -> Result<Vec<u8>> {
        let (mut client, mut body) = (self.0.clone(), Vec::new());
        let prefix = self.0.target.path.path().trim_end_matches('/');
        client.target.path = format!("{prefix}/api/v1/nodes?fieldSelector=metadata.name%3D{name}{query}").parse()?;
        let has_answered = Cell::new(false);
        let mut collect = |piece: &[u8]| {
            has_answered.set(true);
            body.extend_from_slice(piece);
            body.len() <= MAX_OBJECT && consume(&mut body)
        };
        // A watch may last for minutes, but it must begin at once.
        let silence = async {
            tokio::time::sleep(PATIENCE).await;
            !has_answered.get()
        };
        let head = tokio::select! {
            head = client.stream(timeout, context, &mut collect) => head.map_err(|seen| anyhow!(seen.evidence))?,
            true = silence => bail!("{} has not answered within {}", client.target, human(PATIENCE)),
        };
        ensure!(body.len() <= MAX_OBJECT, "the answer is larger than 4 MiB");
        if head.status != 200 {
            let status: serde_json::Value = serde_json::from_slice(&body).unwrap_or_default();
            let message = status["message"].as_str().map(|it| format!(": {}", printable(it, 300))).unwrap_or_default();
            bail!("{} answers {}{message}", client.target, head.status.as_u16());
        }
        Ok(body)
    }
}
