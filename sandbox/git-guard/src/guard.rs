//! Keeping a project from being a way out: the host runs some of its files unasked, such as git's hooks.
//!
//! There are three layers. Mounts keep the command from the hooks and settings that exist (`protect`, `shelter`). A
//! guard process sets aside the ones that it makes, as it makes them (`guard`). Files that other tools obey, such as
//! `.envrc`, may be tracked, so they stay, and their changes are shown at exit (`survey`).

mod beside;
mod copy;
mod directory;
mod guard;
mod harmless;
mod hooks;
mod obeyed;
mod protect;
mod record;
mod report;
mod shelter;
mod survey;
mod tree;

use std::io::Write;
use std::path::{Path, PathBuf};

use weir_limits::Limits;
use weir_limits::sandbox::{GIT_LOCK_TIMEOUT, GIT_REPEATS, GIT_REVERSALS, REVIEW_BYTES, REVIEW_ENTRIES, SETUP_TIMEOUT};

use self::beside::ParentDirectory;
use self::copy::merge_configs;
pub(crate) use self::copy::{edit_config, max_config_bytes, restore_logins};
use self::directory::Directory;
use self::guard::{MonitorConfig, MonitorHandle, MonitorLimits, MonitorOutcome, StopReason};
pub(crate) use self::harmless::{harmless_changes, is_lfs_hook};
use self::protect::{Protection, ProtectionPlanner};
use self::record::{RunRecord, Stamps};
use self::report::Report;
use self::shelter::ConfigRelocation;
pub(crate) use self::shelter::read_config;
use self::survey::{FileKind, GuardScope, ProjectMove, ProjectScan, Timestamp};
use crate::NativeSandbox;
use crate::error::{Error, SetupStep, StepContext};
use crate::plan::{Project, SandboxPlan};

/// The watch over one run's project.
pub struct GitGuard {
    scope: GuardScope,
    limits: Limits,
    protection: Protection,
    /// Whether the sandbox writes to the host's files directly, as a VM does not.
    is_native: bool,
    can_sign: bool,
    uses_lfs: bool,
    parent_directory: ParentDirectory,
    monitor: Option<MonitorHandle>,
    relocations: Vec<ConfigRelocation>,
    record: RunRecord,
    abandoned: Vec<RunRecord>,
    before: ProjectScan,
    started: Timestamp,
    /// What is to be said for runs that could not say it.
    earlier_findings: String,
    keeps_record: bool,
}

impl GitGuard {
    /// If this process was started as a project's guard, does that job and never returns. Call it first in `main`.
    pub fn enter_if_guard() {
        guard::enter_if_guard();
    }

    /// Adds its mounts to `plan`, and changes nothing yet. `None` if the command cannot write to a project.
    pub fn of(plan: &mut SandboxPlan, limits: &Limits) -> Option<GitGuard> {
        GitGuard::new(plan, limits, true)
    }

    /// The same for a guest, which works on a copy. It only shows changes, since the copy back screens git's files.
    pub(crate) fn for_vm(plan: &mut SandboxPlan, limits: &Limits) -> Option<GitGuard> {
        GitGuard::new(plan, limits, false)
    }

    fn new(plan: &mut SandboxPlan, limits: &Limits, is_native: bool) -> Option<GitGuard> {
        let Project { root, git_dir: git, exempt: lifted, writable_paths: named, state_dir: state } =
            plan.project.take()?;
        let began = Timestamp::coarse();
        let mut record = RunRecord::new(&state, &root);
        let scope = GuardScope { root, git_dir: git, exempt: lifted, state_dir: state };
        let before = scope.scan(limits);

        let mut protecting = ProtectionPlanner { plan, scope: &scope, limits, protection: Protection::default() };
        for git in protecting.own_repositories(&before.repositories) {
            protecting.protect_hooks(&git, is_native);
            if is_native {
                protecting.protect_config(&git, &mut record);
            }
        }
        scope.git_dir.iter().for_each(|git| protecting.protect_worktrees(git));
        protecting.protect_work_tree(&before.repositories, &named, is_native.then_some(&mut record));
        if is_native {
            protecting.hide_secrets(&before.repositories, &record.configs);
        }
        let protection = protecting.protection;
        Some(GitGuard {
            parent_directory: ParentDirectory::new(plan, &scope.root),
            scope,
            limits: limits.clone(),
            protection,
            is_native,
            can_sign: plan.git.can_sign,
            uses_lfs: plan.git.uses_lfs,
            monitor: None,
            relocations: Vec::new(),
            record,
            abandoned: Vec::new(),
            before,
            started: began,
            earlier_findings: String::new(),
            keeps_record: false,
        })
    }

    /// The paths that the host's git obeys, whether or not they exist, such as what `core.hooksPath` names.
    pub(crate) fn sensitive_paths(&self) -> Vec<PathBuf> {
        let mounted = self.protection.mounted.iter().map(|mounted| &mounted.sensitive);
        mounted.chain(&self.protection.watched).map(|sensitive| sensitive.path.clone()).collect()
    }

    /// A repository's configuration as a sandbox is to see it: without secrets, and without signing that cannot work.
    pub(crate) fn sanitized_config(&self, text: &[u8]) -> Vec<u8> {
        crate::plan::git::sanitize_config(text, self.can_sign).text
    }

    /// Finishes for earlier runs, and notes how things stand. It must come before [`SandboxPlan::start`].
    pub fn begin(&mut self) -> Result<(), Error> {
        for git in &self.protection.without_hooks {
            Directory::open(git).and_then(|git| git.create_child("hooks")).during_at(SetupStep::Git, git)?;
        }
        for git in &self.record.configs {
            self.relocations.push(
                ConfigRelocation::acquire(git, self.limits.time(GIT_LOCK_TIMEOUT)).during_at(SetupStep::Git, git)?,
            );
        }
        let mut report = Report::new(&self.scope.root);
        for (record, stamps) in self.record.abandoned(&self.scope, 2 * self.limits.size(REVIEW_BYTES)) {
            self.report_abandoned_run(&record, &stamps, &mut report);
            let has_saved = hooks::save_changed(&record, &self.limits, &mut report);
            if merge_configs(&record, &self.scope, &self.limits, &mut report) && has_saved {
                self.abandoned.push(record);
            }
        }
        self.earlier_findings = report.text;

        let mut texts = Vec::new();
        for git in &self.record.configs {
            let text = read_config(git, max_config_bytes(&self.limits));
            let text = text.ok_or_else(|| std::io::Error::other("its configuration is unreadable"));
            let mut text = self.sanitized_config(&text.during_at(SetupStep::Git, git)?);
            if rustix::process::geteuid().is_root() {
                // Root's files have another owner inside. git compares owners with its index, and would take every
                // file for changed.
                text.extend_from_slice(b"\n[core]\n\tcheckStat = minimal\n");
            }
            texts.push(text);
        }
        hooks::make_copies(&mut self.record, &self.limits).during_at(SetupStep::Git, &self.scope.root)?;
        self.record.create(&self.before, &texts).during_at(SetupStep::Review, &self.record.shared_dir())?;
        if self.is_native {
            self.monitor =
                Some(MonitorHandle::spawn(&self.monitor_config()).during_at(SetupStep::Git, &self.scope.root)?);
        }
        Ok(())
    }

    fn monitor_config(&self) -> MonitorConfig {
        MonitorConfig {
            scope: self.scope.clone(),
            repositories: self.before.repositories.iter().filter(|path| path.to_str().is_some()).cloned().collect(),
            watched: self.protection.watched.clone(),
            mounted: self.protection.mounted.clone(),
            uses_lfs: self.uses_lfs,
            started: self.started,
            record_dir: self.record.directory.clone(),
            limits: MonitorLimits::new(&self.limits),
        }
    }

    /// Says what a run that ended without its report would have said.
    fn report_abandoned_run(&self, record: &RunRecord, stamps: &Stamps, report: &mut Report) {
        report.text.push_str(&record.findings(self.limits.size(REVIEW_BYTES)));
        let was_guarded = record.was_guarded();
        for (path, current) in &self.before.files {
            let is_protected = self.protection.mounted.iter().any(|it| path.starts_with(&it.sensitive.path));
            let is_known = stamps.get(&*path.to_string_lossy()) == Some(&current.stamp) || self.scope.is_exempt(path);
            let is_gits = !matches!(current.kind, FileKind::ToolConfig | FileKind::Unlistable);
            if is_known || (is_gits && was_guarded) || (is_protected && current.kind == FileKind::Hook) {
                continue;
            }
            // Any other change may be the user's own, but git never writes such a `commondir`.
            if current.kind == FileKind::StrayPointer
                && path.ends_with("commondir")
                && let Some(git) = path.parent()
                && let Ok(new_path) = Directory::open(git).and_then(|git| git.quarantine("commondir".as_ref()))
            {
                let message =
                    format!("is new, and could run a program. That version is now {}", report.display_path(&new_path));
                report.add(path, message, []);
                continue;
            }
            report.add(
                path,
                "has changed since a run that ended without its report; review it if that was not you",
                [],
            );
        }
    }

    /// Puts the sandbox under the guard. It must come before [`NativeSandbox::run`].
    pub fn attach(&mut self, sandbox: &NativeSandbox) -> Result<(), Error> {
        let Some(guard) = &self.monitor else { return Ok(()) };
        let (init, root) = sandbox.handles();
        self.parent_directory.record_entries(root);
        guard.attach(init, root, self.limits.time(SETUP_TIMEOUT)).during_at(SetupStep::Git, &self.scope.root)
    }

    /// Returns if the guard dies, after which the sandbox must not go on.
    pub async fn monitor_died(&self) {
        match &self.monitor {
            Some(guard) => guard.died().await,
            None => std::future::pending().await,
        }
    }

    /// Carries harmless settings over, once every process of the sandbox is gone, and tells the user on `to` what
    /// changed. What cannot be written or told is left for the project's next run. `has_failed` is about the command.
    pub fn finish(mut self, has_failed: bool, mut output: impl Write) -> Result<(), Error> {
        let outcome = self.monitor.take().map(MonitorHandle::finish).transpose();
        if let Ok(Some(MonitorOutcome { moved: Some(moved), .. })) = &outcome {
            self.follow_move(moved);
        }
        let mut shown = Report::new(&self.scope.root);
        let mut truncated_by = self.show_changes(&mut shown);
        let mut report = Report::new(&self.scope.root);
        let mut failure;
        match outcome {
            Ok(outcome) => {
                let outcome = outcome.unwrap_or_default();
                report.text = outcome.findings;
                truncated_by = truncated_by.or(outcome.is_truncated.then(|| self.limits.hit(REVIEW_ENTRIES)));
                failure = outcome.stop_reason.map(|stop| match stop {
                    StopReason::Reversals => Error::KeptPlanting(self.limits.hit(GIT_REVERSALS)),
                    StopReason::Repeats => Error::KeptPlanting(self.limits.hit(GIT_REPEATS)),
                    StopReason::ProjectMoved => {
                        Error::Git("the command was stopped, as the project was moved or deleted")
                    }
                    StopReason::QuarantineFailed => {
                        Error::Git("the command was stopped, as a file of git's could not be set aside")
                    }
                });
            }
            Err(_) => {
                self.keeps_record = true;
                failure = Some(Error::Git("the command was stopped, as the guard of git's files has died"));
            }
        }
        report.text.push_str(&shown.text);
        if let Some(exceeded) = truncated_by {
            let message = format_args!("was not searched to its end for changed settings: {exceeded}");
            report.add(&self.scope.root, message, []);
        }
        if !merge_configs(&self.record, &self.scope, &self.limits, &mut report) {
            self.keeps_record = true;
            failure = failure.or(Some(Error::Git("the command's git settings have not been saved")));
        }
        if !hooks::save_changed(&self.record, &self.limits, &mut report) {
            self.keeps_record = true;
            failure = failure.or(Some(Error::Git("the command's hooks have not been saved")));
        }
        report.text.push_str(&self.parent_directory.summary(has_failed, &self.record.saved_dir(), &self.limits));

        if output
            .write_all([&*self.earlier_findings, &report.text].concat().as_bytes())
            .and_then(|()| output.flush())
            .is_ok()
        {
            self.abandoned.iter().for_each(RunRecord::remove);
            self.record.discard_findings();
        } else {
            self.keeps_record = true;
        }
        failure.map_or(Ok(()), Err)
    }

    fn follow_move(&mut self, moved: &ProjectMove) {
        self.scope.follow_move(moved);
        let hooks = self.record.hooks.iter_mut().map(|copy| &mut copy.path);
        self.record.configs.iter_mut().chain(hooks).for_each(|path| moved.apply(path));
        let files = std::mem::take(&mut self.before.files).into_iter();
        self.before.files = files.map(|(path, found)| (moved.applied(path), found)).collect();
    }

    /// Shows how the files that other tools obey have changed, and returns the bound that ended the search, if any.
    fn show_changes(&self, report: &mut Report) -> Option<weir_limits::Exceeded> {
        let after = self.scope.scan(&self.limits);
        let is_shown = |path: &Path, kind| {
            matches!(kind, FileKind::ToolConfig | FileKind::Unlistable) && !self.scope.is_exempt(path)
        };
        for (path, current) in after.files.iter().filter(|(path, current)| is_shown(path, current.kind)) {
            match self.before.files.get(path) {
                Some(previous) if previous.matches(current) => {}
                None if self.before.truncated_by.is_some() && current.stamp.changed < self.started => {}
                previous => report.add_changed_file(path, previous, current),
            }
        }
        for (path, previous) in &self.before.files {
            let matters = previous.kind == FileKind::ToolConfig
                && is_shown(path, previous.kind)
                && !path.ends_with("git-rebase-todo");
            if matters && path.symlink_metadata().is_err() {
                report.add(path, "is gone", []);
            }
        }
        after.truncated_by
    }
}

impl Drop for GitGuard {
    fn drop(&mut self) {
        // A sandbox that failed to start leaves its guard waiting, with a hold on the shelters.
        drop(self.monitor.take().map(MonitorHandle::finish));
        if !self.keeps_record && !std::thread::panicking() {
            self.record.remove();
        }
    }
}
