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

use self::beside::Beside;
use self::copy::carry_over;
pub(crate) use self::copy::{edit_config, max_config_bytes, with_logins};
use self::directory::Directory;
use self::guard::{Assignment, Bounds, Guard, Outcome, Stop};
pub(crate) use self::harmless::{harmless_changes, is_lfs_hook};
use self::protect::{Protecting, Protection};
use self::record::{Record, Stamps};
use self::report::Report;
use self::shelter::Shelter;
pub(crate) use self::shelter::read_config;
use self::survey::{Kind, Move, Scope, Survey, Time};
use crate::Sandbox;
use crate::error::{During, Error, Step};
use crate::plan::{Plan, Project};

/// The watch over one run's project.
pub struct Review {
    scope: Scope,
    limits: Limits,
    protection: Protection,
    /// Whether the sandbox writes to the host's files directly, as a VM does not.
    is_native: bool,
    can_sign: bool,
    uses_lfs: bool,
    beside: Beside,
    guard: Option<Guard>,
    shelters: Vec<Shelter>,
    record: Record,
    abandoned: Vec<Record>,
    before: Survey,
    began: Time,
    /// What is to be said for runs that could not say it.
    earlier: String,
    keeps_record: bool,
}

impl Review {
    /// If this process was started as a project's guard, does that job and never returns. Call it first in `main`.
    pub fn enter_if_guard() {
        guard::enter_if_guard();
    }

    /// Adds its mounts to `plan`, and changes nothing yet. `None` if the command cannot write to a project.
    pub fn of(plan: &mut Plan, limits: &Limits) -> Option<Review> {
        Review::new(plan, limits, true)
    }

    /// The same for a guest, which works on a copy. It only shows changes, since the copy back screens git's files.
    pub(crate) fn for_vm(plan: &mut Plan, limits: &Limits) -> Option<Review> {
        Review::new(plan, limits, false)
    }

    fn new(plan: &mut Plan, limits: &Limits, is_native: bool) -> Option<Review> {
        let Project { root, git, lifted, named, state } = plan.project.take()?;
        let began = Time::coarse();
        let mut record = Record::new(&state, &root);
        let scope = Scope { root, git, lifted, state };
        let before = scope.survey(limits);

        let mut protecting = Protecting { plan, scope: &scope, limits, protection: Protection::default() };
        for git in protecting.own_repositories(&before.repositories) {
            protecting.hooks(&git, is_native);
            if is_native {
                protecting.config(&git, &mut record);
            }
        }
        scope.git.iter().for_each(|git| protecting.worktrees(git));
        protecting.work_tree(&before.repositories, &named, is_native.then_some(&mut record));
        if is_native {
            protecting.secrets(&before.repositories, &record.configs);
        }
        let protection = protecting.protection;
        Some(Review {
            beside: Beside::of(plan, &scope.root),
            scope,
            limits: limits.clone(),
            protection,
            is_native,
            can_sign: plan.git.can_sign,
            uses_lfs: plan.git.uses_lfs,
            guard: None,
            shelters: Vec::new(),
            record,
            abandoned: Vec::new(),
            before,
            began,
            earlier: String::new(),
            keeps_record: false,
        })
    }

    /// The paths that the host's git obeys, whether or not they exist, such as what `core.hooksPath` names.
    pub(crate) fn obeyed_paths(&self) -> Vec<PathBuf> {
        let mounted = self.protection.mounted.iter().map(|mounted| &mounted.obeyed);
        mounted.chain(&self.protection.watched).map(|obeyed| obeyed.path.clone()).collect()
    }

    /// A repository's configuration as a sandbox is to see it: without secrets, and without signing that cannot work.
    pub(crate) fn local_config(&self, text: &[u8]) -> Vec<u8> {
        crate::plan::git::local_config(text, self.can_sign).text
    }

    /// Finishes for earlier runs, and notes how things stand. It must come before [`Plan::start`].
    pub fn begin(&mut self) -> Result<(), Error> {
        for git in &self.protection.without_hooks {
            Directory::open(git).and_then(|git| git.make_child("hooks")).during_at(Step::Git, git)?;
        }
        for git in &self.record.configs {
            self.shelters.push(Shelter::enter(git, self.limits.time(GIT_LOCK_TIMEOUT)).during_at(Step::Git, git)?);
        }
        let mut report = Report::new(&self.scope.root);
        for (record, then) in self.record.abandoned(&self.scope, 2 * self.limits.size(REVIEW_BYTES)) {
            self.report_for(&record, &then, &mut report);
            let has_saved = hooks::save_changed(&record, &self.limits, &mut report);
            if carry_over(&record, &self.scope, &self.limits, &mut report) && has_saved {
                self.abandoned.push(record);
            }
        }
        self.earlier = report.text;

        let mut texts = Vec::new();
        for git in &self.record.configs {
            let text = read_config(git, max_config_bytes(&self.limits));
            let text = text.ok_or_else(|| std::io::Error::other("its configuration is unreadable"));
            let mut text = self.local_config(&text.during_at(Step::Git, git)?);
            if rustix::process::geteuid().is_root() {
                // Root's files have another owner inside. git compares owners with its index, and would take every
                // file for changed.
                text.extend_from_slice(b"\n[core]\n\tcheckStat = minimal\n");
            }
            texts.push(text);
        }
        hooks::make_copies(&mut self.record, &self.limits).during_at(Step::Git, &self.scope.root)?;
        self.record.create(&self.before, &texts).during_at(Step::Review, &self.record.shared())?;
        if self.is_native {
            self.guard = Some(Guard::spawn(&self.assignment()).during_at(Step::Git, &self.scope.root)?);
        }
        Ok(())
    }

    fn assignment(&self) -> Assignment {
        Assignment {
            scope: self.scope.clone(),
            repositories: self.before.repositories.iter().filter(|path| path.to_str().is_some()).cloned().collect(),
            watched: self.protection.watched.clone(),
            mounted: self.protection.mounted.clone(),
            uses_lfs: self.uses_lfs,
            began: self.began,
            record: self.record.directory.clone(),
            bounds: Bounds::of(&self.limits),
        }
    }

    /// Says what a run that ended without its report would have said.
    fn report_for(&self, record: &Record, then: &Stamps, report: &mut Report) {
        report.text.push_str(&record.findings(self.limits.size(REVIEW_BYTES)));
        let was_guarded = record.was_guarded();
        for (path, now) in &self.before.files {
            let is_protected = self.protection.mounted.iter().any(|it| path.starts_with(&it.obeyed.path));
            let is_known = then.get(&*path.to_string_lossy()) == Some(&now.stamp) || self.scope.is_lifted(path);
            let is_gits = !matches!(now.kind, Kind::Project | Kind::Closed);
            if is_known || (is_gits && was_guarded) || (is_protected && now.kind == Kind::Hook) {
                continue;
            }
            // Any other change may be the user's own, but git never writes such a `commondir`.
            if now.kind == Kind::StrayPointer
                && path.ends_with("commondir")
                && let Some(git) = path.parent()
                && let Ok(aside) = Directory::open(git).and_then(|git| git.set_aside("commondir".as_ref()))
            {
                let what = format!("is new, and could run a program. That version is now {}", report.name(&aside));
                report.say(path, what, []);
                continue;
            }
            report.say(
                path,
                "has changed since a run that ended without its report; review it if that was not you",
                [],
            );
        }
    }

    /// Puts the sandbox under the guard. It must come before [`Sandbox::run`].
    pub fn guard(&mut self, sandbox: &Sandbox) -> Result<(), Error> {
        let Some(guard) = &self.guard else { return Ok(()) };
        let (init, root) = sandbox.handles();
        self.beside.open(root);
        guard.attach(init, root, self.limits.time(SETUP_TIMEOUT)).during_at(Step::Git, &self.scope.root)
    }

    /// Returns if the guard dies, after which the sandbox must not go on.
    pub async fn unguarded(&self) {
        match &self.guard {
            Some(guard) => guard.died().await,
            None => std::future::pending().await,
        }
    }

    /// Carries harmless settings over, once every process of the sandbox is gone, and tells the user on `to` what
    /// changed. What cannot be written or told is left for the project's next run. `has_failed` is about the command.
    pub fn finish(mut self, has_failed: bool, mut to: impl Write) -> Result<(), Error> {
        let outcome = self.guard.take().map(Guard::finish).transpose();
        if let Ok(Some(Outcome { moved: Some(moved), .. })) = &outcome {
            self.follow(moved);
        }
        let mut shown = Report::new(&self.scope.root);
        let mut cut_short = self.show_changes(&mut shown);
        let mut report = Report::new(&self.scope.root);
        let mut failure;
        match outcome {
            Ok(outcome) => {
                let outcome = outcome.unwrap_or_default();
                report.text = outcome.findings;
                cut_short = cut_short.or(outcome.cut_short.then(|| self.limits.hit(REVIEW_ENTRIES)));
                failure = outcome.stopped.map(|stop| match stop {
                    Stop::Reversals => Error::KeptPlanting(self.limits.hit(GIT_REVERSALS)),
                    Stop::Repeats => Error::KeptPlanting(self.limits.hit(GIT_REPEATS)),
                    Stop::Moved => Error::Git("the command was stopped, as the project was moved or deleted"),
                    Stop::Failure => Error::Git("the command was stopped, as a file of git's could not be set aside"),
                });
            }
            Err(_) => {
                self.keeps_record = true;
                failure = Some(Error::Git("the command was stopped, as the guard of git's files has died"));
            }
        }
        report.text.push_str(&shown.text);
        if let Some(exceeded) = cut_short {
            let what = format_args!("was not searched to its end for changed settings: {exceeded}");
            report.say(&self.scope.root, what, []);
        }
        if !carry_over(&self.record, &self.scope, &self.limits, &mut report) {
            self.keeps_record = true;
            failure = failure.or(Some(Error::Git("the command's git settings have not been saved")));
        }
        if !hooks::save_changed(&self.record, &self.limits, &mut report) {
            self.keeps_record = true;
            failure = failure.or(Some(Error::Git("the command's hooks have not been saved")));
        }
        report.text.push_str(&self.beside.conclude(has_failed, &self.record.saved(), &self.limits));

        if to.write_all([&*self.earlier, &report.text].concat().as_bytes()).and_then(|()| to.flush()).is_ok() {
            self.abandoned.iter().for_each(Record::remove);
            self.record.forget_findings();
        } else {
            self.keeps_record = true;
        }
        failure.map_or(Ok(()), Err)
    }

    fn follow(&mut self, moved: &Move) {
        self.scope.follow(moved);
        let hooks = self.record.hooks.iter_mut().map(|copy| &mut copy.path);
        self.record.configs.iter_mut().chain(hooks).for_each(|path| moved.apply(path));
        let files = std::mem::take(&mut self.before.files).into_iter();
        self.before.files = files.map(|(path, found)| (moved.applied(path), found)).collect();
    }

    /// Shows how the files that other tools obey have changed, and returns the bound that ended the search, if any.
    fn show_changes(&self, report: &mut Report) -> Option<weir_limits::Exceeded> {
        let after = self.scope.survey(&self.limits);
        let is_shown = |path: &Path, kind| matches!(kind, Kind::Project | Kind::Closed) && !self.scope.is_lifted(path);
        for (path, now) in after.files.iter().filter(|(path, now)| is_shown(path, now.kind)) {
            match self.before.files.get(path) {
                Some(was) if was.is_same(now) => {}
                None if self.before.cut_short.is_some() && now.stamp.changed < self.began => {}
                was => report.changed(path, was, now),
            }
        }
        for (path, was) in &self.before.files {
            let matters = was.kind == Kind::Project && is_shown(path, was.kind) && !path.ends_with("git-rebase-todo");
            if matters && path.symlink_metadata().is_err() {
                report.say(path, "is gone", []);
            }
        }
        after.cut_short
    }
}

impl Drop for Review {
    fn drop(&mut self) {
        // A sandbox that failed to start leaves its guard waiting, with a hold on the shelters.
        drop(self.guard.take().map(Guard::finish));
        if !self.keeps_record && !std::thread::panicking() {
            self.record.remove();
        }
    }
}
