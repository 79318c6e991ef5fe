//! One MCP session with a tool server.

use std::error::Error;
use std::io;
use std::process::Stdio;

use rmcp::model::{
    CallToolRequestParams, CallToolResult, ContentBlock, PaginatedRequestParams, ProtocolVersion, ResourceContents,
    Tool,
};
use rmcp::service::{ClientCacheConfig, ClientInitializeError, ClientLifecycleMode, ClientServiceExt, RunningService};
use rmcp::transport::async_rw::AsyncRwTransport;
use rmcp::transport::streamable_http_client::{StreamableHttpClientTransportConfig, StreamableHttpError};
use rmcp::transport::{IntoTransport, StreamableHttpClientTransport};
use rmcp::{RoleClient, ServiceError};
use tokio::process::Child;
use weir_limits::delegate::{MESSAGE_BYTES, SERVER_STOP, SERVER_TOOLS};
use weir_limits::{Deadline, Limits};
use weir_secrets::ExposeSecret;

use super::ServerHandle;
use crate::json_rows::JsonRows;
use crate::model::Arguments;
use crate::text::excerpt;
use crate::{Output, ServerError, Transport, http_client};

pub(super) struct McpConnection {
    session: RunningService<RoleClient, ()>,
    child: Option<Child>,
    limits: Limits,
}

impl McpConnection {
    pub(super) async fn open(server: &ServerHandle) -> Result<Self, ServerError> {
        let auto =
            ClientLifecycleMode::Auto { preferred_versions: vec![ProtocolVersion::LATEST], legacy_version: None };
        match Self::open_with_mode(server, auto).await {
            // Some older servers exit when the first request is not `initialize`.
            Err(ServerError::Unreachable(_)) if matches!(server.config.transport, Transport::Stdio { .. }) => {
                Self::open_with_mode(server, ClientLifecycleMode::Initialize).await
            }
            outcome => outcome,
        }
    }

    async fn open_with_mode(server: &ServerHandle, mode: ClientLifecycleMode) -> Result<Self, ServerError> {
        let ServerHandle { config, host, secret_variables: withheld, limits, .. } = server;
        let max_bytes = limits.size(MESSAGE_BYTES);
        match &config.transport {
            Transport::Stdio { command, env } => {
                let mut process = host.command(command).and_then(|it| it.to_command()).map_err(ServerError::Start)?;
                for name in withheld {
                    process.env_remove(name);
                }
                for (name, secret) in env {
                    process.env(name, host.read_secret(secret).await.map_err(ServerError::Secret)?.expose_secret());
                }
                let named = |error: io::Error| io::Error::new(error.kind(), format!("{}: {error}", command[0]));
                let mut child = process.stdin(Stdio::piped()).spawn().map_err(named).map_err(ServerError::Start)?;
                let pipes = child.stdout.take().zip(child.stdin.take());
                let (from, to) = pipes.ok_or(ServerError::Start(io::ErrorKind::BrokenPipe.into()))?;
                Self::handshake(
                    AsyncRwTransport::new(from, to).with_max_line_length(max_bytes),
                    mode,
                    Some(child),
                    limits,
                )
                .await
            }
            Transport::Http { url, token } => {
                let address = url.parse().map_err(|_| ServerError::Unreachable("its URL is not valid".into()))?;
                let client = http_client::client(&address).map_err(|error| transport_error(&error, limits))?;
                let mut settings = StreamableHttpClientTransportConfig::with_uri(url.as_str());
                if let Some(token) = token {
                    settings = settings
                        .auth_header(host.read_secret(token).await.map_err(ServerError::Secret)?.expose_secret());
                }
                let settings = settings.max_sse_event_size(max_bytes).max_json_response_size(max_bytes);
                Self::handshake(StreamableHttpClientTransport::with_client(client, settings), mode, None, limits).await
            }
        }
    }

    async fn handshake<E: Error + Send + Sync + 'static, A>(
        transport: impl IntoTransport<RoleClient, E, A>,
        mode: ClientLifecycleMode,
        child: Option<Child>,
        limits: &Limits,
    ) -> Result<Self, ServerError> {
        let session = ().serve_with_lifecycle(transport, mode).await.map_err(|error| match &error {
            ClientInitializeError::TransportError { error, .. } => transport_error(&*error.error, limits),
            error => transport_error(error, limits),
        });
        let session = session?;
        // A remembered list would hide that the server is down, or that a tool is no longer read-only.
        session.peer().set_response_cache_config(ClientCacheConfig::disabled()).await;
        Ok(Self { session, child, limits: limits.clone() })
    }

    pub(super) fn is_open(&self) -> bool {
        !self.session.peer().is_transport_closed()
    }

    pub(super) async fn list(&self) -> Result<Vec<Tool>, ServerError> {
        let (mut tools, mut next) = (Vec::new(), None);
        loop {
            let page = self.session.peer().list_tools(next).await.map_err(|error| self.convert_error(error))?;
            tools.extend(page.tools);
            self.limits.check(SERVER_TOOLS, tools.len())?;
            let Some(cursor) = page.next_cursor else { return Ok(tools) };
            next = Some(PaginatedRequestParams::default().with_cursor(Some(cursor)));
        }
    }

    pub(super) async fn call(&self, tool: &str, arguments: Arguments) -> Result<Output, ServerError> {
        let request = CallToolRequestParams::new(tool.to_owned()).with_arguments(arguments);
        self.session.call_tool(request).await.map(to_output).map_err(|error| self.convert_error(error))
    }

    /// Gives the server a moment to end by itself.
    pub(super) async fn close(mut self) {
        let ending = async {
            let _ = self.session.close().await;
            if let Some(child) = &mut self.child {
                let _ = child.wait().await;
            }
        };
        let _ = Deadline::total(&self.limits, SERVER_STOP).run(ending).await;
    }

    fn convert_error(&self, error: ServiceError) -> ServerError {
        match error {
            ServiceError::McpError(error) => {
                ServerError::Rpc { code: error.code.0, message: excerpt(&error.message, &self.limits) }
            }
            ServiceError::ResponseTooLarge { .. } => self.limits.hit(MESSAGE_BYTES).into(),
            ServiceError::UnexpectedResponse => ServerError::Malformed,
            ServiceError::TransportSend(error) => transport_error(&*error.error, &self.limits),
            ServiceError::TransportClosed => ServerError::Unreachable("it closed the connection".into()),
            error => transport_error(&error, &self.limits),
        }
    }
}

fn transport_error(error: &(dyn Error + 'static), limits: &Limits) -> ServerError {
    let cause = match error.downcast_ref::<StreamableHttpError<reqwest::Error>>() {
        Some(StreamableHttpError::HttpStatus(refusal)) => return ServerError::Status(refusal.status),
        Some(StreamableHttpError::AuthRequired(_)) => return ServerError::Status(401),
        Some(StreamableHttpError::InsufficientScope(_)) => return ServerError::Status(403),
        Some(StreamableHttpError::ResponseBodyTooLarge { .. }) => return limits.hit(MESSAGE_BYTES).into(),
        Some(StreamableHttpError::Client(error)) => http_client::root_cause(error),
        _ => http_client::root_cause(error),
    };
    // rmcp gives most statuses only in a message.
    let status = cause.split_once("HTTP ").and_then(|(_, rest)| rest.get(..3)?.parse().ok());
    status.map_or_else(|| ServerError::Unreachable(excerpt(&cause, limits)), ServerError::Status)
}

/// The tool's text, unchanged. Its structured form is taken instead where only that has the rows, or anything at all.
fn to_output(result: CallToolResult) -> Output {
    let blocks = result.content.into_iter().map(|block| match block {
        ContentBlock::Text(block) => block.text,
        ContentBlock::Resource(block) => match block.resource {
            ResourceContents::TextResourceContents { text, .. } => text,
            _ => "[binary content left out]".into(),
        },
        ContentBlock::ResourceLink(link) => link.uri,
        _ => "[binary content left out]".into(),
    });
    let text = blocks.collect::<Vec<_>>().join("\n");
    let structured =
        result.structured_content.filter(|_| JsonRows::find(&text, 0).is_none()).map(|json| json.to_string());
    let structured = structured.filter(|json| text.trim().is_empty() || JsonRows::find(json, 0).is_some());
    Output { text: structured.unwrap_or(text), failed: result.is_error == Some(true) }
}
