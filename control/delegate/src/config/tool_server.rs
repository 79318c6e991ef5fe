//! This module defines the `[[delegate.tool_server]]` entries, and which of a server's tools the
//! sub-agent may call.

use std::collections::BTreeMap;

use globset::{Glob, GlobSet};
use schemars::JsonSchema;
use serde::Deserialize;
use weir_secrets::SecretSource;

use super::deserialize;
use crate::text::sanitize_name;

/// One `[[delegate.tool_server]]` entry: an MCP server whose tools the sub-agent may call.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(try_from = "ToolServerEntry")]
#[schemars(with = "ToolServerEntry")]
pub struct ToolServer {
    /// The server's name. Its tools are named `NAME__TOOL`.
    pub name: String,
    /// The way in which weir connects to the server.
    pub transport: Transport,
    /// The exact names of tools that change nothing, although the server does not mark them as
    /// read-only.
    pub treat_as_read_only: Vec<String>,
    allow: Option<GlobSet>,
    deny: GlobSet,
}

/// The way in which weir connects to a tool server.
#[derive(Clone, Debug)]
pub enum Transport {
    /// weir starts the server as a child process, and speaks MCP over its standard streams.
    Stdio {
        /// The program and its arguments.
        command: Vec<String>,
        /// The environment variables to add to weir's own.
        env: BTreeMap<String, SecretSource>,
    },
    /// weir connects with MCP's Streamable HTTP transport.
    Http {
        /// The URL of the MCP endpoint.
        url: String,
        /// The source of the bearer token, if the server needs one.
        token: Option<SecretSource>,
    },
}

impl ToolServer {
    /// Describes a server whose read-only tools are all permitted.
    pub fn new(name: impl Into<String>, transport: Transport) -> Self {
        Self {
            name: name.into(),
            transport,
            treat_as_read_only: Vec::new(),
            allow: None,
            deny: GlobSet::empty(),
        }
    }

    /// Returns whether the sub-agent may call `tool`. It cannot stop to ask a person, so it gets no
    /// tool that may write.
    pub(crate) fn permits(&self, tool: &str, marked_read_only: bool) -> bool {
        let is_read_only =
            marked_read_only || self.treat_as_read_only.iter().any(|name| name == tool);
        let is_allowed = self.allow.as_ref().is_none_or(|allow| allow.is_match(tool));
        is_read_only && is_allowed && !self.deny.is_match(tool)
    }
}

// This is an entry as it is written, before it is validated.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct ToolServerEntry {
    name: String,
    command: Option<Vec<String>>,
    env: Option<BTreeMap<String, SecretSource>>,
    #[serde(default, deserialize_with = "deserialize::http_url")]
    url: Option<String>,
    token: Option<SecretSource>,
    #[serde(default)]
    treat_as_read_only: Vec<String>,
    allow: Option<Vec<String>>,
    #[serde(default)]
    deny: Vec<String>,
}

/// The reason why an entry is invalid.
#[derive(Debug, thiserror::Error)]
enum EntryError {
    #[error("a tool server's name is made of letters, digits, `-` and single inner `_`")]
    Name,
    #[error("a tool server has either `command`, with `env`, or `url`, with `token`")]
    Transport,
    #[error(transparent)]
    Glob(#[from] globset::Error),
}

impl TryFrom<ToolServerEntry> for ToolServer {
    type Error = EntryError;

    fn try_from(entry: ToolServerEntry) -> Result<Self, EntryError> {
        // The first `__` in `NAME__TOOL` must be the separator.
        let name = entry.name;
        if name.is_empty()
            || sanitize_name(&name) != name
            || name.contains("__")
            || name.ends_with('_')
        {
            return Err(EntryError::Name);
        }
        let transport = match (entry.command, entry.url) {
            (Some(command), None) if !command.is_empty() && entry.token.is_none() => {
                Transport::Stdio {
                    command,
                    env: entry.env.unwrap_or_default(),
                }
            }
            (None, Some(url)) if entry.env.is_none() => Transport::Http {
                url,
                token: entry.token,
            },
            _ => return Err(EntryError::Transport),
        };
        let allow = match &entry.allow {
            Some(patterns) => Some(compile_globs(patterns)?),
            None => None,
        };
        let deny = compile_globs(&entry.deny)?;
        Ok(Self {
            name,
            transport,
            treat_as_read_only: entry.treat_as_read_only,
            allow,
            deny,
        })
    }
}

fn compile_globs(patterns: &[String]) -> Result<GlobSet, globset::Error> {
    let globs: Result<Vec<_>, _> = patterns.iter().map(|pattern| Glob::new(pattern)).collect();
    GlobSet::new(globs?)
}
