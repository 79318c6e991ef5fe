//! This module runs one of the model's tool calls.
//!
//! A call goes to a sandbox tool, a discovery tool (which finds further tools) or a tool server (an
//! MCP server of the operator's). Every path to a tool server ends in
//! [`Dispatcher::call_server_tool`], so all get the same limits. A large result is saved to a file,
//! and the model gets a *receipt* that describes the file.

use std::sync::Mutex;

use serde_json::Value;
use weir_backend::{Sandbox, SandboxError};
use weir_limits::delegate::{CALLS_PER_REPLY, INLINE_BYTES};
use weir_limits::{Limits, lock};
use weir_store::{LedgerEntry, LedgerKind};

use super::call_cache::{CallCache, repeat_reason};
use super::result_router::{ResultRouter, RoutedResult};
use super::tool_set::{Discovery, ToolSet};
use crate::error::{Error, ServerError};
use crate::model::ToolCall;
use crate::sandbox_tools::SandboxTools;
use crate::text::{excerpt, truncate};
use crate::tool::{Arguments, Output, ToolSpec, optional_string, required_string};
use crate::turn_context::TurnContext;

/// The executor of one delegation's tool calls. Its calls may run concurrently.
pub(super) struct Dispatcher<'a> {
    context: &'a TurnContext,
    sandbox_tools: SandboxTools<'a>,
    limits: &'a Limits,
    /// The delegation's instruction, which the ledger records as the purpose of each saved file.
    task: &'a str,
    tool_set: ToolSet<'a>,
    router: ResultRouter,
    call_cache: Mutex<CallCache>,
    receipts: &'a Mutex<Vec<LedgerEntry>>,
}

impl<'a> Dispatcher<'a> {
    /// Creates a dispatcher that appends the ledger entry of each file it saves to `receipts`.
    pub(super) fn new(
        context: &'a TurnContext,
        sandbox: &'a dyn Sandbox,
        task: &'a str,
        tool_set: ToolSet<'a>,
        receipts: &'a Mutex<Vec<LedgerEntry>>,
    ) -> Self {
        let limits = context.limits();
        Self {
            context,
            sandbox_tools: SandboxTools { sandbox, limits },
            limits,
            task,
            tool_set,
            router: ResultRouter::default(),
            call_cache: Mutex::default(),
            receipts,
        }
    }

    /// Returns the descriptions of all the tools that the model is shown.
    pub(super) fn specs(&self) -> Vec<ToolSpec> {
        [self.sandbox_tools.specs(), self.tool_set.specs()].concat()
    }

    /// Runs the call at position `index` of its reply.
    ///
    /// A failure that the model can act on is returned as an [`Output`]. [`Error::Arguments`] means
    /// a malformed call, which the model may correct. Any other error ends the delegation.
    pub(super) async fn run(&self, index: usize, call: &ToolCall) -> Result<Output, Error> {
        if let Err(exceeded) = self.limits.check(CALLS_PER_REPLY, index + 1) {
            return Ok(Output::error(format!("not run: {exceeded}")));
        }
        let not_an_object = || {
            Error::Arguments(format!(
                "those for `{}` are not a JSON object",
                excerpt(&call.name, self.limits)
            ))
        };
        let arguments = call.arguments.as_ref().ok_or_else(not_an_object)?;

        let builtin_output = match self.call_builtin(&call.name, arguments).await {
            Ok(output) => output,
            Err(error) if is_recoverable(&error) => Some(Output::error(error)),
            Err(error) => return Err(error),
        };
        if let Some(output) = builtin_output {
            lock(&self.call_cache).reset_hits();
            self.router.count_inline(&output.text);
            return Ok(output);
        }

        if call.name == "call_tool" && self.tool_set.discovery != Discovery::None {
            let name = required_string(arguments, "name")?;
            return self
                .call_server_tool(name, nested_arguments(arguments).ok_or_else(not_an_object)?)
                .await;
        }
        self.call_server_tool(&call.name, arguments.clone()).await
    }

    /// Runs a discovery tool or a sandbox tool, or returns `None` if `name` is neither.
    async fn call_builtin(
        &self,
        name: &str,
        arguments: &Arguments,
    ) -> Result<Option<Output>, Error> {
        let query = || optional_string(arguments, "query").map(Option::unwrap_or_default);
        let text = match (name, self.tool_set.discovery) {
            ("find_tools", Discovery::Search) => self.tool_set.find_tools(query()?),
            ("find_skills", Discovery::Skills) => self.tool_set.find_skills(query()?),
            ("load_skill", Discovery::Skills) => {
                self.load_skill(required_string(arguments, "name")?).await?
            }
            _ => return self.sandbox_tools.call(name, arguments).await,
        };
        Ok(Some(Output::ok(truncate(
            &text,
            self.limits.size(INLINE_BYTES),
        ))))
    }

    /// Unlocks a skill's tools, copies its scripts into the sandbox, and returns its instructions.
    async fn load_skill(&self, name: &str) -> Result<String, Error> {
        let skill = self.context.state.skills.get(name)?;
        let no_arguments = "";
        let mut paragraphs = vec![skill.render(no_arguments), self.tool_set.unlock(skill)];
        if skill.has_scripts() {
            skill.install(self.sandbox_tools.sandbox).await?;
            paragraphs.push(format!("Its files are at {}.", skill.directory()));
        }
        Ok(paragraphs.join("\n\n"))
    }

    async fn call_server_tool(
        &self,
        name: &str,
        mut arguments: Arguments,
    ) -> Result<Output, Error> {
        let tool = match self.tool_set.callable_tool(name) {
            Ok(tool) => tool,
            Err(error) => return Ok(Output::error(error)),
        };
        // A model writes null for an argument that it does not supply, and some servers reject that
        // every time.
        arguments.retain(|_, value| !value.is_null());
        let cache_key = CallCache::key(&tool.spec.name, &arguments);
        if let Some(output) = lock(&self.call_cache).get(&cache_key, self.limits) {
            return Ok(output);
        }

        let result = tool.call(arguments).await;
        let cache_reason = repeat_reason(&result);
        let output = match result {
            Ok(output) if output.failed => {
                let text = truncate(&output.text, self.limits.size(INLINE_BYTES));
                self.router.count_inline(&text);
                Output::error(text)
            }
            Ok(output) => self.route_result(&tool.spec.name, output.text).await?,
            Err(cause) => {
                // A JSON-RPC error concerns only this call. Any other error concerns the server, so
                // the caller is told too.
                let concerns_server = !matches!(cause, ServerError::Rpc { .. });
                let error = Error::Server {
                    name: tool.server_name().into(),
                    cause,
                };
                if concerns_server {
                    self.context.notify(error.to_string());
                }
                Output::error(error)
            }
        };

        if let Some(reason) = cache_reason {
            lock(&self.call_cache).insert(cache_key, reason, &output);
        }
        Ok(output)
    }

    /// Returns a tool's result itself, or a receipt if the result is saved to a file.
    ///
    /// A saved file is in the ledger before the model sees its receipt, so later delegations learn
    /// of it whatever happens next.
    async fn route_result(&self, tool: &str, text: String) -> Result<Output, Error> {
        let sandbox = self.sandbox_tools.sandbox;
        let receipt = match self.router.route(tool, text, sandbox, self.limits).await {
            RoutedResult::Inline(text) => return Ok(Output::ok(text)),
            RoutedResult::Saved(receipt) => receipt,
        };

        let qualifier = if receipt.incomplete.is_some() {
            "the first "
        } else {
            ""
        };
        let detail = format!(
            "{qualifier}{}, for: {}",
            excerpt(&receipt.summary(), self.limits),
            self.task
        );
        let entry = self
            .context
            .append_to_ledger(LedgerKind::Receipt, sandbox.id(), &receipt.saved_to, detail)
            .await?;
        lock(self.receipts).push(entry);
        Ok(Output::ok(
            serde_json::to_string(&receipt).unwrap_or(receipt.saved_to),
        ))
    }
}

/// Returns whether a built-in tool's error is the model's to deal with, so that the delegation can
/// continue.
fn is_recoverable(error: &Error) -> bool {
    matches!(
        error,
        Error::NoSkill(_) | Error::Sandbox(SandboxError::Exceeded { .. } | SandboxError::Failed(_))
    )
}

/// Returns the `arguments` field of a `call_tool` call, or `None` if it is malformed. Models send
/// either an object or a string of JSON.
fn nested_arguments(arguments: &Arguments) -> Option<Arguments> {
    match arguments.get("arguments") {
        None | Some(Value::Null) => Some(Arguments::new()),
        Some(Value::String(json)) => serde_json::from_str(json).ok(),
        Some(other) => other.as_object().cloned(),
    }
}
