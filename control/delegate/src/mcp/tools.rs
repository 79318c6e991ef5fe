//! The tools that an MCP host gets. The shell is not among them: exploring is what delegation is for.

use rmcp::model::{Tool, ToolAnnotations};
use serde_json::Value;
use weir_limits::Deadline;
use weir_limits::delegate::{LISTING_WAIT, RECALL_CHARS};

use crate::model::{Arguments, ToolSpec};
use crate::sandbox_tools::{PYTHON_DESCRIPTION, optional_string, required_string};
use crate::text::ellipsize;
use crate::{Conversation, Error, Output, Task, Turn};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum HostTool {
    Delegate,
    Python,
    Read,
    Write,
    List,
    Script,
}

pub(super) fn offered(conversation: &Conversation) -> impl Iterator<Item = HostTool> {
    use HostTool::*;
    let state = &conversation.state;
    [Delegate, Python, Read, Write, List, Script].into_iter().filter(|tool| {
        conversation.may_delegate
            && match tool {
                Delegate => true,
                Python | Read | Write | List => state.config.direct_tools,
                Script => state.skills.0.iter().any(|skill| skill.has_scripts()),
            }
    })
}

pub(super) async fn list(conversation: &Conversation) -> Vec<Tool> {
    let mut tools = Vec::new();
    for tool in offered(conversation) {
        let mut spec = tool.spec();
        if tool == HostTool::Delegate {
            spec.description += &describe_nameable_tools(conversation).await;
        }
        // Isolation is the control, so a host has nothing to ask its user about.
        let hints =
            ToolAnnotations::new().read_only(matches!(tool, HostTool::Read | HostTool::List)).destructive(false);
        let config = &conversation.state.config;
        let open_world = config.policy.is_some() || (tool == HostTool::Delegate && !config.tool_servers.is_empty());
        let schema = spec.schema.as_object().cloned().unwrap_or_default();
        tools.push(Tool::new(spec.name, spec.description, schema).with_annotations(hints.open_world(open_world)));
    }
    tools
}

/// The names that `tools` can take, which the host's model has no other way to learn. A slow server goes on
/// connecting, and does not hold up the host's start.
async fn describe_nameable_tools(conversation: &Conversation) -> String {
    let (state, limits) = (conversation.state.clone(), &conversation.state.conversations.limits);
    if state.config.model.is_none() {
        return format!(" Not usable yet: {}.", Error::NoModel);
    }
    let mut names: Vec<_> = state.config.tool_servers.iter().map(|server| format!("{}__*", server.name)).collect();
    let listing = tokio::spawn(async move { state.servers.catalog().await });
    if let Ok(Ok(catalogue)) = Deadline::total(limits, LISTING_WAIT).run(listing).await {
        names.extend(catalogue.tools.into_iter().map(|tool| tool.spec.name));
    }
    if names.is_empty() {
        return String::new();
    }
    format!(" Name in `tools` those that it will need: {}", ellipsize(&names.join(", "), limits.size(RECALL_CHARS)))
}

impl HostTool {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Delegate => "sandbox__delegate",
            Self::Python => "sandbox__run_python",
            Self::Read => "sandbox__read_file",
            Self::Write => "sandbox__write_file",
            Self::List => "sandbox__list_files",
            Self::Script => "sandbox__run_script",
        }
    }

    fn spec(self) -> ToolSpec {
        let path = ("path", "Absolute, or from /home/user");
        let (description, parameters): (_, &[_]) = match self {
            Self::Delegate => (
                "Hand a task to a sub-agent. It calls read-only tools, keeps large results as files in this \
                 conversation's sandbox, computes on them there, and returns a short answer.",
                &[
                    ("task", "What to find out or do"),
                    ("?context", "What it needs to know"),
                    ("?tools[]", "More tools for it"),
                ],
            ),
            Self::Python => (PYTHON_DESCRIPTION, &[("code", "The code")]),
            Self::Read => ("Read a text file in this conversation's sandbox.", &[path]),
            Self::Write => (
                "Write a text file in this conversation's sandbox. Later delegations are told of it.",
                &[path, ("content", "The whole text"), ("?purpose", "What it holds")],
            ),
            Self::List => {
                ("List a directory in this conversation's sandbox.", &[("?path", "The saved results, if left out")])
            }
            Self::Script => (
                "Run one of a skill's scripts in this conversation's sandbox.",
                &[("skill", "The skill's name"), ("script", "A file in its scripts/"), ("?args[]", "Its arguments")],
            ),
        };
        ToolSpec::new(self.name(), description, parameters)
    }

    pub(super) async fn call(
        self,
        turn: &Turn,
        arguments: Arguments,
        progress: &(dyn Fn(&str) + Sync),
    ) -> Result<Output, Error> {
        let (text, maybe) = (|key| required_string(&arguments, key), |key| optional_string(&arguments, key));
        match self {
            Self::Delegate => {
                let (task, context) = (text("task")?.into(), maybe("context")?.map(Into::into));
                turn.delegate(&Task { task, context, tools: string_list(&arguments, "tools")? }, progress)
                    .await
                    .map(Output::ok)
            }
            Self::Python => turn.run_python(text("code")?).await,
            Self::Read => turn.read_file(text("path")?).await,
            Self::Write => turn.write_file(text("path")?, text("content")?.as_bytes(), maybe("purpose")?).await,
            Self::List => turn.list_files(maybe("path")?).await,
            Self::Script => turn.run_script(text("skill")?, text("script")?, &string_list(&arguments, "args")?).await,
        }
    }
}

fn string_list(arguments: &Arguments, key: &str) -> Result<Vec<String>, Error> {
    let list = serde_json::from_value::<Option<Vec<String>>>(arguments.get(key).cloned().unwrap_or(Value::Null));
    list.map(Option::unwrap_or_default).map_err(|_| Error::Arguments(format!("`{key}` must be a list of strings")))
}
