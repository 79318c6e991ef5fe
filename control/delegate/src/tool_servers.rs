//! The operator's tool servers. They run outside the sandbox, which never holds their credentials.

mod connection;

use std::sync::Arc;

use futures_util::future::join_all;
use globset::Glob;
use serde_json::Value;
use tokio::sync::Mutex;
use weir_limits::delegate::{SERVER_CALL, SERVER_START};
use weir_limits::{Deadline, Limits};

use self::connection::McpConnection;
use crate::host_environment::HostEnvironment;
use crate::model::{Arguments, ToolSpec};
use crate::text::{fingerprint, prefix, sanitize_name};
use crate::{Config, Error, Output, Secret, ServerError, ToolServer};

pub(crate) struct ToolServers(Vec<Arc<ServerHandle>>);

/// Connected when it is first needed, and again after the connection is lost.
struct ServerHandle {
    config: ToolServer,
    host: HostEnvironment,
    /// The variables that hold secrets. A child process gets only those that its own `env` names.
    secret_variables: Vec<String>,
    limits: Limits,
    connection: Mutex<Option<Arc<McpConnection>>>,
}

/// A tool that the sub-agent may call. Only [`ToolServers::catalogue`] makes one, so no other can be dispatched.
pub(crate) struct PermittedTool {
    /// `SERVER__TOOL`, as the operator writes it. That of `spec` differs where a model's API would refuse this one.
    full_name: String,
    own_name: String,
    pub(crate) spec: ToolSpec,
    server: Arc<ServerHandle>,
}

/// What the servers offer just now.
#[derive(Default)]
pub(crate) struct ToolCatalog {
    pub(crate) tools: Vec<PermittedTool>,
    /// The full names of those that exist but are not permitted.
    pub(crate) denied: Vec<String>,
    /// The servers that gave no list. Without this, an expired login would look like a tool that does not exist.
    pub(crate) unavailable: Vec<(String, ServerError)>,
}

impl ToolServers {
    pub(crate) fn new(config: &Config, limits: &Limits) -> Result<Self, Error> {
        let variable = |secret: &Secret| if let Secret::Env(name) = secret { Some(name.clone()) } else { None };
        let withheld: Vec<_> = config.secrets().filter_map(variable).collect();
        let mut servers: Vec<Arc<ServerHandle>> = Vec::new();
        for server in config.tool_servers.iter().cloned() {
            if servers.iter().any(|other| other.config.name == server.name) {
                return Err(Error::SameName(server.name));
            }
            let (host, withheld, limits) = (HostEnvironment::new(config, limits), withheld.clone(), limits.clone());
            servers.push(Arc::new(ServerHandle {
                config: server,
                host,
                secret_variables: withheld,
                limits,
                connection: Mutex::default(),
            }));
        }
        Ok(Self(servers))
    }

    pub(crate) async fn catalog(&self) -> ToolCatalog {
        let mut catalog = ToolCatalog::default();
        for (server, listed) in self.0.iter().zip(join_all(self.0.iter().map(|server| server.list())).await) {
            match listed {
                Ok(tools) => tools.into_iter().for_each(|tool| catalog.add(server, tool)),
                Err(cause) => catalog.unavailable.push((server.config.name.clone(), cause)),
            }
        }
        catalog
    }

    pub(crate) async fn close(&self) {
        join_all(self.0.iter().map(|server| server.close())).await;
    }
}

impl ToolCatalog {
    fn add(&mut self, server: &Arc<ServerHandle>, tool: rmcp::model::Tool) {
        let full_name = format!("{}__{}", server.config.name, tool.name);
        let read_only = tool.annotations.and_then(|hints| hints.read_only_hint) == Some(true);
        if !server.config.permits(&tool.name, read_only) {
            return self.denied.push(full_name);
        }
        let name = match sanitize_name(&full_name) {
            name if name == full_name && name.len() <= 64 => name,
            name => format!("{}_{}", prefix(&name, 55), prefix(&fingerprint([full_name.as_bytes()]), 8)),
        };
        if self.tools.iter().all(|known| known.spec.name != name) {
            let mut schema = Arc::unwrap_or_clone(tool.input_schema);
            schema.entry("type").or_insert("object".into());
            let spec = ToolSpec {
                name,
                description: tool.description.unwrap_or_default().into(),
                schema: Value::Object(schema),
            };
            self.tools.push(PermittedTool { full_name, own_name: tool.name.into(), spec, server: server.clone() });
        }
    }

    /// The places in `tools` of those that `pattern`, a name or a glob, stands for.
    pub(crate) fn matching(&self, pattern: &str) -> Vec<usize> {
        let glob = pattern.contains('*').then(|| Glob::new(pattern).ok()).flatten().map(|glob| glob.compile_matcher());
        let matches = |tool: &PermittedTool| {
            tool.is_named(pattern) || glob.as_ref().is_some_and(|glob| glob.is_match(&tool.full_name))
        };
        (0..self.tools.len()).filter(|&index| matches(&self.tools[index])).collect()
    }
}

impl PermittedTool {
    pub(crate) fn is_named(&self, name: &str) -> bool {
        self.spec.name == name || self.full_name == name
    }

    pub(crate) fn server(&self) -> &str {
        &self.server.config.name
    }

    /// Dropping this tells the server that the call is cancelled.
    pub(crate) async fn call(&self, arguments: Arguments) -> Result<Output, ServerError> {
        let connection = Deadline::total(&self.server.limits, SERVER_START).run(self.server.connection()).await??;
        Deadline::total(&self.server.limits, SERVER_CALL).run(connection.call(&self.own_name, arguments)).await?
    }
}

impl ServerHandle {
    async fn list(&self) -> Result<Vec<rmcp::model::Tool>, ServerError> {
        Deadline::total(&self.limits, SERVER_START).run(async { self.connection().await?.list().await }).await?
    }

    async fn connection(&self) -> Result<Arc<McpConnection>, ServerError> {
        let mut connection = self.connection.lock().await;
        match connection.as_ref().filter(|connection| connection.is_open()) {
            Some(open) => Ok(open.clone()),
            None => Ok(connection.insert(Arc::new(McpConnection::open(self).await?)).clone()),
        }
    }

    /// One that is still connecting, or in use, is killed when it is dropped.
    async fn close(&self) {
        if let Some(connection) =
            self.connection.try_lock().ok().and_then(|mut connection| connection.take()).and_then(Arc::into_inner)
        {
            connection.close().await;
        }
    }
}
