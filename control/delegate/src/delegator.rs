//! This module defines [`Delegator`], the entry point of the library.

use std::path::Path;
use std::sync::Arc;

use weir_backend::Sandboxes;
use weir_limits::Limits;
use weir_net::NetworkConfig;

use crate::config::Config;
use crate::conversation::Conversation;
use crate::error::Error;
use crate::http_client::HttpClientFactory;
use crate::manager::ConversationManager;
use crate::skills::Skills;
use crate::state::DelegatorState;
use crate::tool_servers::ToolServers;

/// The operator's model, tool servers and skills, for use by any number of conversations. Clones
/// share them.
#[derive(Clone)]
pub struct Delegator(Arc<DelegatorState>);

impl Delegator {
    /// Opens the store and reads the skills. The model and the tool servers are not contacted until
    /// they are needed.
    pub async fn open(
        config: Config,
        limits: &Limits,
        state_dir: &Path,
        sandboxes: Arc<dyn Sandboxes>,
    ) -> Result<Self, Error> {
        Self::open_with_network(
            config,
            NetworkConfig::default(),
            limits,
            state_dir,
            sandboxes,
        )
        .await
    }

    /// Works like [`open`](Self::open), but connections to the model and to HTTP tool servers use
    /// `network`'s trusted certificates, fixed host addresses and corporate proxy.
    pub async fn open_with_network(
        config: Config,
        network: NetworkConfig,
        limits: &Limits,
        state_dir: &Path,
        sandboxes: Arc<dyn Sandboxes>,
    ) -> Result<Self, Error> {
        let http = HttpClientFactory::new(network, limits);
        let skills = Skills::load(&config, limits)?;
        let servers = ToolServers::new(&config, &http, limits)?;
        let conversations =
            ConversationManager::open(&config, limits, state_dir, sandboxes).await?;
        Ok(Self(Arc::new(DelegatorState {
            config,
            conversations,
            skills,
            servers,
            http,
        })))
    }

    /// Returns a handle to `owner`'s conversation named `id`. The conversation need not exist yet.
    pub fn conversation(&self, owner: &str, id: &str) -> Result<Conversation, Error> {
        let key = self.0.conversations.key(owner, id)?;
        Ok(Conversation::new(Arc::clone(&self.0), key))
    }

    /// Returns the handle that lists, removes and reaps conversations, which the public API calls
    /// threads.
    pub fn threads(&self) -> &ConversationManager {
        &self.0.conversations
    }

    /// Shuts down the tool servers and closes the store. End every turn before calling this.
    pub async fn close(self) {
        tokio::join!(self.0.servers.close(), self.0.conversations.close());
    }
}
