//! This module defines the operator file's `[delegate]` and `[reaper]` sections.
//!
//! The doc comments on these types also become the descriptions in the operator file's JSON Schema.

mod deserialize;
mod tool_server;

use std::io;
use std::path::{Path, PathBuf};

use schemars::JsonSchema;
use serde::Deserialize;
use weir_backend::BackendKind;
use weir_secrets::{HostCommand, SecretSource};

pub use self::tool_server::{ToolServer, Transport};

/// A function that decides whether a file named by a command may be run. See
/// [`Config::check_file`].
pub type FileCheck = fn(&Path) -> io::Result<()>;

/// The `[delegate]` section. By default there is no model and no tool server, and only the direct
/// tools are offered.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// The model that the sub-agent uses.
    pub model: Option<ModelConfig>,
    /// The MCP servers whose read-only tools the sub-agent may call.
    #[serde(rename = "tool_server")]
    pub tool_servers: Vec<ToolServer>,
    /// The tools that every delegation is given, as `SERVER__TOOL` or a glob.
    pub core_tools: Vec<String>,
    /// Whether the sub-agent finds further tools only through skills. If false, it may search all
    /// permitted tools.
    pub progressive_disclosure: bool,
    /// The folders to load skills from. Each is a skill itself, or contains skills.
    #[serde(deserialize_with = "deserialize::skill_folders")]
    #[schemars(extend("type" = ["array", "string"]))]
    pub skills: Vec<PathBuf>,
    /// Whether a sandbox is suspended at the end of a turn. If false, it is destroyed.
    pub persist: bool,
    /// Whether an MCP host gets the four tools that need no sub-agent.
    pub direct_tools: bool,
    /// The backend that runs each sandbox.
    #[schemars(with = "String", extend("enum" = ["native", "vm"]))]
    pub backend: BackendKind,
    /// The policy file for each sandbox. Without one, a sandbox has no network access.
    pub policy: Option<PathBuf>,
    /// The tag by which this installation recognises its own conversations and sandboxes.
    pub deployment: String,
    /// The store's URL. The default is a SQLite database in the state directory.
    pub store: Option<String>,
    /// The operator file that this was read from. Paths are relative to it, and each sandbox's
    /// supervisor reads it too.
    #[serde(skip)]
    pub file: Option<PathBuf>,
    /// A check that each file named by a command must pass, just before the command runs on the
    /// host.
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
    /// Returns whether there are tool servers whose tools a sub-agent can get only if its task
    /// names them.
    pub fn needs_named_tools(&self) -> bool {
        let can_discover_tools = !self.progressive_disclosure || !self.skills.is_empty();
        !self.tool_servers.is_empty() && self.core_tools.is_empty() && !can_discover_tools
    }

    /// Returns the sources of the model's API key and of every tool server's secrets.
    pub fn secrets(&self) -> impl Iterator<Item = &SecretSource> {
        let model_key = self.model.iter().flat_map(|model| &model.api_key);
        let server_secrets = self
            .tool_servers
            .iter()
            .flat_map(|server| match &server.transport {
                Transport::Stdio { env, .. } => Vec::from_iter(env.values()),
                Transport::Http { token, .. } => Vec::from_iter(token),
            });
        model_key.chain(server_secrets)
    }

    /// Returns the paths that a sandbox must not change: the skill folders, and the files named by
    /// the commands of secrets and tool servers, which run on the host.
    pub fn protected_paths(&self) -> Vec<PathBuf> {
        let directory = self.directory();
        let mut paths = Vec::new();
        for secret in self.secrets() {
            if let SecretSource::Command(words) = secret {
                paths.extend(HostCommand::new(words, &directory).referenced_files());
            }
        }
        for server in &self.tool_servers {
            if let Transport::Stdio { command, .. } = &server.transport {
                paths.extend(HostCommand::new(command, &directory).referenced_files());
            }
        }

        for root in self
            .skills
            .iter()
            .map(|root| directory.join(root))
            .filter(|root| root.exists())
        {
            // A folder of skills may hold links to skills that are kept elsewhere, such as in a
            // project.
            if let Ok(entries) = root.read_dir() {
                let entries = entries.flatten().map(|entry| entry.path());
                paths.extend(entries.filter(|entry| entry.is_symlink() && entry.is_dir()));
            }
            paths.push(root);
        }
        paths
    }

    /// Returns the directory that relative paths are resolved against. It is empty if there is no
    /// operator file.
    pub(crate) fn directory(&self) -> PathBuf {
        self.file
            .as_deref()
            .and_then(Path::parent)
            .map(PathBuf::from)
            .unwrap_or_default()
    }
}

/// The `[reaper]` section. The limit `reaper.idle` sets how long a conversation may be idle.
#[derive(Clone, Copy, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ReaperConfig {
    /// Whether the reaper runs. It is off by default, because retiring a conversation deletes its
    /// files.
    pub enabled: bool,
    /// Whether sandboxes that no deployment has tagged are removed too, once they are older than
    /// `reaper.idle`.
    pub untagged: bool,
}

/// The `[delegate.model]` section.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ModelConfig {
    /// The wire format that the model's server speaks.
    pub api: Api,
    /// The server's base URL. The default is OpenAI's or Anthropic's own service.
    #[serde(default, deserialize_with = "deserialize::http_url")]
    pub base_url: Option<String>,
    /// The model's name on that server.
    pub name: String,
    /// The source of the API key, if the server needs one.
    pub api_key: Option<SecretSource>,
}

/// The wire format of a model's server.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Api {
    /// OpenAI's Chat Completions API.
    OpenAi,
    /// Anthropic's Messages API.
    Anthropic,
}
