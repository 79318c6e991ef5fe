//! This module is one MCP session with a tool server, over standard streams or HTTP. It wraps the
//! `rmcp` crate, and converts that crate's results and errors.

use std::collections::BTreeMap;
use std::error::Error;
use std::io;
use std::process::Stdio;

use rmcp::model::{
    CallToolRequestParams, CallToolResult, ContentBlock, PaginatedRequestParams, ProtocolVersion,
    ResourceContents, Tool,
};
use rmcp::service::{
    ClientCacheConfig, ClientInitializeError, ClientLifecycleMode, ClientServiceExt, RunningService,
};
use rmcp::transport::async_rw::AsyncRwTransport;
use rmcp::transport::streamable_http_client::{
    StreamableHttpClientTransportConfig, StreamableHttpError,
};
use rmcp::transport::{IntoTransport, StreamableHttpClientTransport};
use rmcp::{RoleClient, ServiceError};
use tokio::process::Child;
use weir_limits::delegate::{MESSAGE_BYTES, SERVER_STOP, SERVER_TOOLS};
use weir_limits::{Deadline, Limits};
use weir_secrets::{ExposeSecret, SecretSource, SecretString};

use crate::config::{ToolServer, Transport};
use crate::error::ServerError;
use crate::host_environment::HostEnvironment;
use crate::http_client::{HttpClientFactory, root_cause};
use crate::json_rows::JsonRows;
use crate::text::excerpt;
use crate::tool::{Arguments, Output};

const BINARY_PLACEHOLDER: &str = "[binary content left out]";

/// Everything that is needed to connect to one tool server.
pub(super) struct ConnectionSettings {
    pub(super) config: ToolServer,
    pub(super) host: HostEnvironment,
    pub(super) http: HttpClientFactory,
    /// The environment variables that hold the model's or any server's secrets. A child process
    /// does not inherit them, and gets only those that its own `env` sets.
    pub(super) secret_variables: Vec<String>,
    pub(super) limits: Limits,
}

impl ConnectionSettings {
    async fn read_secret(&self, source: &SecretSource) -> Result<SecretString, ServerError> {
        self.host
            .read_secret(source)
            .await
            .map_err(|error| ServerError::Secret(error.to_string()))
    }

    /// Starts a server's process, with pipes for its standard input and output.
    async fn spawn(
        &self,
        words: &[String],
        env: &BTreeMap<String, SecretSource>,
    ) -> Result<Child, ServerError> {
        let command = self.host.command(words).map_err(ServerError::Start)?;
        let mut command = command.to_command().map_err(ServerError::Start)?;
        for name in &self.secret_variables {
            command.env_remove(name);
        }
        for (name, source) in env {
            command.env(name, self.read_secret(source).await?.expose_secret());
        }
        let name_program =
            |error: io::Error| io::Error::new(error.kind(), format!("{}: {error}", words[0]));
        command
            .stdin(Stdio::piped())
            .spawn()
            .map_err(|error| ServerError::Start(name_program(error)))
    }
}

/// An open MCP session.
pub(super) struct McpConnection {
    session: RunningService<RoleClient, ()>,
    /// The server's process, if weir started it. It is killed when it is dropped.
    child: Option<Child>,
    limits: Limits,
}

impl McpConnection {
    /// Connects with the newest protocol revision that the server supports.
    pub(super) async fn open(settings: &ConnectionSettings) -> Result<Self, ServerError> {
        let negotiate = ClientLifecycleMode::Auto {
            preferred_versions: vec![ProtocolVersion::LATEST],
            legacy_version: None,
        };
        match Self::open_with_mode(settings, negotiate).await {
            // Some older servers exit if their first request is not `initialize`.
            Err(ServerError::Unreachable(_))
                if matches!(settings.config.transport, Transport::Stdio { .. }) =>
            {
                Self::open_with_mode(settings, ClientLifecycleMode::Initialize).await
            }
            result => result,
        }
    }

    async fn open_with_mode(
        settings: &ConnectionSettings,
        mode: ClientLifecycleMode,
    ) -> Result<Self, ServerError> {
        let limits = &settings.limits;
        let max_bytes = limits.size(MESSAGE_BYTES);
        match &settings.config.transport {
            Transport::Stdio { command, env } => {
                let mut child = settings.spawn(command, env).await?;
                let (Some(stdout), Some(stdin)) = (child.stdout.take(), child.stdin.take()) else {
                    return Err(ServerError::Start(io::ErrorKind::BrokenPipe.into()));
                };
                let transport =
                    AsyncRwTransport::new(stdout, stdin).with_max_line_length(max_bytes);
                Self::handshake(transport, mode, Some(child), limits).await
            }
            Transport::Http { url, token } => {
                let parsed_url = url
                    .parse()
                    .map_err(|_| ServerError::Unreachable("its URL is not valid".into()))?;
                let client = settings.http.client_for(&parsed_url).await;
                let client = client.map_err(|error| transport_error(&error, limits))?;
                let mut config = StreamableHttpClientTransportConfig::with_uri(url.as_str())
                    .max_sse_event_size(max_bytes)
                    .max_json_response_size(max_bytes);
                if let Some(token) = token {
                    config = config.auth_header(settings.read_secret(token).await?.expose_secret());
                }
                Self::handshake(
                    StreamableHttpClientTransport::with_client(client, config),
                    mode,
                    None,
                    limits,
                )
                .await
            }
        }
    }

    async fn handshake<E: Error + Send + Sync + 'static, A>(
        transport: impl IntoTransport<RoleClient, E, A>,
        mode: ClientLifecycleMode,
        child: Option<Child>,
        limits: &Limits,
    ) -> Result<Self, ServerError> {
        // `()` is rmcp's client handler that offers the server no capabilities.
        let session =
            ().serve_with_lifecycle(transport, mode)
                .await
                .map_err(|error| match &error {
                    ClientInitializeError::TransportError { error, .. } => {
                        transport_error(&*error.error, limits)
                    }
                    error => transport_error(error, limits),
                })?;
        // A cached tool list would hide that the server is down, or that a tool is no longer
        // read-only.
        session
            .peer()
            .set_response_cache_config(ClientCacheConfig::disabled())
            .await;
        Ok(Self {
            session,
            child,
            limits: limits.clone(),
        })
    }

    pub(super) fn is_open(&self) -> bool {
        !self.session.peer().is_transport_closed()
    }

    /// Lists every page of the server's tools, up to `tool_server.tools`.
    pub(super) async fn list_tools(&self) -> Result<Vec<Tool>, ServerError> {
        let mut tools = Vec::new();
        let mut page_request = None;
        loop {
            let page = self
                .session
                .peer()
                .list_tools(page_request)
                .await
                .map_err(|error| self.convert_error(error))?;
            tools.extend(page.tools);
            self.limits.check(SERVER_TOOLS, tools.len())?;
            let Some(cursor) = page.next_cursor else {
                return Ok(tools);
            };
            page_request = Some(PaginatedRequestParams::default().with_cursor(Some(cursor)));
        }
    }

    pub(super) async fn call_tool(
        &self,
        name: &str,
        arguments: Arguments,
    ) -> Result<Output, ServerError> {
        let request = CallToolRequestParams::new(name.to_owned()).with_arguments(arguments);
        self.session
            .call_tool(request)
            .await
            .map(to_output)
            .map_err(|error| self.convert_error(error))
    }

    /// Ends the session, and gives the server's process `tool_server.stop` to exit before it is
    /// killed.
    pub(super) async fn close(mut self) {
        let shut_down = async {
            let _ = self.session.close().await;
            if let Some(child) = &mut self.child {
                let _ = child.wait().await;
            }
        };
        let _ = Deadline::total(&self.limits, SERVER_STOP)
            .run(shut_down)
            .await;
    }

    fn convert_error(&self, error: ServiceError) -> ServerError {
        match error {
            ServiceError::McpError(error) => ServerError::Rpc {
                code: error.code.0,
                message: excerpt(&error.message, &self.limits),
            },
            ServiceError::ResponseTooLarge { .. } => self.limits.hit(MESSAGE_BYTES).into(),
            ServiceError::UnexpectedResponse => ServerError::Malformed,
            ServiceError::TransportSend(error) => transport_error(&*error.error, &self.limits),
            ServiceError::TransportClosed => {
                ServerError::Unreachable("it closed the connection".into())
            }
            error => transport_error(&error, &self.limits),
        }
    }
}

/// Converts a transport's error, and recovers the HTTP status if there was one.
fn transport_error(error: &(dyn Error + 'static), limits: &Limits) -> ServerError {
    let cause = match error.downcast_ref::<StreamableHttpError<reqwest::Error>>() {
        Some(StreamableHttpError::HttpStatus(response)) => {
            return ServerError::Status(response.status);
        }
        Some(StreamableHttpError::AuthRequired(_)) => return ServerError::Status(401),
        Some(StreamableHttpError::InsufficientScope(_)) => return ServerError::Status(403),
        Some(StreamableHttpError::ResponseBodyTooLarge { .. }) => {
            return limits.hit(MESSAGE_BYTES).into();
        }
        Some(StreamableHttpError::Client(error)) => root_cause(error),
        _ => root_cause(error),
    };
    match status_in_message(&cause) {
        Some(status) => ServerError::Status(status),
        None => ServerError::Unreachable(excerpt(&cause, limits)),
    }
}

/// Finds `HTTP nnn` in an error's text, which is the only place where rmcp reports most statuses.
fn status_in_message(message: &str) -> Option<u16> {
    let (_, rest) = message.split_once("HTTP ")?;
    rest.get(..3)?.parse().ok()
}

/// Returns a result's text unchanged. Its structured content is used instead if the text is empty,
/// or if only the structured content has rows.
fn to_output(result: CallToolResult) -> Output {
    let failed = result.is_error == Some(true);
    let text = result
        .content
        .into_iter()
        .map(block_text)
        .collect::<Vec<_>>()
        .join("\n");
    if let Some(structured) = result.structured_content
        && JsonRows::count_in(&text).is_none()
    {
        let json = structured.to_string();
        if text.trim().is_empty() || JsonRows::count_in(&json).is_some() {
            return Output { text: json, failed };
        }
    }
    Output { text, failed }
}

fn block_text(block: ContentBlock) -> String {
    match block {
        ContentBlock::Text(block) => block.text,
        ContentBlock::Resource(block) => match block.resource {
            ResourceContents::TextResourceContents { text, .. } => text,
            _ => BINARY_PLACEHOLDER.into(),
        },
        ContentBlock::ResourceLink(link) => link.uri,
        _ => BINARY_PLACEHOLDER.into(),
    }
}
