//! This module defines the state that a `Delegator` shares with all of its conversations and turns.

use weir_limits::Limits;

use crate::config::Config;
use crate::error::Error;
use crate::host_environment::HostEnvironment;
use crate::http_client::HttpClientFactory;
use crate::manager::ConversationManager;
use crate::model::ModelClient;
use crate::skills::Skills;
use crate::tool_servers::ToolServers;

/// Everything that is set up once from the operator file.
pub(crate) struct DelegatorState {
    pub(crate) config: Config,
    pub(crate) conversations: ConversationManager,
    pub(crate) skills: Skills,
    pub(crate) servers: ToolServers,
    pub(crate) http: HttpClientFactory,
}

impl DelegatorState {
    pub(crate) fn limits(&self) -> &Limits {
        &self.conversations.limits
    }

    /// Creates a client for the model. The API key is read again each time, so a key that has been
    /// rotated or removed is never sent again.
    pub(crate) async fn model_client(&self) -> Result<ModelClient, Error> {
        let config = self.config.model.as_ref().ok_or(Error::NoModel)?;
        let host = HostEnvironment::new(&self.config, self.limits());
        Ok(ModelClient::new(config, &host, &self.http, self.limits()).await?)
    }
}
