//! One conversation as an MCP server. A sandbox belongs to a conversation, so these tools exist nowhere else.

mod tools;
mod turns;

use std::sync::Arc;

use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, GetPromptRequestParams, GetPromptResponse,
    GetPromptResult, Implementation, ListPromptsResult, ListToolsResult, PaginatedRequestParams,
    ProgressNotificationParam, Prompt, PromptArgument, PromptMessage, Role, ServerCapabilities, ServerConfig,
};
use rmcp::service::{RequestContext, ServerInitializeError};
use rmcp::transport::async_rw::AsyncRwTransport;
use rmcp::{ErrorData, RoleServer, ServerHandler, ServiceExt};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::watch;
use weir_limits::delegate::MESSAGE_BYTES;

use self::turns::TurnTracker;
use crate::sandbox_tools::optional_string;
use crate::text::excerpt;
use crate::{Conversation, Error, Output};

struct McpServer {
    turns: Arc<TurnTracker>,
    digest: Option<String>,
}

/// Serves `conversation` until the client leaves or `stop` is ready, and then ends the turn that is under way. A turn
/// runs from the first call until there has been none for `delegate.turn_idle`.
pub async fn serve(
    conversation: Conversation,
    input: impl AsyncRead + Send + Unpin + 'static,
    output: impl AsyncWrite + Send + Unpin + 'static,
    stop: impl Future<Output = ()>,
) -> Result<(), Error> {
    let limits = conversation.state.conversations.limits.clone();
    let digest = if conversation.may_delegate { conversation.digest().await? } else { None };
    let turns = Arc::new(TurnTracker::new(conversation));
    let transport = AsyncRwTransport::new(input, output).with_max_line_length(limits.size(MESSAGE_BYTES));
    let serving = async {
        match (McpServer { turns: turns.clone(), digest }).serve(transport).await {
            Ok(session) => {
                let _ = session.waiting().await;
                Ok(())
            }
            Err(ServerInitializeError::ConnectionClosed(_)) => Ok(()),
            Err(error) => Err(Error::Handshake(excerpt(&error.to_string(), &limits))),
        }
    };
    // Apart from the `select`, which would drop it in the middle of suspending.
    let idle_task = tokio::spawn(turns.clone().end_when_idle());
    let served = tokio::select! {
        served = serving => served,
        () = stop => Ok(()),
    };
    let ended = turns.close().await;
    idle_task.abort();
    served.and(ended)
}

impl ServerHandler for McpServer {
    fn get_info(&self) -> ServerConfig {
        let info = ServerConfig::new(ServerCapabilities::builder().enable_tools().enable_prompts().build());
        let about = "This conversation has one Linux sandbox, whose files and Python variables last between turns.";
        let instructions = [Some(about), self.digest.as_deref()].into_iter().flatten().collect::<Vec<_>>().join("\n\n");
        info.with_server_info(Implementation::new("weir", env!("CARGO_PKG_VERSION"))).with_instructions(instructions)
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        Ok(ListToolsResult::with_all_items(tools::list(&self.turns.conversation).await))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let unknown = || ErrorData::invalid_params("this server has no such tool", None);
        let tool =
            tools::offered(&self.turns.conversation).find(|tool| tool.name() == request.name).ok_or_else(unknown)?;
        // It holds only the latest, so a client that reads slowly builds no queue.
        let (progress, latest) = watch::channel(String::new());
        let calling = async {
            let turn = self.turns.enter().await?;
            let on_progress = |text: &str| drop(progress.send_replace(text.into()));
            let output = tool.call(&turn, request.arguments.unwrap_or_default(), &on_progress).await;
            Ok::<_, Error>((output.unwrap_or_else(Output::error), turn.notices()))
        };
        let (output, notices) = tokio::select! {
            outcome = calling => outcome.unwrap_or_else(|error| (Output::error(error), Vec::new())),
            () = forward_progress(latest, &context) => (Output::error("cancelled"), Vec::new()),
        };
        let notices = notices.into_iter().map(|notice| format!("[weir: {notice}]"));
        let content = [output.text].into_iter().chain(notices).map(ContentBlock::text).collect();
        Ok(if output.failed { CallToolResult::error(content) } else { CallToolResult::success(content) }.into())
    }

    async fn list_prompts(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListPromptsResult, ErrorData> {
        let argument = PromptArgument::new("arguments").with_description("What to apply it to").with_required(false);
        let skills = self.turns.conversation.state.skills.0.iter();
        let prompts =
            skills.map(|skill| Prompt::new(&skill.name, Some(&skill.description), Some(vec![argument.clone()])));
        Ok(ListPromptsResult::with_all_items(prompts.collect()))
    }

    async fn get_prompt(
        &self,
        request: GetPromptRequestParams,
        _: RequestContext<RoleServer>,
    ) -> Result<GetPromptResponse, ErrorData> {
        let arguments = request.arguments.unwrap_or_default();
        let rendering = async {
            let given = optional_string(&arguments, "arguments")?.unwrap_or_default();
            self.turns.enter().await?.render_skill(&request.name, given).await
        };
        match rendering.await {
            Ok(text) => Ok(GetPromptResult::new(vec![PromptMessage::new_text(Role::User, text)]).into()),
            Err(error @ (Error::NoSkill(_) | Error::Arguments(_))) => {
                Err(ErrorData::invalid_params(error.to_string(), None))
            }
            Err(error) => Err(ErrorData::internal_error(error.to_string(), None)),
        }
    }
}

/// Passes progress on, if the client asked for it, until the request is cancelled.
async fn forward_progress(mut latest: watch::Receiver<String>, context: &RequestContext<RoleServer>) {
    let reporting = async {
        let mut count = 0.0;
        while let (Some(token), Ok(())) = (context.meta.get_progress_token(), latest.changed().await) {
            count += 1.0;
            let message = latest.borrow_and_update().clone();
            let _ =
                context.peer.notify_progress(ProgressNotificationParam::new(token, count).with_message(message)).await;
        }
        std::future::pending::<()>().await;
    };
    context.ct.run_until_cancelled(reporting).await;
}
