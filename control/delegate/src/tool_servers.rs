//! This module is the MCP client for the operator's tool servers. They run outside the sandbox, so
//! the sandbox never holds their credentials.
//!
//! `connection` is one MCP session, `handle` reconnects it when needed, and `catalog` lists the
//! tools that the sub-agent may call.

mod catalog;
mod connection;
mod handle;

use std::sync::Arc;

use futures_util::future::join_all;
use weir_limits::Limits;
use weir_secrets::SecretSource;

pub(crate) use self::catalog::{PermittedTool, ToolCatalog, UnavailableServer};
use self::connection::ConnectionSettings;
use self::handle::ServerHandle;
use crate::config::Config;
use crate::error::Error;
use crate::host_environment::HostEnvironment;
use crate::http_client::HttpClientFactory;

/// All the configured tool servers.
pub(crate) struct ToolServers(Vec<Arc<ServerHandle>>);

impl ToolServers {
    /// Prepares the servers without connecting to any. Fails if two have the same name.
    pub(crate) fn new(
        config: &Config,
        http: &HttpClientFactory,
        limits: &Limits,
    ) -> Result<Self, Error> {
        let mut secret_variables = Vec::new();
        for secret in config.secrets() {
            if let SecretSource::Env(name) = secret {
                secret_variables.push(name.clone());
            }
        }

        let mut servers: Vec<Arc<ServerHandle>> = Vec::new();
        for server in &config.tool_servers {
            if servers
                .iter()
                .any(|other| other.config().name == server.name)
            {
                return Err(Error::SameName(server.name.clone()));
            }
            servers.push(Arc::new(ServerHandle::new(ConnectionSettings {
                config: server.clone(),
                host: HostEnvironment::new(config, limits),
                http: http.clone(),
                secret_variables: secret_variables.clone(),
                limits: limits.clone(),
            })));
        }
        Ok(Self(servers))
    }

    /// Asks all the servers for their tools concurrently.
    pub(crate) async fn catalog(&self) -> ToolCatalog {
        let listings = join_all(self.0.iter().map(|server| server.list_tools())).await;
        let mut catalog = ToolCatalog::default();
        for (server, listing) in self.0.iter().zip(listings) {
            match listing {
                Ok(tools) => tools.into_iter().for_each(|tool| catalog.add(server, tool)),
                Err(cause) => catalog.unavailable.push(UnavailableServer {
                    name: server.config().name.clone(),
                    cause,
                }),
            }
        }
        catalog
    }

    /// Closes every open session.
    pub(crate) async fn close(&self) {
        join_all(self.0.iter().map(|server| server.close())).await;
    }
}
