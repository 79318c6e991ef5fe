//! What a caller can do with a conversation during one turn.

use std::sync::Arc;

use weir_backend::{HOME, Sandbox};
use weir_limits::delegate::INLINE_BYTES;
use weir_store::LedgerKind;

use crate::sandbox_tools::{SandboxTools, absolute_path};
use crate::turn_context::TurnContext;
use crate::{Error, Output, Task, agent};

/// One turn. Its calls may overlap, and share one sandbox. Finish it with [`end`](Self::end) or
/// [`fail`](Self::fail): one that is dropped is failed in the background, if the runtime lasts that long.
pub struct Turn {
    pub(crate) context: Arc<TurnContext>,
}

impl Turn {
    pub(crate) fn new(context: Arc<TurnContext>) -> Self {
        Self { context }
    }

    /// Opens the sandbox now, and gives its id. A coordinator does this before a batch whose steps run in other
    /// processes, since they can't. An error leaves the turn usable, and need not stop the batch.
    pub async fn open(&self) -> Result<String, Error> {
        Ok(self.context.sandbox().await?.id().into())
    }

    /// Has a sub-agent do `task`, and gives its answer. `progress` hears what it is waiting for. Dropping the future
    /// cancels it. However it ends, the sandbox and the ledger keep what it had saved.
    pub async fn delegate(&self, task: &Task, progress: &(dyn Fn(&str) + Sync)) -> Result<String, Error> {
        agent::delegate(&self.context, task, progress).await
    }

    /// Runs `code` in the conversation's interpreter.
    pub async fn run_python(&self, code: &str) -> Result<Output, Error> {
        self.sandbox_tools(&*self.context.sandbox().await?).python(code).await
    }

    /// Reads a file, up to `result.inline_bytes`.
    pub async fn read_file(&self, path: &str) -> Result<Output, Error> {
        let max_bytes = self.context.conversations().limits.get(INLINE_BYTES);
        self.sandbox_tools(&*self.context.sandbox().await?).read(path, max_bytes).await
    }

    /// Writes a file, and records a receipt by which every later delegation finds it.
    pub async fn write_file(&self, path: &str, content: &[u8], purpose: Option<&str>) -> Result<Output, Error> {
        let sandbox = self.context.sandbox().await?;
        let (mut output, path) = (self.sandbox_tools(&*sandbox).write(path, content).await?, absolute_path(path));
        if output.failed {
            return Ok(output);
        }
        if path.strip_prefix(HOME).is_some_and(|rest| rest.starts_with('/')) {
            let detail = format!("{} bytes; {}", content.len(), purpose.unwrap_or("written by the caller"));
            self.context.record(LedgerKind::Receipt, sandbox.id(), &path, detail).await?;
        } else {
            output.text += "\n[only files under /home/user last, so later delegations are not told of this one]";
        }
        Ok(output)
    }

    /// Lists a directory, or else the saved results.
    pub async fn list_files(&self, path: Option<&str>) -> Result<Output, Error> {
        self.sandbox_tools(&*self.context.sandbox().await?).list(path).await
    }

    /// A skill's instructions. Its tools are disclosed to the conversation's later delegations. A sandbox is opened
    /// for its files only if it has scripts and the caller could run them, and then at once, since the instructions
    /// point at those files.
    pub async fn render_skill(&self, name: &str, arguments: &str) -> Result<String, Error> {
        let skill = self.context.state.skills.get(name)?;
        let mut text = skill.render(arguments);
        if !self.context.may_delegate {
            return Ok(text);
        }
        if skill.has_scripts() {
            skill.install(&*self.context.sandbox().await?).await?;
            let (directory, scripts) = (skill.directory(), skill.scripts().collect::<Vec<_>>().join(", "));
            text += &format!(
                "\n\nThis skill's files are in the sandbox at {directory}. sandbox__run_script runs: {scripts}"
            );
        }
        for tool in &skill.tools {
            self.context.record(LedgerKind::Disclosure, "", tool, name.into()).await?;
        }
        Ok(text)
    }

    /// Runs one of a skill's scripts in the sandbox. No shell reads `arguments`.
    pub async fn run_script(&self, skill: &str, script: &str, arguments: &[String]) -> Result<Output, Error> {
        let skill = self.context.state.skills.get(skill)?;
        let (line, sandbox) = (skill.launch_command(script, arguments)?, self.context.sandbox().await?);
        skill.install(&*sandbox).await?;
        self.sandbox_tools(&*sandbox).bash(&line).await
    }

    /// What the caller should know and no result has said, such as that the sandbox was replaced or that a tool
    /// server is down. Each is given once.
    pub fn notices(&self) -> Vec<String> {
        self.context.take_notices()
    }

    /// Waits for attached steps, and suspends the sandbox if this turn opened it.
    pub async fn end(self) -> Result<(), Error> {
        self.context.finish(false).await
    }

    /// As [`end`](Self::end), for a turn that went wrong: a sandbox that it created is destroyed, and one that it
    /// resumed is kept.
    pub async fn fail(self) -> Result<(), Error> {
        self.context.finish(true).await
    }

    fn sandbox_tools<'a>(&'a self, sandbox: &'a dyn Sandbox) -> SandboxTools<'a> {
        SandboxTools { sandbox, limits: &self.context.conversations().limits }
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            let context = self.context.clone();
            runtime.spawn(async move { context.finish(true).await });
        }
    }
}
