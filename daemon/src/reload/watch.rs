//! When to reload: after a file has changed, at SIGHUP, and after a secret's command has printed something new.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use tokio::signal::unix::Signal;
use weir_credentials::CommandOutputs;
use weir_limits::reload::POLL;
use weir_sandbox::ReadOnlyFiles;

use super::candidate::{Candidate, Kept};
use super::{Reloader, Shared};
use crate::supervisor::stamps::{Changes, Stamps};
use crate::{note, trusted};

/// For how many looks a change waits for other files that are still changing, since they may be one edit.
const PATIENCE: u32 = 5;

#[derive(Clone, Copy, PartialEq)]
enum Trigger {
    Poll,
    Hangup,
    NewOutputs,
}

/// The files at one look.
#[derive(Clone, Default)]
struct Look {
    watched: Stamps,
    /// Files that are kept read-only inside, and that no generation is made from.
    protected: Stamps,
}

impl Reloader {
    /// Reloads whenever a file has changed and come to rest, and at each `hangup`.
    pub(crate) async fn watch(&self, hangup: Signal) -> ! {
        tokio::select! {
            never = self.watch_files(hangup) => never,
            never = self.run_commands() => never,
        }
    }

    async fn watch_files(&self, mut hangup: Signal) -> ! {
        let mut before = Look { watched: self.in_force().tried.clone(), protected: self.0.protected.clone() };
        let (mut waited, mut is_owed) = (0, None);
        loop {
            let trigger = tokio::select! {
                () = tokio::time::sleep(self.0.limits.time(POLL)) => is_owed.unwrap_or(Trigger::Poll),
                _ = hangup.recv() => Trigger::Hangup,
                () = self.0.new_outputs.notified() => is_owed.unwrap_or(Trigger::NewOutputs),
            };
            // A reload that was asked for is made at the next look, if this one comes to nothing.
            is_owed = Some(trigger).filter(|trigger| *trigger != Trigger::Poll);
            let _turn = self.0.turn.lock().await;
            let (tried, earlier) = (self.in_force().tried.clone(), before.clone());
            let look = self.off_reactor(move |shared| Ok(shared.look(&tried, &earlier, trigger)));
            let Ok((now, changes)) = look.await else { continue };
            before = now;

            waited = if changes.settled.is_empty() { 0 } else { waited + 1 };
            let is_due = waited > if changes.unsettled.is_empty() { 0 } else { PATIENCE };
            if (is_due || trigger != Trigger::Poll) && self.reload(&before.watched, &changes).await {
                if trigger != Trigger::NewOutputs || !changes.settled.is_empty() {
                    self.0.commands_due.notify_one();
                }
                (waited, is_owed) = (0, None);
            }
        }
    }

    /// Gives false, having changed nothing, if a part changed while it was being read.
    async fn reload(&self, now: &Stamps, changes: &Changes) -> bool {
        let (candidate, refusals) = self.best_candidate(changes.unsettled.clone()).await;
        let mut parts = self.files_of(Kept { policy: true, operator_file: true });
        parts.retain(|part| !changes.unsettled.iter().any(|path| **path == **part));
        let stamps = now.clone();
        let was_stale = self.off_reactor(move |_| Ok(parts.iter().any(|part| stamps.is_stale(part))));
        if was_stale.await.unwrap_or(true) {
            return false;
        }

        self.in_force().tried.update(now, &changes.unsettled);
        refusals.iter().for_each(|refusal| refusal.report());
        let kept = candidate.as_ref().map_or(Kept { policy: true, operator_file: true }, |candidate| candidate.kept);
        if kept.policy {
            note("not reloaded: the last good policy stays in force");
        }
        if kept.operator_file {
            note("not reloaded: the last good operator file and profiles stay in force");
        }
        let mut first_cause = refusals.first().map(|refusal| refusal.message());
        if let Some(candidate) = candidate.filter(|candidate| self.has_news(candidate, &changes.settled)) {
            first_cause = first_cause.or(self.install(candidate));
            note(if first_cause.is_none() { "reloaded" } else { "reloaded everything else" });
            self.in_force().inputs.membership.iter().for_each(|membership| membership.try_again());
        }
        self.record_refusal(first_cause.as_deref());
        true
    }

    /// Whether a candidate is more than the generation in force over again, with a refused part left out.
    fn has_news(&self, candidate: &Candidate, changed: &[Arc<Path>]) -> bool {
        let refused = self.files_of(candidate.kept);
        let (loaded, in_force) = (&candidate.loaded, self.in_force());
        candidate.kept == Kept::default()
            || changed.iter().any(|path| !refused.iter().any(|other| **other == **path))
            || loaded.inputs.text != in_force.inputs.text
            || loaded.inputs.operator_file != in_force.inputs.operator_file
            || loaded.config.credentials.command_outputs()
                != self.supervisor().generation().credentials.command_outputs()
    }

    /// The files of the given parts.
    fn files_of(&self, parts: Kept) -> Vec<PathBuf> {
        let (mut files, inputs) = (Vec::new(), &self.in_force().inputs);
        if parts.policy {
            files.extend(inputs.policy_file().map(PathBuf::from));
        }
        if parts.operator_file {
            files.extend(inputs.config.iter().cloned().chain(self.profile_files()));
        }
        files
    }

    /// Runs the secrets' commands after each reload. They may take a minute, for which no other change waits.
    async fn run_commands(&self) -> ! {
        loop {
            self.0.commands_due.notified().await;
            let commands = self.supervisor().generation().credentials.commands().to_vec();
            let mut outputs = CommandOutputs::default();
            for command in commands {
                let files = command.clone();
                let verify = move |shared: &Shared| {
                    let may_run = |path: &PathBuf| {
                        shared.fixed.guards(path, &shared.surroundings).is_ok() && trusted::verify(path).is_ok()
                    };
                    Ok(files.referenced_files().iter().all(may_run))
                };
                // One that may not run has no output, so its secret is withheld, and the next reload says why.
                if self.off_reactor(verify).await.unwrap_or(false) {
                    outputs.run(&command, &self.0.limits).await;
                }
            }
            let earlier = std::mem::replace(&mut self.in_force().outputs, outputs.clone());
            if earlier != outputs {
                self.0.new_outputs.notify_one();
            }
        }
    }
}

impl Shared {
    /// Stamps the files, and makes any that has been replaced read-only inside again.
    fn look(&self, tried: &Stamps, before: &Look, trigger: Trigger) -> (Look, Changes) {
        let now = Look { watched: tried.again(), protected: before.protected.again() };
        if (now.watched != before.watched || now.protected != before.protected)
            && let Some(Err(error)) = self.surroundings.frozen.as_ref().map(ReadOnlyFiles::remount)
        {
            note(format_args!(
                "warning: a replaced file is writable inside, though no change to it will apply: {error}"
            ));
        }
        let changes = now.watched.changes(tried, (trigger != Trigger::Hangup).then_some(&before.watched));
        (now, changes)
    }
}
