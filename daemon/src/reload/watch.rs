//! This module decides when to reload: after a file changes, on SIGHUP, and when a secret's command
//! prints a new value.
//!
//! Files are polled. A changed file has *settled* once it is the same at two polls in a row and
//! nobody has it open for writing. Only then is it read.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use tokio::signal::unix::Signal;
use tokio::sync::Notify;
use weir_credentials::CommandOutputs;
use weir_limits::reload::POLL;

use super::candidate::{Candidate, ConfigParts};
use super::reloader::{POLICY_NOT_RELOADED, Reloader};
use crate::error::DaemonError;
use crate::file_watch::{FileChanges, FileSnapshot};

/// The number of polls for which a settled change waits while other files are still changing, since
/// all of them may be part of one edit.
const MAX_DEFERRED_POLLS: u32 = 5;

/// Reloads the supervisor whenever a watched file has changed and settled, and at each `hangup`. It
/// never returns.
pub(crate) async fn watch(reloader: &Reloader, hangup: Signal) -> ! {
    let watcher = Watcher {
        reloader,
        commands_due: Notify::new(),
        command_output_changed: Notify::new(),
    };
    tokio::select! {
        never = watcher.watch_files(hangup) => never,
        never = watcher.run_secret_commands() => never,
    }
}

/// The state that the file-watching loop and the command-running loop share.
struct Watcher<'a> {
    reloader: &'a Reloader,
    /// Wakes the command loop after a reload.
    commands_due: Notify,
    /// Wakes the file loop when a command has printed a new secret, which takes a reload to apply.
    command_output_changed: Notify,
}

/// The event that woke the file loop.
#[derive(Clone, Copy, PartialEq)]
enum Trigger {
    Timer,
    Hangup,
    CommandOutput,
}

/// The state of the files at one poll.
#[derive(Clone)]
struct PollResult {
    /// The files from which a generation is loaded.
    watched: FileSnapshot,
    /// The files that are only kept read-only in the sandbox.
    protected: FileSnapshot,
}

impl Watcher<'_> {
    async fn watch_files(&self, mut hangup: Signal) -> ! {
        let reloader = self.reloader;
        let watched = reloader.active().attempted_files.clone();
        let mut last_poll = PollResult {
            watched,
            protected: reloader.protected_files.clone(),
        };
        let mut polls_since_change = 0;
        // A reload that was requested but not completed is tried again at the next poll.
        let mut pending_request = None;

        loop {
            let trigger = tokio::select! {
                () = tokio::time::sleep(reloader.limits().time(POLL)) => pending_request.unwrap_or(Trigger::Timer),
                _ = hangup.recv() => Trigger::Hangup,
                () = self.command_output_changed.notified() => pending_request.unwrap_or(Trigger::CommandOutput),
            };
            let is_requested = trigger != Trigger::Timer;
            pending_request = is_requested.then_some(trigger);

            let _reloading = reloader.reload_lock.lock().await;
            let changes = match self.poll(&mut last_poll, trigger).await {
                Ok(changes) => changes,
                Err(error) => {
                    tracing::debug!(%error, "skipped a poll of the configuration files");
                    continue;
                }
            };

            polls_since_change = if changes.settled.is_empty() {
                0
            } else {
                polls_since_change + 1
            };
            let polls_to_defer = if changes.unsettled.is_empty() {
                0
            } else {
                MAX_DEFERRED_POLLS
            };
            let is_due = is_requested || polls_since_change > polls_to_defer;
            if is_due && self.try_reload(&last_poll.watched, &changes).await {
                // Running the commands after a reload that only their own output caused could loop
                // for ever.
                if trigger != Trigger::CommandOutput || !changes.settled.is_empty() {
                    self.commands_due.notify_one();
                }
                polls_since_change = 0;
                pending_request = None;
            }
        }
    }

    /// Stamps the files again, updates `last_poll`, and returns the changes since the last attempt
    /// to reload.
    ///
    /// It also mounts any file that has been replaced read-only in the sandbox again.
    async fn poll(
        &self,
        last_poll: &mut PollResult,
        trigger: Trigger,
    ) -> Result<FileChanges, DaemonError> {
        let attempted_files = self.reloader.active().attempted_files.clone();
        let previous = last_poll.clone();
        let reporter = self.reloader.reporter().clone();

        let polled = self.reloader.run_blocking(move |loader| {
            let current = PollResult {
                watched: attempted_files.retake(),
                protected: previous.protected.retake(),
            };
            if (current.watched != previous.watched || current.protected != previous.protected)
                && let Some(read_only_files) = &loader.context.read_only_files
                && let Err(error) = read_only_files.remount()
            {
                reporter.note(format_args!(
                    "warning: a replaced file is writable inside, though no change to it will \
                     apply: {error}"
                ));
            }
            // SIGHUP does not wait for a file to stay the same for a second poll.
            let previous_poll = if trigger == Trigger::Hangup {
                None
            } else {
                Some(&previous.watched)
            };
            let changes = current
                .watched
                .changes_since(&attempted_files, previous_poll);
            (current, changes)
        });
        let (current, changes) = polled.await?;
        *last_poll = current;
        Ok(changes)
    }

    /// Reloads from the files. Returns false, having changed nothing, if a file changed while it
    /// was being read.
    async fn try_reload(&self, polled_files: &FileSnapshot, changes: &FileChanges) -> bool {
        let reloader = self.reloader;
        let (candidate, errors) = reloader
            .load_best_candidate(changes.unsettled.clone())
            .await;
        if self.changed_since_poll(polled_files, changes).await {
            return false;
        }
        reloader
            .active()
            .attempted_files
            .update(polled_files, &changes.unsettled);

        for error in &errors {
            reloader.reporter().error(error);
        }
        let reused = candidate
            .as_ref()
            .map_or(ConfigParts::ALL, |candidate| candidate.reused);
        if reused.policy {
            reloader.reporter().note(POLICY_NOT_RELOADED);
        }
        if reused.operator_file {
            reloader
                .reporter()
                .note("not reloaded: the last good operator file and profiles stay in force");
        }

        let mut first_error = errors.into_iter().next();
        if let Some(candidate) = candidate
            && self.is_worth_installing(&candidate, &changes.settled)
        {
            let problem = reloader.install(candidate);
            first_error = first_error.or(problem);
            reloader.report_reloaded(first_error.is_none());
            if let Some(membership) = &reloader.active().inputs.membership {
                membership.retry_rejected_revision();
            }
        }
        if let Some(error) = first_error {
            reloader.record_failure(&error);
        }
        true
    }

    /// Returns whether a file that was read may have changed since `polled_files` was taken.
    async fn changed_since_poll(&self, polled_files: &FileSnapshot, changes: &FileChanges) -> bool {
        let mut files_read = self.files_of(ConfigParts::ALL);
        files_read.retain(|file| !changes.unsettled.iter().any(|path| **path == **file));
        let polled_files = polled_files.clone();
        let any_stale = self
            .reloader
            .run_blocking(move |_| files_read.iter().any(|file| polled_files.is_stale(file)));
        any_stale.await.unwrap_or(true)
    }

    /// Returns false if the only change was to a file that did not load, so that the candidate
    /// equals the configuration that is in effect.
    fn is_worth_installing(&self, candidate: &Candidate, changed_files: &[Arc<Path>]) -> bool {
        if candidate.reused == ConfigParts::NONE {
            return true;
        }
        let rejected_files = self.files_of(candidate.reused);
        if changed_files
            .iter()
            .any(|path| !rejected_files.iter().any(|rejected| **rejected == **path))
        {
            return true;
        }

        let loaded = &candidate.loaded;
        let generation = self.reloader.supervisor().generation();
        let active = self.reloader.active();
        loaded.inputs.policy_text != active.inputs.policy_text
            || loaded.inputs.operator_file != active.inputs.operator_file
            || loaded.config.credentials.command_outputs()
                != generation.credentials.command_outputs()
    }

    /// Returns the files that belong to the given parts of the active configuration.
    fn files_of(&self, parts: ConfigParts) -> Vec<PathBuf> {
        let active = self.reloader.active();
        let mut files = Vec::new();
        if parts.policy {
            files.extend(active.inputs.policy_file().map(PathBuf::from));
        }
        if parts.operator_file {
            files.extend(active.inputs.config_file().map(PathBuf::from));
            files.extend(self.reloader.profile_files());
        }
        files
    }

    /// Runs the commands that print secrets, after each reload.
    ///
    /// They may take a minute, so they run outside the reload lock, where they delay no other
    /// change.
    async fn run_secret_commands(&self) -> ! {
        let reloader = self.reloader;
        loop {
            self.commands_due.notified().await;
            let commands = reloader
                .supervisor()
                .generation()
                .credentials
                .commands()
                .to_vec();
            let mut outputs = CommandOutputs::default();
            for command in commands {
                let files = command.referenced_files().to_vec();
                let may_run = reloader.run_blocking(move |loader| {
                    files.iter().all(|file| loader.check_file(file).is_ok())
                });
                // A command that may not run has no output, so its secret is unavailable, and the
                // next reload says why.
                if may_run.await.unwrap_or(false) {
                    outputs.run(&command, reloader.limits()).await;
                }
            }

            let previous_outputs =
                std::mem::replace(&mut reloader.active().command_outputs, outputs.clone());
            if previous_outputs != outputs {
                self.command_output_changed.notify_one();
            }
        }
    }
}
