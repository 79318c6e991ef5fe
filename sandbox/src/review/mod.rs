//! Keeping a project from being a way out: the host runs some of its files unasked, such as git's hooks.
//!
//! Mounts keep the repository's own hooks and configuration from the command. They cannot keep it from making a file
//! that is not there yet, so the project is also surveyed before and after the run, and the difference is settled.

mod harmless;
mod record;
mod repair;
mod report;
mod settle;
mod survey;

use std::ffi::OsStr;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use weir_l7::git::config::Config;
use weir_limits::Limits;
use weir_limits::sandbox::{REVIEW_BYTES, REVIEW_ENTRIES};

use self::record::Record;
use self::report::Report;
use self::settle::Settling;
use self::survey::{Kind, Scope, Stamp, Survey};
use crate::error::{During, Error, Step};
use crate::plan::layout::{Access, Source};
use crate::plan::{Plan, Project};

/// Where the sandbox's copy of the configuration is.
const COPY: &str = "/.weir/git";

/// The watch over one run's project.
pub struct Review {
    scope: Scope,
    limits: Limits,
    /// Only the user can have changed these, or has asked not to hear of it.
    unwatched: Vec<PathBuf>,
    /// The configuration that the command gets a copy of.
    covered: Option<PathBuf>,
    record: Record,
    abandoned: Vec<Record>,
    before: Survey,
    began: (i64, i64),
    indexes: Vec<Stamp>,
    /// What is to be said for runs that could not say it.
    earlier: String,
    unreported: bool,
}

impl Review {
    /// Adds its mounts to `plan`, and changes nothing yet. `None` if the command cannot write to a project.
    pub fn of(plan: &mut Plan, limits: &Limits) -> Option<Review> {
        let Project { root, git, lifted, state } = plan.project.take()?;
        let mut review = Review {
            record: Record::new(&state, &root),
            earlier: String::new(),
            scope: Scope { root, git, named: Vec::new() },
            limits: limits.clone(),
            unwatched: lifted,
            covered: None,
            abandoned: Vec::new(),
            before: Survey::default(),
            began: (0, 0),
            indexes: Vec::new(),
            unreported: false,
        };
        if let Some(git) = review.scope.git.clone() {
            review.protect(plan, &git);
        }
        Some(review)
    }

    fn protect(&mut self, plan: &mut Plan, git: &Path) {
        let (hooks, config, pointer) = (git.join("hooks"), git.join("config"), self.scope.root.join(".git"));
        let is_open = |path: &Path| {
            path.symlink_metadata().is_ok_and(|found| !found.is_symlink())
                && plan.layout.is_writable(path)
                && !self.unwatched.iter().any(|lifted| path.starts_with(lifted))
        };
        let own = crate::plan::repository::pointed_to(&self.scope.root).filter(|own| own.starts_with(git));
        let mut frozen = vec![hooks.clone()];
        frozen.extend(own.into_iter().flat_map(|own| [pointer.clone(), own.join("commondir")]));
        frozen.retain(|path| is_open(path));
        let text = survey::read(&config, self.most());
        let settings = text.as_deref().and_then(Config::parse).map(|config| config.settings());
        match (is_open(&config), &settings) {
            (true, Some(_)) => self.covered = Some(config.clone()),
            (true, None) => frozen.push(config.clone()),
            (false, _) => {}
        }

        frozen.iter().for_each(|path| plan.layout.freeze(path));
        // `git gc` forgets a worktree that it can't find, index and all.
        for other in crate::plan::repository::worktrees(git, self.limits.size(REVIEW_ENTRIES)) {
            if !plan.layout.shows(&other) && other.to_str().is_some() {
                plan.layout.make(&other, Source::File(String::new()));
            }
        }
        self.unwatched.extend(frozen.into_iter().filter(|path| *path == hooks));
        if self.covered.is_some() {
            // git replaces the file by renaming another over it, which a mount forbids. But it follows a link first.
            plan.layout.put(Path::new(COPY), Source::host(&self.record.shared(), Access::Write, true));
            plan.layout.redirect(&config, Path::new(COPY).join("config"));
        }
        for (key, values) in settings.unwrap_or_default() {
            let (base, kind) = match (key.section.as_str(), key.name.as_str()) {
                ("core", "hookspath") => (&*self.scope.root, Kind::Project),
                ("include" | "includeif", "path") => (git, Kind::GitConfig),
                _ => continue,
            };
            let paths = values.iter().flatten().map(|path| crate::plan::resolved(&base.join(OsStr::from_bytes(path))));
            let inside: Vec<_> = paths.filter(|path| self.scope.holds(path)).map(|path| (path, kind)).collect();
            self.scope.named.extend(inside);
        }
    }

    /// Notes how things stand. It must come before [`Plan::start`].
    pub fn begin(&mut self) -> Result<(), Error> {
        let abandoned = self.record.abandoned(&self.scope.root, 8 * self.most());
        let since = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        self.began = (since.as_secs().cast_signed(), since.subsec_nanos().into());
        self.indexes = self.indexes();
        self.before = self.scope.survey(false, &self.limits);
        let mut report = Report::new(&self.scope.root);
        for (record, then) in abandoned {
            let differs =
                |(path, stamp): &(String, _)| then.get(path) != Some(stamp) && self.is_watched(Path::new(path));
            for (path, _) in record::stamps(&self.before).into_iter().filter(differs) {
                let what = "has changed since a run that ended without its report; review it if that was not you";
                report.say(Path::new(&path), what, []);
            }
            self.apply_copy(&record, &mut report);
            self.abandoned.push(record);
        }
        self.earlier = report.text;
        if !self.abandoned.is_empty() {
            self.before = self.scope.survey(false, &self.limits);
        }
        let config = self.covered.as_ref().map(|path| survey::read(path, self.most()).unwrap_or_default());
        self.record.create(&self.before, config.as_deref()).during_at(Step::Review, &self.record.shared())
    }

    /// Settles what changed, once every process of the sandbox is gone, and tells the user on `to`.
    /// If that fails, the project's next run tells them.
    pub fn finish(mut self, mut to: impl Write) {
        let after = self.scope.survey(self.indexes() != self.indexes, &self.limits);
        let mut report = Report::new(&self.scope.root);
        let mut settling = Settling { scope: &self.scope, report: &mut report };
        for (path, now) in after.files.iter().filter(|(path, _)| self.is_watched(path)) {
            let was = self.before.files.get(path).filter(|was| was.kind != Kind::Project || now.kind == Kind::Project);
            let in_cache = self.scope.in_cache(path);
            let overlooked = was.is_none() && (in_cache || self.before.cut_short.is_some());
            match was {
                Some(was) if was.is_same(now) => {}
                None if overlooked && now.stamp.changed < self.began && in_cache => {
                    settling.show_unless_harmless(path, now)
                }
                None if overlooked && now.stamp.changed < self.began => {}
                _ => settling.file(path, was, now),
            }
        }
        for (path, was) in self.before.files.iter().filter(|(path, _)| self.is_watched(path)) {
            let matters = matches!(was.kind, Kind::Project | Kind::Hook) && !path.ends_with("git-rebase-todo");
            if matters && !after.files.contains_key(path) && path.symlink_metadata().is_err() {
                report.say(path, "is gone", []);
            }
        }
        if let Some(exceeded) = after.cut_short {
            let what = format_args!("was not searched to its end for new hooks and settings: {exceeded}");
            report.say(&self.scope.root, what, []);
        }
        self.apply_copy(&self.record, &mut report);
        self.unreported =
            to.write_all([&*self.earlier, &report.text].concat().as_bytes()).and_then(|()| to.flush()).is_err();
        if !self.unreported {
            self.abandoned.iter().for_each(Record::remove);
        }
    }

    fn apply_copy(&self, record: &Record, report: &mut Report) {
        if let Some((git, versions)) = self.scope.git.as_ref().zip(record.configs(self.most())) {
            Settling { scope: &self.scope, report }.copy(&git.join("config"), versions, self.most());
            record.forget_config();
        }
    }

    fn is_watched(&self, path: &Path) -> bool {
        !self.unwatched.iter().any(|unwatched| path.starts_with(unwatched))
    }

    /// `git status` enters every repository that the index names, wherever it is.
    fn indexes(&self) -> Vec<Stamp> {
        let own = crate::plan::repository::pointed_to(&self.scope.root);
        let indexes = [self.scope.root.join(".git")].into_iter().chain(own).map(|git| git.join("index"));
        indexes.filter_map(|index| index.metadata().ok()).map(|found| Stamp::of(&found)).collect()
    }

    /// The largest configuration file that is read.
    fn most(&self) -> usize {
        self.limits.size(REVIEW_BYTES) / 8
    }
}

impl Drop for Review {
    fn drop(&mut self) {
        if !self.unreported && !std::thread::panicking() {
            self.record.remove();
        }
    }
}
