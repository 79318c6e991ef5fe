//! This module is the part of the monitor process that decides whether each of git's files may stay
//! as it is while a sandbox runs.
//!
//! A file may stay if the user wrote it, or if it cannot make the host run a program. A version
//! that the user wrote is remembered as trusted. Any other file is quarantined: it is renamed so
//! that git ignores it, and the trusted version is put back.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::activity::ActivityTracker;
use super::git_file::{FileVersion, GitFile, IfBusy, MAX_ATTEMPTS};
use super::git_paths::{is_in_modules_or_worktrees, is_symlink_probe};
use super::protocol::{MonitorConfig, MonitorOutcome};
use super::quarantine_log::QuarantineLog;
use super::trusted::{TrustedAs, TrustedFiles};
use super::violation::find_violation;
use super::watcher::Watcher;
use super::watches::WatchKind;
use crate::config::Settings;
use crate::directory::{Directory, FileId, is_quarantined};
use crate::project::{Project, ProjectMove};
use crate::relocation;
use crate::report::REVIEW_ADVICE;
use crate::sensitive::{GitRole, SensitivePath};
use crate::stamp::Timestamp;

/// The depth to which a hooks directory is checked. git runs only what is directly in it, but a
/// hook may run files in a subdirectory.
const HOOK_DEPTH: usize = 3;
/// The wait before another attempt to quarantine a file that git is writing.
const RETRY_DELAY: Duration = Duration::from_millis(2);

/// What is known about who wrote the file that is about to be checked.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Author {
    /// The user wrote the file.
    User,
    /// The user wrote the file by all signs, but the sandbox could reach it for a moment.
    UserUnprotected,
    /// The sandbox may have written the file.
    Unknown,
}

/// Checks git's files, and quarantines those that the sandbox must not leave.
pub(crate) struct Enforcer {
    pub(crate) watcher: Watcher,
    pub(crate) activity: ActivityTracker,
    /// The paths that a mount protects at the moment.
    pub(crate) protected: HashSet<PathBuf>,
    pub(crate) quarantines: QuarantineLog,
    project: Project,
    started: Timestamp,
    max_file_bytes: usize,
    trusted: TrustedFiles,
    /// The harmless changes to the configurations that existed at the start, for the report.
    accepted: HashMap<PathBuf, Settings>,
}

impl Enforcer {
    /// Creates an enforcer that trusts no file yet.
    pub(crate) fn new(config: &MonitorConfig) -> Enforcer {
        Enforcer {
            watcher: Watcher::new(config),
            activity: ActivityTracker::default(),
            protected: HashSet::new(),
            quarantines: QuarantineLog::new(config),
            project: config.project.clone(),
            started: config.started,
            // One file may take an eighth of the memory limit, and all trusted versions half of it.
            max_file_bytes: config.limits.bytes / 8,
            trusted: TrustedFiles::new(config.limits.entries, config.limits.bytes / 2),
            accepted: HashMap::new(),
        }
    }

    /// Checks the `.git` in `path`, and the files of `path` itself if git would treat it as a git
    /// directory.
    pub(crate) fn check_directory(&mut self, path: &Path, author: Author) {
        let Some(directory) = self.open(path) else {
            return;
        };
        let has = |name: &str| directory.entry_metadata(name).is_some();
        if directory
            .entry_metadata(".git")
            .is_some_and(|metadata| !metadata.is_dir())
        {
            self.watcher.watch(&directory, WatchKind::GitFiles);
            self.check_file(&path.join(".git"), GitRole::Pointer, author);
        }

        let has_objects = || has("objects") && has("refs");
        // A `.git` counts even while it is broken, since the user may repair it.
        let is_repository = path.ends_with(".git")
            || (has("HEAD") && (has("commondir") || has_objects()))
            || (has("worktrees") && has_objects());
        if is_repository {
            self.watcher.watch(&directory, WatchKind::GitFiles);
            self.check_file(&path.join("commondir"), GitRole::Pointer, author);
            self.check_file(&path.join("config"), GitRole::Config, author);
            self.check_file(&path.join("config.worktree"), GitRole::Config, author);
            self.check_hooks(&path.join("hooks"), path, HOOK_DEPTH, author);
            for name in ["modules", "worktrees"] {
                self.check_file(&path.join(name), GitRole::Hook, author);
            }
        } else if is_in_modules_or_worktrees(path) {
            // `git submodule update` would follow a link here to a git directory outside the
            // project.
            for entry in directory.list().into_iter().flatten().flatten() {
                if entry.file_type().is_ok_and(|kind| kind.is_symlink())
                    && !is_quarantined(&entry.file_name())
                    && !is_symlink_probe(&entry.path())
                {
                    self.check_file(&path.join(entry.file_name()), GitRole::Hook, author);
                }
            }
        }
    }

    /// Checks a sensitive path outside the git directories.
    pub(crate) fn check_sensitive_path(
        &mut self,
        SensitivePath { path, role }: &SensitivePath,
        author: Author,
    ) {
        if let Some(parent) = path.parent().and_then(|parent| self.open(parent)) {
            self.watcher.watch(&parent, WatchKind::GitFiles);
        }
        match role {
            GitRole::Hook => self.check_hooks(path, &self.project.root.clone(), HOOK_DEPTH, author),
            _ => self.check_file(path, *role, author),
        }
    }

    /// Quarantines a new symbolic link among git's own files. The host's git would write through
    /// it, to any file of the user's.
    pub(crate) fn check_symlink(&mut self, path: &Path) {
        let Some(file) = self.open_git_file(path, GitRole::Hook) else {
            return;
        };
        if self.is_exempt(path) {
            return;
        }
        let Some(current) = file
            .read(self.max_file_bytes)
            .filter(|current| !current.is_file())
        else {
            return;
        };

        // With `core.preferSymlinkRefs`, git creates this link itself.
        let is_ref = |target: &Vec<u8>| {
            target.starts_with(b"refs/") && !target.windows(2).any(|pair| pair == b"..")
        };
        let is_head = file.name == "HEAD" && current.text.as_ref().is_some_and(is_ref);
        let is_trusted = self
            .trusted
            .get(&file.key)
            .is_some_and(|known| known.latest.matches(&current));
        if is_head || is_trusted || is_symlink_probe(&file.directory.entry_path(&file.name)) {
            return;
        }
        if self.activity.is_idle_since(current.stamp.changed) {
            return self.trust(&file, current, TrustedAs::Update);
        }

        let moved = file.directory.quarantine(&file.name);
        self.quarantines.add(
            path,
            "is a new link, which your git would write through",
            moved,
            Vec::new(),
        );
    }

    /// Updates the paths after the project has moved.
    pub(crate) fn follow_move(&mut self, moved: &ProjectMove) {
        self.project.follow_move(moved);
        self.protected = self
            .protected
            .drain()
            .map(|path| moved.applied(path))
            .collect();
        self.watcher.follow_move(moved);
    }

    /// Trusts a protected file's current version, provided that `is_still_protected` holds after
    /// the file has been read.
    pub(crate) fn trust_protected_file(
        &mut self,
        sensitive: &SensitivePath,
        is_still_protected: impl FnOnce() -> bool,
    ) {
        let Some(file) = self.open_git_file(&sensitive.path, sensitive.role) else {
            return;
        };
        if let Some(version) = file.read(self.max_file_bytes)
            && is_still_protected()
        {
            self.trust(&file, version, TrustedAs::Baseline);
        }
    }

    /// Moves a directory that is too deep to search to the project's root, and searches it there.
    pub(crate) fn quarantine_deep_directory(&mut self, path: &Path) {
        let moved = move_to_root(path, &self.project.root);
        if let Ok(new_path) = &moved {
            self.watcher.search(new_path.clone());
        }
        self.quarantines.add(
            path,
            "is too deep to be searched for repositories",
            moved,
            Vec::new(),
        );
    }

    /// Completes the report, saves it in the run's record, and returns the monitor's outcome.
    pub(crate) fn finish(&mut self) -> MonitorOutcome {
        let mut accepted: Vec<_> = self.accepted.drain().collect();
        accepted.sort();
        for (path, harmless) in &accepted {
            self.quarantines.report.add_merged_settings(path, harmless);
        }
        self.quarantines.complete();
        MonitorOutcome {
            findings: self.quarantines.report.text.clone(),
            stop_reason: self.quarantines.stop_reason,
            is_truncated: self.watcher.is_truncated,
            moved: None,
        }
    }

    /// Opens a directory. If it cannot be entered now, the watcher is told to try again later.
    fn open(&mut self, path: &Path) -> Option<Directory> {
        let opened = Directory::open(path);
        let is_closed = match &opened {
            Ok(directory) => directory
                .metadata()
                .is_ok_and(|metadata| metadata.mode() & libc::S_IXUSR == 0),
            Err(error) => error.kind() == ErrorKind::PermissionDenied,
        };
        if is_closed {
            self.watcher.mark_blind_spot();
        }
        opened.ok()
    }

    fn is_exempt(&self, path: &Path) -> bool {
        self.protected.contains(path) || self.project.is_exempt(path)
    }

    fn check_hooks(&mut self, path: &Path, repository: &Path, depth: usize, author: Author) {
        if self.is_exempt(path) {
            return;
        }
        let Some(directory) = self.open(path) else {
            return self.check_file(path, GitRole::Hook, author);
        };
        self.watcher
            .watch(&directory, WatchKind::PartOf(repository.into()));
        for entry in directory.list().into_iter().flatten().flatten() {
            let name = entry.file_name();
            if is_quarantined(&name) || name.as_bytes().ends_with(b".sample") {
                continue;
            }
            if !entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                self.check_file(&path.join(name), GitRole::Hook, author);
            } else if depth > 1 {
                self.check_hooks(&path.join(name), repository, depth - 1, author);
            }
        }
    }

    /// Checks one file, and either trusts it, leaves it, or quarantines it.
    fn check_file(&mut self, path: &Path, role: GitRole, author: Author) {
        if self.is_exempt(path) {
            return;
        }
        for attempt in 1..=MAX_ATTEMPTS {
            let Some(file) = self.open_git_file(path, role) else {
                return;
            };
            let Some(current) = file.read(self.max_file_bytes) else {
                return;
            };
            if author == Author::User || self.predates_run(&file, &current) {
                return self.trust(&file, current, TrustedAs::Baseline);
            }

            let known = self.trusted.get(&file.key);
            let Some(violation) =
                find_violation(&file, &current, known, &self.project, &mut self.accepted)
            else {
                return;
            };
            // If the sandbox has not run since the file changed, the change is the user's.
            if self.activity.is_idle_since(current.stamp.changed) {
                return self.trust(&file, current, TrustedAs::Update);
            }
            if author == Author::UserUnprotected {
                let message = format_args!(
                    "was replaced from outside, which let the command reach it \
                     for a moment; {REVIEW_ADVICE}"
                );
                self.quarantines
                    .report
                    .add(path, message, violation.details);
                return self.trust(&file, current, TrustedAs::Update);
            }

            let change = if self.trusted.get(&file.key).is_some() {
                "changed"
            } else {
                "is new"
            };
            let if_busy = if attempt == MAX_ATTEMPTS {
                IfBusy::Proceed
            } else {
                IfBusy::Fail
            };
            match file.quarantine(&current, violation.replacement.as_ref(), if_busy) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    std::thread::sleep(RETRY_DELAY)
                }
                moved => {
                    let message = format!("{change}, and could run a program");
                    return self
                        .quarantines
                        .add(path, &message, moved, violation.details);
                }
            }
        }
    }

    /// Opens the directory of the file at `path`. For a `config` that weir has moved into its own
    /// subdirectory, it opens that. Returns `None` if the file does not exist.
    fn open_git_file(&mut self, path: &Path, role: GitRole) -> Option<GitFile> {
        let mut directory = self.open(path.parent()?)?;
        let name = path.file_name()?.to_owned();
        directory.entry_metadata(&name)?;
        let key = (FileId::of(&directory.metadata().ok()?), name.clone());
        if role == GitRole::Config
            && name == "config"
            && relocation::is_relocated(&directory)
            && let Ok(inner) = directory.child(relocation::DIRECTORY_NAME)
        {
            self.watcher
                .watch(&inner, WatchKind::PartOf(directory.path.clone()));
            directory = inner;
        }
        Some(GitFile {
            directory,
            name,
            role,
            path: path.into(),
            key,
        })
    }

    /// Returns whether a file is older than the run, which happens in a repository that the first
    /// scan did not reach.
    ///
    /// Its directory must be unchanged too, or the sandbox could move a file that an earlier run
    /// prepared into place.
    fn predates_run(&self, file: &GitFile, current: &FileVersion) -> bool {
        let is_old_directory = || {
            file.directory
                .metadata()
                .is_ok_and(|metadata| Timestamp::ctime(&metadata) < self.started)
        };
        let is_old_repository = || {
            let ancestor = file
                .path
                .ancestors()
                .skip(1)
                .find(|ancestor| ancestor.join("HEAD").symlink_metadata().is_ok());
            ancestor
                .and_then(|git| git.metadata().ok())
                .is_some_and(|metadata| Timestamp::ctime(&metadata) < self.started)
        };
        self.trusted.get(&file.key).is_none()
            && current.stamp.changed < self.started
            && (file.name == ".git" || (is_old_directory() && is_old_repository()))
    }

    fn trust(&mut self, file: &GitFile, version: FileVersion, trusted_as: TrustedAs) {
        if self.trusted.insert(&file.key, version, trusted_as) {
            self.accepted.remove(&file.path);
        }
    }
}

/// Moves the directory at `path` into `root`, under a quarantine name, and returns its new path.
fn move_to_root(path: &Path, root: &Path) -> io::Result<PathBuf> {
    let (parent, name) = path
        .parent()
        .zip(path.file_name())
        .ok_or(ErrorKind::InvalidInput)?;
    let parent = Directory::open(parent)?;
    let root = Directory::open(root)?;
    for directory in [&parent, &root, &parent.child(name)?] {
        directory.add_permissions(libc::S_IRWXU)?;
    }
    let new_name = root.quarantine_name(name);
    fs::rename(parent.entry_path(name), root.entry_path(&new_name))?;
    Ok(root.path.join(new_name))
}
