//! Running one of the model's calls. Every way to a server's tool ends in [`Dispatcher::invoke`], so all get the same
//! bounds and receipts.

use std::sync::Mutex;

use serde_json::Value;
use weir_backend::Backend;
use weir_limits::Limits;
use weir_limits::delegate::{CALLS_PER_REPLY, INLINE_BYTES};
use weir_limits::lock;
use weir_store::{Entry, Kind};

use crate::model::{Arguments, Call, ToolSpec};
use crate::reach::{Discovery, Reach};
use crate::repeats::{Repeats, settled};
use crate::results::{Routed, Router};
use crate::session::Session;
use crate::text::{cut, excerpt};
use crate::workbench::{Workbench, optional, required};
use crate::{Error, Output, ServerError};

pub(super) struct Dispatcher<'a> {
    session: &'a Session,
    bench: Workbench<'a>,
    limits: &'a Limits,
    task: &'a str,
    reach: Reach<'a>,
    router: Router,
    repeats: Mutex<Repeats>,
    receipts: &'a Mutex<Vec<Entry>>,
}

impl<'a> Dispatcher<'a> {
    pub(super) fn new(
        session: &'a Session,
        sandbox: &'a dyn Backend,
        task: &'a str,
        reach: Reach<'a>,
        receipts: &'a Mutex<Vec<Entry>>,
    ) -> Self {
        let limits = &session.threads().limits;
        let (bench, router, repeats) = (Workbench { sandbox, limits }, Router::default(), Mutex::default());
        Self { session, bench, limits, task, reach, router, repeats, receipts }
    }

    pub(super) fn specs(&self) -> Vec<ToolSpec> {
        [self.bench.specs(), self.reach.specs()].concat()
    }

    /// Whatever the model can act on is an [`Output`]. [`Error::Arguments`] is a malformed call, which it may mend,
    /// and any other error ends the delegation.
    pub(super) async fn run(&self, place: usize, call: &Call) -> Result<Output, Error> {
        if let Err(limit) = self.limits.check(CALLS_PER_REPLY, place + 1) {
            return Ok(Output::error(format!("not run: {limit}")));
        }
        let unreadable =
            || Error::Arguments(format!("those for `{}` are not a JSON object", excerpt(&call.name, self.limits)));
        let arguments = call.arguments.as_ref().ok_or_else(unreadable)?;
        let own = match self.own(&call.name, arguments).await {
            Ok(own) => own,
            Err(
                error @ (Error::NoSkill(_)
                | Error::Sandbox(weir_backend::Error::Exceeded { .. } | weir_backend::Error::Failed(_))),
            ) => Some(Output::error(error)),
            Err(error) => return Err(error),
        };
        if let Some(output) = own {
            lock(&self.repeats).moved_on();
            self.router.spend(&output.text);
            return Ok(output);
        }
        if call.name != "call_tool" || self.reach.discovery == Discovery::None {
            return self.invoke(&call.name, arguments.clone()).await;
        }
        let inner = match arguments.get("arguments") {
            None | Some(Value::Null) => Some(Arguments::new()),
            Some(Value::String(text)) => serde_json::from_str(text).ok(),
            Some(other) => other.as_object().cloned(),
        };
        self.invoke(required(arguments, "name")?, inner.ok_or_else(unreadable)?).await
    }

    /// The sandbox's tools and those for discovery.
    async fn own(&self, name: &str, arguments: &Arguments) -> Result<Option<Output>, Error> {
        let query = || optional(arguments, "query").map(Option::unwrap_or_default);
        let text = match (name, self.reach.discovery) {
            ("find_tools", Discovery::Search) => self.reach.find_tools(query()?),
            ("find_skills", Discovery::Skills) => self.reach.find_skills(query()?),
            ("load_skill", Discovery::Skills) => self.load_skill(required(arguments, "name")?).await?,
            _ => return self.bench.call(name, arguments).await,
        };
        Ok(Some(Output::ok(cut(&text, self.limits.size(INLINE_BYTES), 0))))
    }

    async fn load_skill(&self, name: &str) -> Result<String, Error> {
        let skill = self.session.shared.skills.get(name)?;
        let mut parts = vec![skill.render(""), self.reach.unlock(skill)];
        if skill.has_scripts() {
            skill.materialise(self.bench.sandbox).await?;
            parts.push(format!("Its files are at {}.", skill.directory()));
        }
        Ok(parts.join("\n\n"))
    }

    async fn invoke(&self, name: &str, mut arguments: Arguments) -> Result<Output, Error> {
        let tool = match self.reach.tool(name) {
            Ok(tool) => tool,
            Err(why) => return Ok(Output::error(why)),
        };
        // A model writes null for what it does not supply, and a server may refuse that however often it is sent.
        arguments.retain(|_, value| !value.is_null());
        let mut canonical = Value::Object(arguments.clone());
        canonical.sort_all_objects();
        let call = format!("{} {canonical}", tool.spec.name);
        if let Some(answer) = lock(&self.repeats).answer(&call, self.limits) {
            return Ok(answer);
        }
        let outcome = tool.call(arguments).await;
        let settled = settled(&outcome);
        let output = match outcome {
            Ok(output) if output.failed => {
                let text = cut(&output.text, self.limits.size(INLINE_BYTES), 0);
                self.router.spend(&text);
                Output::error(text)
            }
            Ok(output) => self.deliver(&tool.spec.name, output.text).await?,
            Err(cause) => {
                let about_the_call = matches!(cause, ServerError::Rpc { .. });
                let error = Error::Server { name: tool.server().into(), cause };
                if !about_the_call {
                    self.session.notify(error.to_string());
                }
                Output::error(error)
            }
        };
        if let Some(why) = settled {
            lock(&self.repeats).settle(call, why, &output);
        }
        Ok(output)
    }

    /// A receipt is in the ledger before the model sees it, so it survives whatever happens next.
    async fn deliver(&self, tool: &str, text: String) -> Result<Output, Error> {
        let receipt = match self.router.route(tool, text, self.bench.sandbox, self.limits).await {
            Routed::Inline(text) => return Ok(Output::ok(text)),
            Routed::Saved(receipt) => receipt,
        };
        let part = if receipt.incomplete.is_some() { "the first " } else { "" };
        let detail = format!("{part}{}, for: {}", excerpt(&receipt.summary(), self.limits), self.task);
        let entry = self.session.record(Kind::Receipt, self.bench.sandbox.id(), &receipt.saved_to, detail).await?;
        lock(self.receipts).push(entry);
        Ok(Output::ok(serde_json::to_string(&receipt).unwrap_or(receipt.saved_to)))
    }
}
