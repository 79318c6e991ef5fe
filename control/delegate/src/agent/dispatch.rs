//! Running one of the model's calls. Every way to a server's tool ends in [`Dispatcher::invoke`], so all get the same
//! bounds and receipts.

use std::sync::Mutex;

use serde_json::Value;
use weir_backend::Sandbox;
use weir_limits::Limits;
use weir_limits::delegate::{CALLS_PER_REPLY, INLINE_BYTES};
use weir_limits::lock;
use weir_store::{LedgerEntry, LedgerKind};

use crate::agent::call_cache::{CallCache, repeat_reason};
use crate::agent::result_router::{ResultRouter, RoutedResult};
use crate::agent::tool_set::{Discovery, ToolSet};
use crate::model::{Arguments, ToolCall, ToolSpec};
use crate::sandbox_tools::{SandboxTools, optional_string, required_string};
use crate::text::{excerpt, truncate_with_note};
use crate::turn_context::TurnContext;
use crate::{Error, Output, ServerError};

pub(super) struct Dispatcher<'a> {
    context: &'a TurnContext,
    sandbox_tools: SandboxTools<'a>,
    limits: &'a Limits,
    task: &'a str,
    tool_set: ToolSet<'a>,
    router: ResultRouter,
    call_cache: Mutex<CallCache>,
    receipts: &'a Mutex<Vec<LedgerEntry>>,
}

impl<'a> Dispatcher<'a> {
    pub(super) fn new(
        context: &'a TurnContext,
        sandbox: &'a dyn Sandbox,
        task: &'a str,
        tool_set: ToolSet<'a>,
        receipts: &'a Mutex<Vec<LedgerEntry>>,
    ) -> Self {
        let limits = &context.conversations().limits;
        let (sandbox_tools, router, call_cache) =
            (SandboxTools { sandbox, limits }, ResultRouter::default(), Mutex::default());
        Self { context, sandbox_tools, limits, task, tool_set, router, call_cache, receipts }
    }

    pub(super) fn specs(&self) -> Vec<ToolSpec> {
        [self.sandbox_tools.specs(), self.tool_set.specs()].concat()
    }

    /// Whatever the model can act on is an [`Output`]. [`SandboxError::Arguments`] is a malformed call, which it may mend,
    /// and any other error ends the delegation.
    pub(super) async fn run(&self, index: usize, call: &ToolCall) -> Result<Output, Error> {
        if let Err(limit) = self.limits.check(CALLS_PER_REPLY, index + 1) {
            return Ok(Output::error(format!("not run: {limit}")));
        }
        let unreadable =
            || Error::Arguments(format!("those for `{}` are not a JSON object", excerpt(&call.name, self.limits)));
        let arguments = call.arguments.as_ref().ok_or_else(unreadable)?;
        let own = match self.call_builtin(&call.name, arguments).await {
            Ok(own) => own,
            Err(
                error @ (Error::NoSkill(_)
                | Error::Sandbox(
                    weir_backend::SandboxError::Exceeded { .. } | weir_backend::SandboxError::Failed(_),
                )),
            ) => Some(Output::error(error)),
            Err(error) => return Err(error),
        };
        if let Some(output) = own {
            lock(&self.call_cache).reset_hits();
            self.router.count_inline(&output.text);
            return Ok(output);
        }
        if call.name != "call_tool" || self.tool_set.discovery == Discovery::None {
            return self.invoke(&call.name, arguments.clone()).await;
        }
        let inner = match arguments.get("arguments") {
            None | Some(Value::Null) => Some(Arguments::new()),
            Some(Value::String(text)) => serde_json::from_str(text).ok(),
            Some(other) => other.as_object().cloned(),
        };
        self.invoke(required_string(arguments, "name")?, inner.ok_or_else(unreadable)?).await
    }

    /// The sandbox's tools and those for discovery.
    async fn call_builtin(&self, name: &str, arguments: &Arguments) -> Result<Option<Output>, Error> {
        let query = || optional_string(arguments, "query").map(Option::unwrap_or_default);
        let text = match (name, self.tool_set.discovery) {
            ("find_tools", Discovery::Search) => self.tool_set.find_tools(query()?),
            ("find_skills", Discovery::Skills) => self.tool_set.find_skills(query()?),
            ("load_skill", Discovery::Skills) => self.load_skill(required_string(arguments, "name")?).await?,
            _ => return self.sandbox_tools.call(name, arguments).await,
        };
        Ok(Some(Output::ok(truncate_with_note(&text, self.limits.size(INLINE_BYTES), 0))))
    }

    async fn load_skill(&self, name: &str) -> Result<String, Error> {
        let skill = self.context.state.skills.get(name)?;
        let mut parts = vec![skill.render(""), self.tool_set.unlock(skill)];
        if skill.has_scripts() {
            skill.install(self.sandbox_tools.sandbox).await?;
            parts.push(format!("Its files are at {}.", skill.directory()));
        }
        Ok(parts.join("\n\n"))
    }

    async fn invoke(&self, name: &str, mut arguments: Arguments) -> Result<Output, Error> {
        let tool = match self.tool_set.tool(name) {
            Ok(tool) => tool,
            Err(reason) => return Ok(Output::error(reason)),
        };
        // A model writes null for what it does not supply, and a server may refuse that however often it is sent.
        arguments.retain(|_, value| !value.is_null());
        let mut canonical = Value::Object(arguments.clone());
        canonical.sort_all_objects();
        let call = format!("{} {canonical}", tool.spec.name);
        if let Some(answer) = lock(&self.call_cache).get(&call, self.limits) {
            return Ok(answer);
        }
        let outcome = tool.call(arguments).await;
        let settled = repeat_reason(&outcome);
        let output = match outcome {
            Ok(output) if output.failed => {
                let text = truncate_with_note(&output.text, self.limits.size(INLINE_BYTES), 0);
                self.router.count_inline(&text);
                Output::error(text)
            }
            Ok(output) => self.route_result(&tool.spec.name, output.text).await?,
            Err(cause) => {
                let about_the_call = matches!(cause, ServerError::Rpc { .. });
                let error = Error::Server { name: tool.server().into(), cause };
                if !about_the_call {
                    self.context.notify(error.to_string());
                }
                Output::error(error)
            }
        };
        if let Some(reason) = settled {
            lock(&self.call_cache).insert(call, reason, &output);
        }
        Ok(output)
    }

    /// A receipt is in the ledger before the model sees it, so it survives whatever happens next.
    async fn route_result(&self, tool: &str, text: String) -> Result<Output, Error> {
        let receipt = match self.router.route(tool, text, self.sandbox_tools.sandbox, self.limits).await {
            RoutedResult::Inline(text) => return Ok(Output::ok(text)),
            RoutedResult::Saved(receipt) => receipt,
        };
        let part = if receipt.incomplete.is_some() { "the first " } else { "" };
        let detail = format!("{part}{}, for: {}", excerpt(&receipt.summary(), self.limits), self.task);
        let entry = self
            .context
            .record(LedgerKind::Receipt, self.sandbox_tools.sandbox.id(), &receipt.saved_to, detail)
            .await?;
        lock(self.receipts).push(entry);
        Ok(Output::ok(serde_json::to_string(&receipt).unwrap_or(receipt.saved_to)))
    }
}
