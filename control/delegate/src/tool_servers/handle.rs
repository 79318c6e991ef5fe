//! This module keeps the connection to one tool server, and applies the timeouts for starting the
//! server and for calling it.

use std::sync::Arc;

use tokio::sync::Mutex;
use weir_limits::Deadline;
use weir_limits::delegate::{SERVER_CALL, SERVER_START};

use super::connection::{ConnectionSettings, McpConnection};
use crate::config::ToolServer;
use crate::error::ServerError;
use crate::tool::{Arguments, Output};

/// A handle to one tool server. It connects when it is first used, and again after the connection
/// is lost.
pub(super) struct ServerHandle {
    settings: ConnectionSettings,
    connection: Mutex<Option<Arc<McpConnection>>>,
}

impl ServerHandle {
    pub(super) fn new(settings: ConnectionSettings) -> Self {
        Self {
            settings,
            connection: Mutex::default(),
        }
    }

    pub(super) fn config(&self) -> &ToolServer {
        &self.settings.config
    }

    /// Lists the server's tools. Connecting and listing share the `tool_server.start` timeout.
    pub(super) async fn list_tools(&self) -> Result<Vec<rmcp::model::Tool>, ServerError> {
        let list = async { self.connect().await?.list_tools().await };
        Deadline::total(&self.settings.limits, SERVER_START)
            .run(list)
            .await?
    }

    /// Calls the tool that the server knows as `name`, within `tool_server.call`.
    pub(super) async fn call_tool(
        &self,
        name: &str,
        arguments: Arguments,
    ) -> Result<Output, ServerError> {
        let limits = &self.settings.limits;
        let connection = Deadline::total(limits, SERVER_START)
            .run(self.connect())
            .await??;
        Deadline::total(limits, SERVER_CALL)
            .run(connection.call_tool(name, arguments))
            .await?
    }

    /// Closes the connection gracefully if it is idle. A server that is still connecting, or is in
    /// use, is killed when its connection is dropped.
    pub(super) async fn close(&self) {
        let connection = match self.connection.try_lock() {
            Ok(mut slot) => slot.take(),
            Err(_) => return,
        };
        if let Some(connection) = connection.and_then(Arc::into_inner) {
            connection.close().await;
        }
    }

    /// Returns the open connection, or opens a new one.
    async fn connect(&self) -> Result<Arc<McpConnection>, ServerError> {
        let mut slot = self.connection.lock().await;
        if let Some(connection) = &*slot
            && connection.is_open()
        {
            return Ok(Arc::clone(connection));
        }
        tracing::debug!(server = %self.config().name, "connecting to a tool server");
        let connection = Arc::new(McpConnection::open(&self.settings).await?);
        *slot = Some(Arc::clone(&connection));
        Ok(connection)
    }
}
