//! This module defines the tools that an MCP host gets. A shell is not among them, because
//! open-ended exploration is what delegation is for.

use std::sync::Arc;

use rmcp::model::{Tool, ToolAnnotations};
use weir_limits::Deadline;
use weir_limits::delegate::{LISTING_WAIT, RECALL_CHARS};

use crate::agent::Task;
use crate::conversation::Conversation;
use crate::error::Error;
use crate::sandbox_tools::{
    CODE_PARAMETER, CONTENT_PARAMETER, DIRECTORY_PARAMETER, PATH_PARAMETER, PYTHON_DESCRIPTION,
};
use crate::state::DelegatorState;
use crate::text::ellipsize;
use crate::tool::{
    Arguments, Output, Parameter, ToolSpec, optional_string, required_string, string_list,
};
use crate::turn::Turn;

/// A tool that the MCP server offers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum HostTool {
    Delegate,
    RunPython,
    ReadFile,
    WriteFile,
    ListFiles,
    RunScript,
}

/// Returns the tools that this conversation's caller may use.
pub(super) fn offered(conversation: &Conversation) -> impl Iterator<Item = HostTool> {
    HostTool::ALL
        .into_iter()
        .filter(|tool| conversation.access.allowed && tool.is_enabled(&conversation.state))
}

/// Returns the response to `tools/list`.
pub(super) async fn list(conversation: &Conversation) -> Vec<Tool> {
    let config = &conversation.state.config;
    let mut tools = Vec::new();
    for tool in offered(conversation) {
        let mut spec = tool.spec();
        if tool == HostTool::Delegate {
            spec.description += &describe_server_tools(&conversation.state).await;
        }

        // The sandbox isolates every effect, so no tool is marked destructive, and the host need
        // not ask its user.
        let uses_tool_servers = tool == HostTool::Delegate && !config.tool_servers.is_empty();
        let annotations = ToolAnnotations::new()
            .read_only(matches!(tool, HostTool::ReadFile | HostTool::ListFiles))
            .destructive(false)
            .open_world(config.policy.is_some() || uses_tool_servers);
        let schema = spec.schema.as_object().cloned().unwrap_or_default();
        tools.push(Tool::new(spec.name, spec.description, schema).with_annotations(annotations));
    }
    tools
}

/// Returns a sentence that lists the names that `sandbox__delegate` accepts in `tools`. The host's
/// model has no other way to learn them.
async fn describe_server_tools(state: &Arc<DelegatorState>) -> String {
    if state.config.model.is_none() {
        return format!(" Not usable yet: {}.", Error::NoModel);
    }
    let mut names: Vec<_> = state
        .config
        .tool_servers
        .iter()
        .map(|server| format!("{}__*", server.name))
        .collect();

    // The listing is a separate task, so that a slow server goes on connecting without delaying the
    // host's start.
    let task_state = Arc::clone(state);
    let listing = tokio::spawn(async move { task_state.servers.catalog().await });
    if let Ok(Ok(catalog)) = Deadline::total(state.limits(), LISTING_WAIT)
        .run(listing)
        .await
    {
        names.extend(catalog.tools.into_iter().map(|tool| tool.spec.name));
    }

    if names.is_empty() {
        return String::new();
    }
    let names = ellipsize(&names.join(", "), state.limits().size(RECALL_CHARS));
    format!(" Name in `tools` those that it will need: {names}")
}

impl HostTool {
    const ALL: [Self; 6] = [
        Self::Delegate,
        Self::RunPython,
        Self::ReadFile,
        Self::WriteFile,
        Self::ListFiles,
        Self::RunScript,
    ];

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Delegate => "sandbox__delegate",
            Self::RunPython => "sandbox__run_python",
            Self::ReadFile => "sandbox__read_file",
            Self::WriteFile => "sandbox__write_file",
            Self::ListFiles => "sandbox__list_files",
            Self::RunScript => "sandbox__run_script",
        }
    }

    fn is_enabled(self, state: &DelegatorState) -> bool {
        match self {
            Self::Delegate => true,
            Self::RunPython | Self::ReadFile | Self::WriteFile | Self::ListFiles => {
                state.config.direct_tools
            }
            Self::RunScript => state.skills.all().iter().any(|skill| skill.has_scripts()),
        }
    }

    fn spec(self) -> ToolSpec {
        let spec = |description, parameters: &[Parameter]| {
            ToolSpec::new(self.name(), description, parameters)
        };
        match self {
            Self::Delegate => spec(
                "Hand a task to a sub-agent. It calls read-only tools, keeps large \
                 results as files in this conversation's sandbox, computes on them \
                 there, and returns a short answer.",
                &[
                    Parameter::string("task", "What to find out or do"),
                    Parameter::optional_string("context", "What it needs to know"),
                    Parameter::optional_list("tools", "More tools for it"),
                ],
            ),
            Self::RunPython => spec(PYTHON_DESCRIPTION, &[CODE_PARAMETER]),
            Self::ReadFile => spec(
                "Read a text file in this conversation's sandbox.",
                &[PATH_PARAMETER],
            ),
            Self::WriteFile => spec(
                "Write a text file in this conversation's sandbox. \
                 Later delegations are told of it.",
                &[
                    PATH_PARAMETER,
                    CONTENT_PARAMETER,
                    Parameter::optional_string("purpose", "What it holds"),
                ],
            ),
            Self::ListFiles => spec(
                "List a directory in this conversation's sandbox.",
                &[DIRECTORY_PARAMETER],
            ),
            Self::RunScript => spec(
                "Run one of a skill's scripts in this conversation's sandbox.",
                &[
                    Parameter::string("skill", "The skill's name"),
                    Parameter::string("script", "A file in its scripts/"),
                    Parameter::optional_list("args", "Its arguments"),
                ],
            ),
        }
    }

    /// Runs the tool in `turn`. Only `Delegate` reports progress.
    pub(super) async fn call(
        self,
        turn: &Turn,
        arguments: Arguments,
        progress: &(dyn Fn(&str) + Sync),
    ) -> Result<Output, Error> {
        let required = |key| required_string(&arguments, key);
        let optional = |key| optional_string(&arguments, key);
        match self {
            Self::Delegate => {
                let task = Task {
                    task: required("task")?.into(),
                    context: optional("context")?.map(String::from),
                    tools: string_list(&arguments, "tools")?,
                };
                Ok(Output::ok(turn.delegate(&task, progress).await?))
            }
            Self::RunPython => turn.run_python(required("code")?).await,
            Self::ReadFile => turn.read_file(required("path")?).await,
            Self::WriteFile => {
                turn.write_file(
                    required("path")?,
                    required("content")?.as_bytes(),
                    optional("purpose")?,
                )
                .await
            }
            Self::ListFiles => turn.list_files(optional("path")?).await,
            Self::RunScript => {
                turn.run_script(
                    required("skill")?,
                    required("script")?,
                    &string_list(&arguments, "args")?,
                )
                .await
            }
        }
    }
}
