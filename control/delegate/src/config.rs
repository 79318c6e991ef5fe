//! The operator file's `[delegate]` and `[reaper]` sections.

use std::collections::BTreeMap;
use std::path::PathBuf;

use globset::{Glob, GlobSet};
use schemars::JsonSchema;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer};
use weir_backend::BackendKind;
use weir_secrets::HostCommand;

use crate::text::sanitize_name;
use crate::{FileCheck, Secret};

/// `[delegate]`. The default has no model and no tools, and serves the direct tools.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// The sub-agent's model.
    pub model: Option<ModelConfig>,
    /// The servers whose read-only tools the sub-agent may call.
    #[serde(rename = "tool_server")]
    pub tool_servers: Vec<ToolServer>,
    /// Tools that every delegation is given, as `SERVER__TOOL` or a glob.
    pub core_tools: Vec<String>,
    /// Whether the sub-agent finds further tools only through skills, or may search them all.
    pub progressive_disclosure: bool,
    /// Folders of skills, or of one skill each.
    #[serde(deserialize_with = "one_or_more")]
    #[schemars(extend("type" = ["array", "string"]))]
    pub skills: Vec<PathBuf>,
    /// Whether a sandbox is suspended at the end of a turn, or destroyed.
    pub persist: bool,
    /// Whether an MCP host gets the four tools that need no sub-agent.
    pub direct_tools: bool,
    /// What confines a sandbox.
    #[schemars(with = "String", extend("enum" = ["native", "vm"]))]
    pub backend: BackendKind,
    /// A sandbox's policy. Without one it has no network.
    pub policy: Option<PathBuf>,
    /// The tag by which this installation knows its own threads and sandboxes.
    pub deployment: String,
    /// The store's URL, if it is not SQLite in the state directory.
    pub store: Option<String>,
    /// The file that this was read from. Paths are relative to it, and each sandbox's supervisor reads it too.
    #[serde(skip)]
    pub file: Option<PathBuf>,
    /// Asked about each file that a command names, just before the command runs on the host.
    #[serde(skip)]
    pub check_file: Option<FileCheck>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            model: None,
            tool_servers: Vec::new(),
            core_tools: Vec::new(),
            progressive_disclosure: true,
            skills: Vec::new(),
            persist: true,
            direct_tools: true,
            backend: BackendKind::default(),
            policy: None,
            deployment: "default".into(),
            store: None,
            file: None,
            check_file: None,
        }
    }
}

impl Config {
    /// Whether there are tool servers, and a sub-agent has no way to their tools unless its task names some.
    pub fn needs_named_tools(&self) -> bool {
        let found = !self.progressive_disclosure || !self.skills.is_empty();
        !self.tool_servers.is_empty() && self.core_tools.is_empty() && !found
    }

    /// Where the model's key and every tool server's secrets come from.
    pub fn secrets(&self) -> impl Iterator<Item = &Secret> {
        let of_servers = self.tool_servers.iter().flat_map(|server| match &server.transport {
            Transport::Stdio { env, .. } => Vec::from_iter(env.values()),
            Transport::Http { token, .. } => Vec::from_iter(token),
        });
        self.model.iter().flat_map(|model| &model.api_key).chain(of_servers)
    }

    /// What a sandbox must not change: the files that the commands of secrets and tool servers name, which run on the
    /// host, and the folders of skills.
    pub fn protected_paths(&self) -> Vec<PathBuf> {
        let directory = self.directory();
        let mut commands = Vec::new();
        for secret in self.secrets() {
            if let Secret::Command(words) = secret {
                commands.push(HostCommand::new(words, &directory));
            }
        }
        for server in &self.tool_servers {
            if let Transport::Stdio { command, .. } = &server.transport {
                commands.push(HostCommand::new(command, &directory));
            }
        }
        let mut paths: Vec<_> = commands.iter().flat_map(HostCommand::referenced_files).collect();
        for root in self.skills.iter().map(|root| directory.join(root)).filter(|root| root.exists()) {
            // A folder of skills may hold links to skills that are kept elsewhere, such as in a project.
            let entries = root.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
            paths.extend(entries.filter(|entry| entry.is_symlink() && entry.is_dir()));
            paths.push(root);
        }
        paths
    }

    pub(crate) fn directory(&self) -> PathBuf {
        self.file.as_ref().and_then(|file| file.parent()).map(PathBuf::from).unwrap_or_default()
    }
}

/// `[reaper]`. How long is idle is the limit `reaper.idle`.
#[derive(Clone, Copy, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ReaperConfig {
    /// Off by default, since retiring a conversation deletes its files.
    pub enabled: bool,
    /// Whether sandboxes that no deployment has tagged are removed too, once they are older than `reaper.idle`.
    pub untagged: bool,
}

/// `[delegate.model]`.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ModelConfig {
    /// The wire format.
    pub api: Api,
    /// Where it is served, if not by that API's maker.
    #[serde(default, deserialize_with = "http_url")]
    pub base_url: Option<String>,
    /// The model's name there.
    pub name: String,
    /// Where its key comes from, if it needs one.
    pub api_key: Option<Secret>,
}

/// A model server's wire format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Api {
    /// Chat Completions.
    OpenAi,
    /// Messages.
    Anthropic,
}

/// One `[[delegate.tool_server]]`.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(try_from = "ToolServerEntry")]
#[schemars(with = "ToolServerEntry")]
pub struct ToolServer {
    /// The first half of its tools' names.
    pub name: String,
    /// How it is reached.
    pub transport: Transport,
    /// Tools that change nothing, though the server does not say so. Exact names.
    pub treat_as_read_only: Vec<String>,
    allow: Option<GlobSet>,
    deny: GlobSet,
}

/// How a tool server is reached.
#[derive(Clone, Debug)]
pub enum Transport {
    /// A child process, over its standard streams.
    Stdio {
        /// The program and its arguments.
        command: Vec<String>,
        /// Variables to add to weir's own.
        env: BTreeMap<String, Secret>,
    },
    /// Streamable HTTP.
    Http {
        /// The endpoint.
        url: String,
        /// A bearer token.
        token: Option<Secret>,
    },
}

impl ToolServer {
    /// A server with all of its read-only tools permitted.
    pub fn new(name: impl Into<String>, transport: Transport) -> Self {
        Self { name: name.into(), transport, treat_as_read_only: Vec::new(), allow: None, deny: GlobSet::empty() }
    }

    /// Whether the sub-agent may call `tool`. It can't stop to ask a person, so it gets nothing that may write.
    pub(crate) fn permits(&self, tool: &str, read_only: bool) -> bool {
        (read_only || self.treat_as_read_only.iter().any(|name| name == tool))
            && self.allow.as_ref().is_none_or(|allow| allow.is_match(tool))
            && !self.deny.is_match(tool)
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct ToolServerEntry {
    name: String,
    command: Option<Vec<String>>,
    env: Option<BTreeMap<String, Secret>>,
    #[serde(default, deserialize_with = "http_url")]
    url: Option<String>,
    token: Option<Secret>,
    #[serde(default)]
    treat_as_read_only: Vec<String>,
    allow: Option<Vec<String>>,
    #[serde(default)]
    deny: Vec<String>,
}

impl TryFrom<ToolServerEntry> for ToolServer {
    type Error = String;

    fn try_from(entry: ToolServerEntry) -> Result<Self, String> {
        let name = entry.name;
        if name.is_empty() || sanitize_name(&name) != name || name.contains("__") || name.ends_with('_') {
            return Err("a tool server's name is made of letters, digits, `-` and single inner `_`".into());
        }
        let transport = match (entry.command, entry.env, entry.url, entry.token) {
            (Some(command), env, None, None) if !command.is_empty() => {
                Transport::Stdio { command, env: env.unwrap_or_default() }
            }
            (None, None, Some(url), token) => Transport::Http { url, token },
            _ => return Err("a tool server has either `command`, with `env`, or `url`, with `token`".into()),
        };
        let (allow, deny) = (entry.allow.as_deref().map(globs).transpose()?, globs(&entry.deny)?);
        Ok(Self { name, transport, treat_as_read_only: entry.treat_as_read_only, allow, deny })
    }
}

fn globs(patterns: &[String]) -> Result<GlobSet, String> {
    let globs = patterns.iter().map(|pattern| Glob::new(pattern)).collect::<Result<Vec<_>, _>>();
    globs.and_then(GlobSet::new).map_err(|error| error.to_string())
}

fn http_url<'de, D: Deserializer<'de>>(source: D) -> Result<Option<String>, D::Error> {
    let text = String::deserialize(source)?;
    match reqwest::Url::parse(&text) {
        Ok(url) if matches!(url.scheme(), "http" | "https") => Ok(Some(text)),
        _ => Err(D::Error::custom("this must be a URL that starts with http:// or https://")),
    }
}

fn one_or_more<'de, D: Deserializer<'de>>(source: D) -> Result<Vec<PathBuf>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "`skills` is a folder, or a list of folders")]
    enum Folders {
        One(PathBuf),
        More(Vec<PathBuf>),
    }
    Ok(match Folders::deserialize(source)? {
        Folders::One(folder) => vec![folder],
        Folders::More(folders) => folders,
    })
}
