//! The operator's tool servers. They run outside the sandbox, which never holds their credentials.

mod link;

use std::sync::Arc;

use futures_util::future::join_all;
use globset::Glob;
use serde_json::Value;
use tokio::sync::Mutex;
use weir_limits::delegate::{SERVER_CALL, SERVER_START};
use weir_limits::{Deadline, Limits};

use self::link::Link;
use crate::model::{Arguments, ToolSpec};
use crate::secret::Host;
use crate::text::{fingerprint, head, plain};
use crate::{Config, Error, Output, Secret, ServerError, ToolServer};

pub(crate) struct Servers(Vec<Arc<Server>>);

/// Connected when it is first needed, and again after the connection is lost.
struct Server {
    config: ToolServer,
    host: Host,
    /// The variables that hold secrets. A child process gets only those that its own `env` names.
    withheld: Vec<String>,
    limits: Limits,
    link: Mutex<Option<Arc<Link>>>,
}

/// A tool that the sub-agent may call. Only [`Servers::catalogue`] makes one, so no other can be dispatched.
pub(crate) struct Tool {
    /// `SERVER__TOOL`, as the operator writes it. That of `spec` differs where a model's API would refuse this one.
    full_name: String,
    own_name: String,
    pub(crate) spec: ToolSpec,
    server: Arc<Server>,
}

/// What the servers offer just now.
#[derive(Default)]
pub(crate) struct Catalogue {
    pub(crate) tools: Vec<Tool>,
    /// The full names of those that exist but are not permitted.
    pub(crate) withheld: Vec<String>,
    /// The servers that gave no list. Without this, an expired login would look like a tool that does not exist.
    pub(crate) down: Vec<(String, ServerError)>,
}

impl Servers {
    pub(crate) fn new(config: &Config, limits: &Limits) -> Result<Self, Error> {
        let variable = |secret: &Secret| if let Secret::Env(name) = secret { Some(name.clone()) } else { None };
        let withheld: Vec<_> = config.secrets().filter_map(variable).collect();
        let mut servers: Vec<Arc<Server>> = Vec::new();
        for server in config.tool_servers.iter().cloned() {
            if servers.iter().any(|other| other.config.name == server.name) {
                return Err(Error::SameName(server.name));
            }
            let (host, withheld, limits) = (Host::new(config, limits), withheld.clone(), limits.clone());
            servers.push(Arc::new(Server { config: server, host, withheld, limits, link: Mutex::default() }));
        }
        Ok(Self(servers))
    }

    pub(crate) async fn catalogue(&self) -> Catalogue {
        let mut catalogue = Catalogue::default();
        for (server, listed) in self.0.iter().zip(join_all(self.0.iter().map(|server| server.list())).await) {
            match listed {
                Ok(tools) => tools.into_iter().for_each(|tool| catalogue.add(server, tool)),
                Err(cause) => catalogue.down.push((server.config.name.clone(), cause)),
            }
        }
        catalogue
    }

    pub(crate) async fn close(&self) {
        join_all(self.0.iter().map(|server| server.close())).await;
    }
}

impl Catalogue {
    fn add(&mut self, server: &Arc<Server>, tool: rmcp::model::Tool) {
        let full_name = format!("{}__{}", server.config.name, tool.name);
        let read_only = tool.annotations.and_then(|hints| hints.read_only_hint) == Some(true);
        if !server.config.permits(&tool.name, read_only) {
            return self.withheld.push(full_name);
        }
        let name = match plain(&full_name) {
            name if name == full_name && name.len() <= 64 => name,
            name => format!("{}_{}", head(&name, 55), head(&fingerprint([full_name.as_bytes()]), 8)),
        };
        if self.tools.iter().all(|known| known.spec.name != name) {
            let mut schema = Arc::unwrap_or_clone(tool.input_schema);
            schema.entry("type").or_insert("object".into());
            let spec = ToolSpec {
                name,
                description: tool.description.unwrap_or_default().into(),
                schema: Value::Object(schema),
            };
            self.tools.push(Tool { full_name, own_name: tool.name.into(), spec, server: server.clone() });
        }
    }

    /// The places in `tools` of those that `pattern`, a name or a glob, stands for.
    pub(crate) fn matching(&self, pattern: &str) -> Vec<usize> {
        let glob = pattern.contains('*').then(|| Glob::new(pattern).ok()).flatten().map(|glob| glob.compile_matcher());
        let matches =
            |tool: &Tool| tool.is_named(pattern) || glob.as_ref().is_some_and(|glob| glob.is_match(&tool.full_name));
        (0..self.tools.len()).filter(|&place| matches(&self.tools[place])).collect()
    }
}

impl Tool {
    pub(crate) fn is_named(&self, name: &str) -> bool {
        self.spec.name == name || self.full_name == name
    }

    pub(crate) fn server(&self) -> &str {
        &self.server.config.name
    }

    /// Dropping this tells the server that the call is cancelled.
    pub(crate) async fn call(&self, arguments: Arguments) -> Result<Output, ServerError> {
        let link = Deadline::total(&self.server.limits, SERVER_START).run(self.server.link()).await??;
        Deadline::total(&self.server.limits, SERVER_CALL).run(link.call(&self.own_name, arguments)).await?
    }
}

impl Server {
    async fn list(&self) -> Result<Vec<rmcp::model::Tool>, ServerError> {
        Deadline::total(&self.limits, SERVER_START).run(async { self.link().await?.list().await }).await?
    }

    async fn link(&self) -> Result<Arc<Link>, ServerError> {
        let mut link = self.link.lock().await;
        match link.as_ref().filter(|link| link.is_open()) {
            Some(open) => Ok(open.clone()),
            None => Ok(link.insert(Arc::new(Link::open(self).await?)).clone()),
        }
    }

    /// One that is still connecting, or in use, is killed when it is dropped.
    async fn close(&self) {
        if let Some(link) = self.link.try_lock().ok().and_then(|mut link| link.take()).and_then(Arc::into_inner) {
            link.close().await;
        }
    }
}
