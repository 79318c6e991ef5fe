//! This module serves one conversation to an MCP host. The sandbox and the sub-agent are offered as
//! tools, and skills as prompts.
//!
//! `tools` defines the tools. `turns` divides the session into *turns*, the periods of use between
//! which the sandbox is suspended.

mod tools;
mod turns;

use std::sync::Arc;

use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, GetPromptRequestParams,
    GetPromptResponse, GetPromptResult, Implementation, ListPromptsResult, ListToolsResult,
    PaginatedRequestParams, ProgressNotificationParam, Prompt, PromptArgument, PromptMessage, Role,
    ServerCapabilities, ServerConfig,
};
use rmcp::service::{RequestContext, ServerInitializeError};
use rmcp::transport::async_rw::AsyncRwTransport;
use rmcp::{ErrorData, RoleServer, ServerHandler, ServiceExt};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::watch;
use weir_limits::delegate::MESSAGE_BYTES;

use self::tools::HostTool;
use self::turns::TurnTracker;
use crate::conversation::Conversation;
use crate::error::Error;
use crate::text::excerpt;
use crate::tool::{Arguments, Output, optional_string};

const INSTRUCTIONS: &str = "This conversation has one Linux sandbox, \
                            whose files and Python variables last between turns.";

struct McpServer {
    turns: Arc<TurnTracker>,
    /// The summary of earlier turns, which is appended to the server's instructions.
    digest: Option<String>,
}

/// Serves `conversation` over MCP on `input` and `output`, until the client disconnects or `stop`
/// completes. It then ends the current turn.
///
/// A turn runs from the first call until there has been no call for `delegate.turn_idle`.
pub async fn serve(
    conversation: Conversation,
    input: impl AsyncRead + Send + Unpin + 'static,
    output: impl AsyncWrite + Send + Unpin + 'static,
    stop: impl Future<Output = ()>,
) -> Result<(), Error> {
    let limits = conversation.state.limits().clone();
    let digest = if conversation.access.allowed {
        conversation.digest().await?
    } else {
        None
    };
    let turns = Arc::new(TurnTracker::new(conversation));
    let server = McpServer {
        turns: Arc::clone(&turns),
        digest,
    };
    let transport =
        AsyncRwTransport::new(input, output).with_max_line_length(limits.size(MESSAGE_BYTES));

    let run_session = async {
        match server.serve(transport).await {
            Ok(session) => {
                let _ = session.waiting().await;
                Ok(())
            }
            Err(ServerInitializeError::ConnectionClosed(_)) => Ok(()),
            Err(error) => Err(Error::Handshake(excerpt(&error.to_string(), &limits))),
        }
    };
    // This is a separate task, because the `select` could drop it in the middle of suspending a
    // sandbox.
    let idle_task = tokio::spawn(Arc::clone(&turns).end_idle_turns());
    let session_result = tokio::select! {
        result = run_session => result,
        () = stop => Ok(()),
    };

    let close_result = turns.close().await;
    idle_task.abort();
    session_result.and(close_result)
}

impl McpServer {
    /// Runs a tool in the current turn, and appends the turn's notices to its result.
    async fn run_tool(
        &self,
        tool: HostTool,
        arguments: Arguments,
        progress: watch::Sender<String>,
    ) -> CallToolResult {
        let turn = match self.turns.enter().await {
            Ok(turn) => turn,
            Err(error) => return to_call_result(Output::error(error), Vec::new()),
        };
        let on_progress = |message: &str| {
            progress.send_replace(message.into());
        };
        let output = tool
            .call(&turn, arguments, &on_progress)
            .await
            .unwrap_or_else(Output::error);
        to_call_result(output, turn.notices())
    }

    async fn render_skill(&self, name: &str, arguments: &Arguments) -> Result<String, Error> {
        let skill_arguments = optional_string(arguments, "arguments")?.unwrap_or_default();
        self.turns
            .enter()
            .await?
            .render_skill(name, skill_arguments)
            .await
    }
}

impl ServerHandler for McpServer {
    fn get_info(&self) -> ServerConfig {
        let instructions = match &self.digest {
            Some(digest) => format!("{INSTRUCTIONS}\n\n{digest}"),
            None => INSTRUCTIONS.into(),
        };
        ServerConfig::new(
            ServerCapabilities::builder()
                .enable_tools()
                .enable_prompts()
                .build(),
        )
        .with_server_info(Implementation::new("weir", env!("CARGO_PKG_VERSION")))
        .with_instructions(instructions)
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        Ok(ListToolsResult::with_all_items(
            tools::list(&self.turns.conversation).await,
        ))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let Some(tool) =
            tools::offered(&self.turns.conversation).find(|tool| tool.name() == request.name)
        else {
            return Err(ErrorData::invalid_params(
                "this server has no such tool",
                None,
            ));
        };
        // A watch channel holds only the latest message, so a client that reads slowly causes no
        // backlog.
        let (progress_sender, progress) = watch::channel(String::new());
        let result = tokio::select! {
            result = self.run_tool(tool, request.arguments.unwrap_or_default(), progress_sender) => result,
            () = forward_progress(progress, &context) => {
                to_call_result(Output::error("cancelled"), Vec::new())
            }
        };
        Ok(result.into())
    }

    async fn list_prompts(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListPromptsResult, ErrorData> {
        let argument = PromptArgument::new("arguments")
            .with_description("What to apply it to")
            .with_required(false);
        let skills = self.turns.conversation.state.skills.all().iter();
        let prompts = skills.map(|skill| {
            Prompt::new(
                &skill.name,
                Some(&skill.description),
                Some(vec![argument.clone()]),
            )
        });
        Ok(ListPromptsResult::with_all_items(prompts.collect()))
    }

    async fn get_prompt(
        &self,
        request: GetPromptRequestParams,
        _: RequestContext<RoleServer>,
    ) -> Result<GetPromptResponse, ErrorData> {
        match self
            .render_skill(&request.name, &request.arguments.unwrap_or_default())
            .await
        {
            Ok(text) => {
                Ok(GetPromptResult::new(vec![PromptMessage::new_text(Role::User, text)]).into())
            }
            Err(error @ (Error::NoSkill(_) | Error::Arguments(_))) => {
                Err(ErrorData::invalid_params(error.to_string(), None))
            }
            Err(error) => Err(ErrorData::internal_error(error.to_string(), None)),
        }
    }
}

fn to_call_result(output: Output, notices: Vec<String>) -> CallToolResult {
    let mut content = vec![ContentBlock::text(output.text)];
    content.extend(
        notices
            .into_iter()
            .map(|notice| ContentBlock::text(format!("[weir: {notice}]"))),
    );
    if output.failed {
        CallToolResult::error(content)
    } else {
        CallToolResult::success(content)
    }
}

/// Sends progress notifications to the client, if it asked for them. Returns only when the client
/// cancels the request.
async fn forward_progress(
    mut progress: watch::Receiver<String>,
    context: &RequestContext<RoleServer>,
) {
    let forward = async {
        if let Some(token) = context.meta.get_progress_token() {
            let mut count = 0.0;
            while progress.changed().await.is_ok() {
                count += 1.0;
                let message = progress.borrow_and_update().clone();
                let notification =
                    ProgressNotificationParam::new(token.clone(), count).with_message(message);
                let _ = context.peer.notify_progress(notification).await;
            }
        }
        std::future::pending::<()>().await;
    };
    context.ct.run_until_cancelled(forward).await;
}
