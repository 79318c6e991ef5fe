//! This module defines [`GitGuard`], which keeps a sandboxed command from planting git hooks or
//! settings that the host would later run.
//!
//! It ties three parts together for one run: the protective mounts; the monitor, a separate process
//! that quarantines new hooks and settings as they appear; and the run's record on disk, from which
//! the next run finishes the work if this one is killed.

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::PathBuf;

use weir_limits::Limits;
use weir_limits::sandbox::{
    GIT_LOCK_TIMEOUT, GIT_REPEATS, GIT_REVERSALS, REVIEW_BYTES, REVIEW_ENTRIES, SETUP_TIMEOUT,
};

use crate::directory::Directory;
use crate::error::GitGuardError;
use crate::merge::{max_config_bytes, merge_configs};
use crate::monitor::{
    MonitorConfig, MonitorHandle, MonitorLimits, MonitorOutcome, SandboxHandles, StopReason,
};
use crate::mounts::SandboxMounts;
use crate::parent_directory::ParentDirectory;
use crate::project::{Project, ProjectAccess, ProjectMove};
use crate::protect::{Protection, ProtectionPlanner};
use crate::record::RunRecord;
use crate::relocation::{ConfigRelocation, read_config};
use crate::report::Report;
use crate::sanitize::sanitize_config;
use crate::scan::{ProjectScan, scan};
use crate::stamp::Timestamp;
use crate::user_settings::UserGitSettings;
use crate::{changes, hooks};

/// The facts about a run that a [`GitGuard`] is created from.
pub struct GuardOptions<'a> {
    /// The project to protect.
    pub project: Project,
    /// How the sandbox reaches the project.
    pub access: ProjectAccess,
    /// Every path that the user has shared with `--rw`, resolved.
    pub writable_paths: &'a [PathBuf],
    /// The user's global git settings.
    pub user_settings: &'a UserGitSettings,
    /// The program and its arguments.
    pub command: &'a [OsString],
}

/// Protects one project during one run.
///
/// Call [`GitGuard::begin`] before the sandbox is built, [`GitGuard::attach`] before its command
/// starts, and [`GitGuard::finish`] once all of its processes are gone.
pub struct GitGuard {
    project: Project,
    limits: Limits,
    protection: Protection,
    access: ProjectAccess,
    can_sign: bool,
    uses_lfs: bool,
    parent_directory: ParentDirectory,
    monitor: Option<MonitorHandle>,
    /// These keep each repository's real `config` in a directory that the sandbox cannot see, until
    /// they are dropped.
    relocations: Vec<ConfigRelocation>,
    record: RunRecord,
    /// The records of killed runs that this run has finished for. They are removed once the report
    /// is printed.
    abandoned: Vec<RunRecord>,
    /// The scan from before the command started.
    before: ProjectScan,
    started: Timestamp,
    /// The report about the `abandoned` runs.
    earlier_findings: String,
    /// Whether the record must stay on disk, so that the project's next run can finish the work.
    keeps_record: bool,
}

impl GitGuard {
    /// Scans the project, and adds the protective mounts to `mounts`. This changes nothing on the
    /// host.
    pub fn new(
        options: GuardOptions<'_>,
        mounts: &mut dyn SandboxMounts,
        limits: &Limits,
    ) -> GitGuard {
        let GuardOptions {
            project,
            access,
            writable_paths,
            user_settings,
            command,
        } = options;
        let is_direct = access == ProjectAccess::Direct;
        let started = Timestamp::coarse();
        let mut record = RunRecord::new(&project.state_dir, &project.root);
        let before = scan(&project, limits);

        let protection = Protection::default();
        let mut planner = ProtectionPlanner {
            mounts,
            project: &project,
            access,
            user_settings,
            limits,
            protection,
        };
        for git in planner.repositories_to_mount(&before.repositories) {
            planner.protect_hooks(&git);
            if is_direct {
                planner.protect_config(&git, &mut record);
            }
        }
        if let Some(git) = &project.git_dir {
            planner.protect_worktrees(git);
        }
        planner.protect_work_tree(&before.repositories, writable_paths, &mut record);
        if is_direct {
            planner.hide_secrets(&before.repositories, &record.configs);
        }
        let protection = planner.protection;

        GitGuard {
            parent_directory: ParentDirectory::new(mounts, &project.root, command),
            project,
            limits: limits.clone(),
            protection,
            access,
            can_sign: user_settings.can_sign,
            uses_lfs: user_settings.uses_lfs,
            monitor: None,
            relocations: Vec::new(),
            record,
            abandoned: Vec::new(),
            before,
            started,
            earlier_findings: String::new(),
            keeps_record: false,
        }
    }

    /// Returns the paths that the host's git runs or reads, whether or not they exist, such as what
    /// `core.hooksPath` names.
    pub fn sensitive_paths(&self) -> Vec<PathBuf> {
        let mounted = self
            .protection
            .mounted
            .iter()
            .map(|mounted| &mounted.sensitive);
        mounted
            .chain(&self.protection.watched)
            .map(|sensitive| sensitive.path.clone())
            .collect()
    }

    /// Finishes the work of earlier runs that were killed, writes this run's record, and starts the
    /// monitor.
    ///
    /// This must come before the sandbox is built, because it creates the files that the mounts
    /// refer to.
    pub fn begin(&mut self) -> Result<(), GitGuardError> {
        for git in &self.protection.without_hooks {
            Directory::open(git)
                .and_then(|git| git.create_child("hooks"))
                .map_err(GitGuardError::protecting(git))?;
        }
        for git in &self.record.configs {
            let relocation = ConfigRelocation::acquire(git, self.limits.time(GIT_LOCK_TIMEOUT));
            self.relocations
                .push(relocation.map_err(GitGuardError::protecting(git))?);
        }
        self.finish_abandoned_runs();

        let texts = self.config_copies()?;
        hooks::make_copies(&mut self.record, &self.limits)
            .map_err(GitGuardError::protecting(&self.project.root))?;
        if let Err(source) = self.record.create(&self.before, &texts) {
            return Err(GitGuardError::Record {
                path: self.record.shared_dir(),
                source,
            });
        }

        if self.access == ProjectAccess::Direct {
            let monitor = MonitorHandle::spawn(&self.monitor_config());
            self.monitor = Some(monitor.map_err(GitGuardError::protecting(&self.project.root))?);
        }
        Ok(())
    }

    fn finish_abandoned_runs(&mut self) {
        let max_bytes = self.limits.size(REVIEW_BYTES);
        let mut report = Report::new(&self.project.root);
        // A record's manifest is JSON, which takes more space than the scan that it lists.
        let max_manifest_bytes = 2 * max_bytes;
        for run in self.record.abandoned(&self.project, max_manifest_bytes) {
            tracing::debug!("finishing for an earlier run that ended without its report");
            report.text.push_str(&run.record.findings(max_bytes));
            changes::report_abandoned_changes(
                &run,
                &self.project,
                &self.before,
                &self.protection.mounted,
                &mut report,
            );
            let has_saved_hooks = hooks::save_changed(&run.record, &self.limits, &mut report);
            let has_merged = merge_configs(&run.record, &self.project, &self.limits, &mut report);
            if has_saved_hooks && has_merged {
                self.abandoned.push(run.record);
            }
        }
        self.earlier_findings = report.text;
    }

    /// Returns the text that the sandbox gets for each of the record's configurations.
    fn config_copies(&self) -> Result<Vec<Vec<u8>>, GitGuardError> {
        let mut texts = Vec::new();
        for git in &self.record.configs {
            let Some(text) = read_config(git, max_config_bytes(&self.limits)) else {
                let source = io::Error::other("its configuration is unreadable");
                return Err(GitGuardError::Protect {
                    path: git.clone(),
                    source,
                });
            };
            let mut text = sanitize_config(&text, self.can_sign).text;
            if rustix::process::geteuid().is_root() {
                // Root's files have another owner inside. git compares owners with its index, and
                // would treat every file as changed.
                text.extend_from_slice(b"\n[core]\n\tcheckStat = minimal\n");
            }
            texts.push(text);
        }
        Ok(texts)
    }

    fn monitor_config(&self) -> MonitorConfig {
        MonitorConfig {
            project: self.project.clone(),
            repositories: self.before.repositories.iter().cloned().collect(),
            watched: self.protection.watched.clone(),
            mounted: self.protection.mounted.clone(),
            uses_lfs: self.uses_lfs,
            started: self.started,
            record_dir: self.record.directory.clone(),
            limits: MonitorLimits::new(&self.limits),
        }
    }

    /// Hands the sandbox to the monitor, and waits until the monitor is ready. This must come
    /// before the command starts.
    pub fn attach(&mut self, sandbox: SandboxHandles<'_>) -> Result<(), GitGuardError> {
        let Some(monitor) = &self.monitor else {
            return Ok(());
        };
        self.parent_directory.record_entries(sandbox.root);
        monitor
            .attach(sandbox, self.limits.time(SETUP_TIMEOUT))
            .map_err(GitGuardError::protecting(&self.project.root))
    }

    /// Completes if the monitor dies. The caller must then kill the sandbox.
    pub async fn monitor_died(&self) {
        match &self.monitor {
            Some(monitor) => monitor.died().await,
            None => std::future::pending().await,
        }
    }

    /// Merges the command's harmless settings, and writes a report of what changed to `output`.
    ///
    /// Call this once every process of the sandbox is gone. `has_failed` says whether the command
    /// failed. Whatever cannot be saved or reported is left for the project's next run.
    pub fn finish(mut self, has_failed: bool, mut output: impl Write) -> Result<(), GitGuardError> {
        let mut failure = None;
        let outcome = match self.monitor.take().map(MonitorHandle::finish) {
            None => MonitorOutcome::default(),
            Some(Ok(outcome)) => outcome,
            Some(Err(error)) => {
                tracing::debug!(%error, "the git guard's monitor did not send its outcome");
                self.keeps_record = true;
                failure = Some(GitGuardError::MonitorDied);
                MonitorOutcome::default()
            }
        };
        if let Some(reason) = outcome.stop_reason {
            failure = Some(self.stop_error(reason));
        }
        if let Some(moved) = &outcome.moved {
            self.follow_move(moved);
        }

        let mut report = Report::new(&self.project.root);
        report.text = outcome.findings;
        let after = scan(&self.project, &self.limits);
        changes::report_changes(
            &self.project,
            &self.before,
            &after,
            self.started,
            &mut report,
        );
        let monitor_truncated_by = outcome
            .is_truncated
            .then(|| self.limits.hit(REVIEW_ENTRIES));
        if let Some(exceeded) = after.truncated_by.or(monitor_truncated_by) {
            let message =
                format_args!("was not searched to its end for changed settings: {exceeded}");
            report.add(&self.project.root, message, []);
        }

        if !merge_configs(&self.record, &self.project, &self.limits, &mut report) {
            self.keeps_record = true;
            failure.get_or_insert(GitGuardError::SettingsNotSaved);
        }
        if !hooks::save_changed(&self.record, &self.limits, &mut report) {
            self.keeps_record = true;
            failure.get_or_insert(GitGuardError::HooksNotSaved);
        }
        report.text.push_str(&self.parent_directory.summary(
            has_failed,
            &self.record.saved_dir(),
            &self.limits,
        ));

        let text = [&*self.earlier_findings, &report.text].concat();
        if output
            .write_all(text.as_bytes())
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

    fn stop_error(&self, reason: StopReason) -> GitGuardError {
        match reason {
            StopReason::Reversals => {
                GitGuardError::TooManyQuarantines(self.limits.hit(GIT_REVERSALS))
            }
            StopReason::Repeats => GitGuardError::TooManyQuarantines(self.limits.hit(GIT_REPEATS)),
            StopReason::ProjectMoved => GitGuardError::ProjectMoved,
            StopReason::QuarantineFailed => GitGuardError::QuarantineFailed,
        }
    }

    /// Updates every stored path after the user has moved the project during the run.
    fn follow_move(&mut self, moved: &ProjectMove) {
        self.project.follow_move(moved);
        let hooks = self.record.hooks.iter_mut().map(|copy| &mut copy.path);
        self.record
            .configs
            .iter_mut()
            .chain(hooks)
            .for_each(|path| moved.apply(path));
        let files = std::mem::take(&mut self.before.files).into_iter();
        self.before.files = files
            .map(|(path, file)| (moved.applied(path), file))
            .collect();
    }
}

impl Drop for GitGuard {
    fn drop(&mut self) {
        // If the sandbox failed to start, the monitor is still waiting for it, and still holds the
        // relocations.
        if let Some(monitor) = self.monitor.take() {
            let _ = monitor.finish();
        }
        if !self.keeps_record && !std::thread::panicking() {
            self.record.remove();
        }
    }
}
