//! This module defines [`Turn`], which has everything that a caller can do with a conversation.
//! `turn_context` manages the sandbox behind it.
//!
//! A *turn* is one period of a conversation's use, after which its sandbox is suspended. The
//! conversation's *ledger* records tasks and files for later turns. Other processes may share the
//! sandbox during a turn, and their turns are called *steps*.

use std::sync::Arc;

use weir_backend::{HOME, Sandbox};
use weir_limits::delegate::INLINE_BYTES;
use weir_store::LedgerKind;

use crate::agent::{self, Task};
use crate::error::Error;
use crate::sandbox_tools::{SandboxTools, absolute_path};
use crate::tool::Output;
use crate::turn_context::{ANY_SANDBOX, TurnContext, TurnOutcome};

/// One turn of a conversation. Its calls may run concurrently, and share one sandbox.
///
/// Finish a turn with [`end`](Self::end) or [`fail`](Self::fail). A turn that is dropped is failed
/// in the background, if the runtime lives long enough.
pub struct Turn {
    pub(crate) context: Arc<TurnContext>,
}

impl Turn {
    pub(crate) fn new(context: TurnContext) -> Self {
        Self {
            context: Arc::new(context),
        }
    }

    /// Opens the sandbox now, and returns its id.
    ///
    /// A coordinator calls this before it starts steps in other processes, because they cannot open
    /// the sandbox themselves. An error leaves the turn usable, and need not stop those steps.
    pub async fn open(&self) -> Result<String, Error> {
        Ok(self.context.sandbox().await?.id().into())
    }

    /// Has a sub-agent do `task`, and returns its answer. `progress` is told what the delegation is
    /// waiting for.
    ///
    /// Dropping the future cancels the delegation. However it ends, the sandbox and the ledger keep
    /// the files that it saved.
    pub async fn delegate(
        &self,
        task: &Task,
        progress: &(dyn Fn(&str) + Sync),
    ) -> Result<String, Error> {
        agent::delegate(&self.context, task, progress).await
    }

    /// Runs `code` in the conversation's Python interpreter.
    pub async fn run_python(&self, code: &str) -> Result<Output, Error> {
        let sandbox = self.context.sandbox().await?;
        self.tools(&*sandbox).run_python(code).await
    }

    /// Reads a file in the sandbox, up to `result.inline_bytes`.
    pub async fn read_file(&self, path: &str) -> Result<Output, Error> {
        let sandbox = self.context.sandbox().await?;
        self.tools(&*sandbox)
            .read_file(path, self.context.limits().get(INLINE_BYTES))
            .await
    }

    /// Writes a file in the sandbox, and records it in the ledger with its `purpose`, so that later
    /// delegations know of it.
    pub async fn write_file(
        &self,
        path: &str,
        content: &[u8],
        purpose: Option<&str>,
    ) -> Result<Output, Error> {
        let sandbox = self.context.sandbox().await?;
        let mut output = self.tools(&*sandbox).write_file(path, content).await?;
        if output.failed {
            return Ok(output);
        }

        let path = absolute_path(path);
        let is_under_home = path
            .strip_prefix(HOME)
            .is_some_and(|rest| rest.starts_with('/'));
        if is_under_home {
            let detail = format!(
                "{} bytes; {}",
                content.len(),
                purpose.unwrap_or("written by the caller")
            );
            self.context
                .append_to_ledger(LedgerKind::Receipt, sandbox.id(), &path, detail)
                .await?;
        } else {
            output.text += "\n[only files under /home/user last, \
                            so later delegations are not told of this one]";
        }
        Ok(output)
    }

    /// Lists a directory in the sandbox, or the saved results if `path` is `None`.
    pub async fn list_files(&self, path: Option<&str>) -> Result<Output, Error> {
        let sandbox = self.context.sandbox().await?;
        self.tools(&*sandbox).list_files(path).await
    }

    /// Returns a skill's instructions, and gives the skill's tools to the conversation's later
    /// delegations.
    ///
    /// If the skill has scripts and the caller may use a sandbox, the skill's files are copied
    /// there at once, because the instructions refer to them. Otherwise no sandbox is opened.
    pub async fn render_skill(&self, name: &str, arguments: &str) -> Result<String, Error> {
        let skill = self.context.state.skills.get(name)?;
        let mut text = skill.render(arguments);
        if !self.context.access.allowed {
            return Ok(text);
        }

        if skill.has_scripts() {
            skill.install(&*self.context.sandbox().await?).await?;
            let directory = skill.directory();
            let scripts = skill.scripts().collect::<Vec<_>>().join(", ");
            text += &format!(
                "\n\nThis skill's files are in the sandbox at {directory}. \
                 sandbox__run_script runs: {scripts}"
            );
        }
        for tool in &skill.tools {
            self.context
                .append_to_ledger(LedgerKind::Disclosure, ANY_SANDBOX, tool, name.into())
                .await?;
        }
        Ok(text)
    }

    /// Runs one of a skill's scripts in the sandbox. No shell interprets `arguments`.
    pub async fn run_script(
        &self,
        skill: &str,
        script: &str,
        arguments: &[String],
    ) -> Result<Output, Error> {
        let skill = self.context.state.skills.get(skill)?;
        let command = skill.launch_command(script, arguments)?;
        let sandbox = self.context.sandbox().await?;
        skill.install(&*sandbox).await?;
        self.tools(&*sandbox).run_bash(&command).await
    }

    /// Returns messages for the caller that no result has carried, such as that the sandbox was
    /// replaced or that a tool server is down. Each is returned only once.
    pub fn notices(&self) -> Vec<String> {
        self.context.take_notices()
    }

    /// Ends the turn. If this turn opened the sandbox, it waits for attached steps and then
    /// suspends the sandbox.
    pub async fn end(self) -> Result<(), Error> {
        self.context.finish(TurnOutcome::Succeeded).await
    }

    /// Ends a turn that went wrong. This works like [`end`](Self::end), except that a sandbox that
    /// this turn created is destroyed. One that it resumed is kept.
    pub async fn fail(self) -> Result<(), Error> {
        self.context.finish(TurnOutcome::Failed).await
    }

    fn tools<'a>(&'a self, sandbox: &'a dyn Sandbox) -> SandboxTools<'a> {
        SandboxTools {
            sandbox,
            limits: self.context.limits(),
        }
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        // This has no effect on a turn that has already been finished.
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            let context = Arc::clone(&self.context);
            runtime.spawn(async move { context.finish(TurnOutcome::Failed).await });
        }
    }
}
