//! Deciding whether a file of git's may stay as it is, and setting it aside if not.

use std::collections::{HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use weir_l7::git::config::{Config, Settings};

use super::activity::ActivityTracker;
use super::watcher::{WatchKind, Watcher, is_in_modules_or_worktrees, is_too_deep};
use super::{MonitorConfig, MonitorLimits, MonitorOutcome, StopReason};
use crate::plan::ResolvedPath;
use crate::review::directory::{Directory, FileId, is_quarantined};
use crate::review::harmless::{ConfigChanges, is_lfs_hook, is_preference};
use crate::review::obeyed::{GitRole, SensitivePath};
use crate::review::report::{REVIEW_ADVICE, Report, format_settings};
use crate::review::survey::{ChangeStamp, GuardScope, ProjectMove, Timestamp};
use crate::review::{record, shelter};

/// git runs only what is directly in the hooks directory, but a hook may run what is in a directory beside it.
const HOOK_DEPTH: usize = 3;
/// How often a configuration that is being rewritten is read again, before it is replaced regardless.
const MAX_ATTEMPTS: usize = 8;

/// Who wrote what is about to be read.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Author {
    User,
    /// The user, by all signs, but the sandbox could reach the file for a moment.
    UserUnprotected,
    Unknown,
}

pub(super) struct Enforcer {
    pub(super) watcher: Watcher,
    pub(super) activity: ActivityTracker,
    /// The paths that a mount protects at the moment.
    pub(super) protected: HashSet<PathBuf>,
    pub(super) stop_reason: Option<StopReason>,
    scope: GuardScope,
    started: Timestamp,
    limits: MonitorLimits,
    /// The user's versions of git's files, by directory and name, so that they are found after a directory has moved.
    trusted: HashMap<(FileId, OsString), TrustedVersions>,
    trusted_bytes: usize,
    reversals: HashMap<PathBuf, usize>,
    /// The harmless changes to configurations that were there at the start.
    accepted: HashMap<PathBuf, Settings>,
    pub(super) report: Report,
    record_dir: PathBuf,
}

#[derive(Clone)]
struct TrustedVersions {
    /// The file as the run found it.
    first: Option<FileVersion>,
    latest: FileVersion,
}

#[derive(Clone)]
struct FileVersion {
    /// A file's content or a link's target, unless it is too large to keep.
    text: Option<Vec<u8>>,
    mode: u32,
    stamp: ChangeStamp,
    /// Where a pointer leads, which can change without its text.
    target: Option<PathBuf>,
}

/// A file that is being judged.
struct GitFile {
    directory: Directory,
    name: OsString,
    role: GitRole,
    /// The path by which git knows it, which differs for a configuration in a shelter.
    path: PathBuf,
    key: (FileId, OsString),
}

/// What is wrong with a file, and what is to take its place.
#[derive(Default)]
struct Violation {
    replacement: Option<FileVersion>,
    details: Vec<String>,
}

impl Enforcer {
    pub(super) fn new(config: &MonitorConfig, watcher: Watcher) -> Enforcer {
        Enforcer {
            watcher,
            activity: ActivityTracker::default(),
            protected: HashSet::new(),
            stop_reason: None,
            scope: config.scope.clone(),
            started: config.started,
            limits: config.limits,
            trusted: HashMap::new(),
            trusted_bytes: 0,
            reversals: HashMap::new(),
            accepted: HashMap::new(),
            report: Report::new(&config.scope.root),
            record_dir: config.record_dir.clone(),
        }
    }

    /// Judges the `.git` in `path`, and the files of `path` itself if git would take it for a git directory.
    pub(super) fn check_directory(&mut self, path: &Path, author: Author) {
        let Some(directory) = self.open(path) else { return };
        let has = |name: &str| directory.entry_metadata(name).is_some();
        if directory.entry_metadata(".git").is_some_and(|metadata| !metadata.is_dir()) {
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
            ["modules", "worktrees"].iter().for_each(|name| self.check_file(&path.join(name), GitRole::Hook, author));
        } else if is_in_modules_or_worktrees(path) {
            // `git submodule update` would follow a link here to a git directory outside the project.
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

    pub(super) fn check_sensitive_path(&mut self, SensitivePath { path, role }: &SensitivePath, author: Author) {
        if let Some(parent) = path.parent().and_then(|parent| self.open(parent)) {
            self.watcher.watch(&parent, WatchKind::GitFiles);
        }
        match role {
            GitRole::Hook => self.check_hooks(path, &self.scope.root.clone(), HOOK_DEPTH, author),
            _ => self.check_file(path, *role, author),
        }
    }

    /// Sets aside a new link among git's own files. The host's git would write through it, to any file of the user's.
    pub(super) fn check_symlink(&mut self, path: &Path) {
        let Some(file) = self.open_git_file(path, GitRole::Hook).filter(|_| !self.is_exempt(path)) else { return };
        let Some(current) = self.read_version(&file).filter(|current| !current.is_file()) else { return };
        // With `core.preferSymlinkRefs`, git makes this one itself.
        let is_head = file.name == "HEAD"
            && current
                .text
                .as_ref()
                .is_some_and(|to| to.starts_with(b"refs/") && !to.windows(2).any(|two| two == b".."));
        let is_trusted = self.trusted.get(&file.key).is_some_and(|known| known.latest.matches(&current));
        if is_head || is_trusted || is_symlink_probe(&file.directory.entry_path(&file.name)) {
            return;
        }
        if self.activity.is_idle_since(current.stamp.changed) {
            return self.trust(&file, current, false);
        }
        let moved = file.directory.quarantine(&file.name);
        self.record_quarantine(path, "is a new link, which your git would write through", moved, Vec::new());
    }

    pub(super) fn follow_move(&mut self, moved: &ProjectMove) {
        self.scope.follow_move(moved);
        self.protected = self.protected.drain().map(|path| moved.applied(path)).collect();
        self.watcher.follow_move(moved);
    }

    /// Takes a protected file's version for the user's, if `is_still_protected` once it has been read.
    pub(super) fn trust_protected_file(&mut self, obeyed: &SensitivePath, is_still_protected: impl FnOnce() -> bool) {
        let Some(file) = self.open_git_file(&obeyed.path, obeyed.role) else { return };
        if let Some(version) = self.read_version(&file).filter(|_| is_still_protected()) {
            self.trust(&file, version, true);
        }
    }

    /// Moves a directory that is too deep to be searched to where it can be.
    pub(super) fn quarantine_deep_directory(&mut self, path: &Path) {
        let moved = || {
            let (parent, name) = path.parent().zip(path.file_name()).ok_or(ErrorKind::InvalidInput)?;
            let (parent, top) = (Directory::open(parent)?, Directory::open(&self.scope.root)?);
            [&parent, &top, &parent.child(name)?].iter().try_for_each(|directory| directory.add_permissions(0o700))?;
            let new_path = top.quarantine_name(name);
            fs::rename(parent.entry_path(name), top.entry_path(&new_path)).map(|()| top.path.join(new_path))
        };
        let moved = moved();
        if let Ok(new_path) = &moved {
            self.watcher.search(new_path.clone());
        }
        self.record_quarantine(path, "is too deep to be searched for repositories", moved, Vec::new());
    }

    pub(super) fn finish(&mut self) -> MonitorOutcome {
        let mut accepted: Vec<_> = self.accepted.drain().collect();
        accepted.sort();
        accepted.iter().for_each(|(path, harmless)| self.report.add_merged_settings(path, harmless));
        record::save_findings(&self.record_dir, &self.report.text, true);
        MonitorOutcome {
            findings: self.report.text.clone(),
            stop_reason: self.stop_reason,
            is_truncated: self.watcher.is_truncated,
            moved: None,
        }
    }

    fn open(&mut self, path: &Path) -> Option<Directory> {
        let opened = Directory::open(path);
        let is_closed = match &opened {
            Ok(directory) => directory.metadata().is_ok_and(|metadata| metadata.mode() & 0o100 == 0),
            Err(error) => error.kind() == ErrorKind::PermissionDenied,
        };
        if is_closed {
            self.watcher.mark_blind_spot();
        }
        opened.ok()
    }

    fn is_exempt(&self, path: &Path) -> bool {
        self.protected.contains(path) || self.scope.is_exempt(path)
    }

    fn check_hooks(&mut self, path: &Path, repository: &Path, depth: usize, author: Author) {
        if self.is_exempt(path) {
            return;
        }
        let Some(directory) = self.open(path) else { return self.check_file(path, GitRole::Hook, author) };
        self.watcher.watch(&directory, WatchKind::PartOf(repository.into()));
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

    fn check_file(&mut self, path: &Path, role: GitRole, author: Author) {
        if self.is_exempt(path) {
            return;
        }
        for attempt in 1..=MAX_ATTEMPTS {
            let Some(file) = self.open_git_file(path, role) else { return };
            let Some(current) = self.read_version(&file) else { return };
            if author == Author::User || self.predates_run(&file, &current) {
                return self.trust(&file, current, true);
            }
            let Some(violation) = self.find_violation(&file, &current) else { return };
            if self.activity.is_idle_since(current.stamp.changed) {
                return self.trust(&file, current, false);
            }
            if author == Author::UserUnprotected {
                let message = format_args!(
                    "was replaced from outside, which let the command reach it for a moment; {REVIEW_ADVICE}"
                );
                self.report.add(path, message, violation.details);
                return self.trust(&file, current, false);
            }
            let message = if self.trusted.contains_key(&file.key) { "changed" } else { "is new" };
            match file.quarantine(&current, violation.replacement.as_ref(), attempt == MAX_ATTEMPTS) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => std::thread::sleep(Duration::from_millis(2)),
                moved => {
                    return self.record_quarantine(
                        path,
                        &format!("{message}, and could run a program"),
                        moved,
                        violation.details,
                    );
                }
            }
        }
    }

    fn open_git_file(&mut self, path: &Path, role: GitRole) -> Option<GitFile> {
        let (mut directory, name) = (self.open(path.parent()?)?, path.file_name()?.to_owned());
        directory.entry_metadata(&name)?;
        let key = (FileId::of(&directory.metadata().ok()?), name.clone());
        if role == GitRole::Config
            && name == "config"
            && shelter::is_relocated(&directory)
            && let Ok(inner) = directory.child(shelter::DIRECTORY_NAME)
        {
            self.watcher.watch(&inner, WatchKind::PartOf(directory.path.clone()));
            directory = inner;
        }
        Some(GitFile { directory, name, role, path: path.into(), key })
    }

    /// `None` if there is nothing that git would read.
    fn read_version(&self, file: &GitFile) -> Option<FileVersion> {
        let GitFile { directory, name, .. } = file;
        let mut version = None;
        for _ in 0..MAX_ATTEMPTS {
            let before = directory.entry_metadata(name).filter(|metadata| !metadata.is_dir())?;
            let text = if before.is_symlink() {
                fs::read_link(directory.entry_path(name)).ok().map(|target| target.into_os_string().into_vec())
            } else {
                directory.read(name, self.limits.bytes / 8)
            };
            // The time of change is taken afterwards, so that it is never older than the text.
            let stamp = ChangeStamp::of(&directory.entry_metadata(name)?);
            version = Some(FileVersion { text, mode: before.mode(), stamp, target: None }.with_pointer_target(file));
            if stamp == ChangeStamp::of(&before) {
                break;
            }
        }
        version
    }

    /// For a repository that the survey at the start did not reach. Its directory must be unchanged too, or the
    /// sandbox could move a file that an earlier run prepared into place.
    fn predates_run(&self, file: &GitFile, current: &FileVersion) -> bool {
        let is_old_directory =
            || file.directory.metadata().is_ok_and(|metadata| Timestamp::ctime(&metadata) < self.started);
        let is_old_repository = || {
            let ancestor =
                file.path.ancestors().skip(1).find(|ancestor| ancestor.join("HEAD").symlink_metadata().is_ok());
            ancestor
                .and_then(|git| git.metadata().ok())
                .is_some_and(|metadata| Timestamp::ctime(&metadata) < self.started)
        };
        !self.trusted.contains_key(&file.key)
            && current.stamp.changed < self.started
            && (file.name == ".git" || (is_old_directory() && is_old_repository()))
    }

    fn trust(&mut self, file: &GitFile, mut version: FileVersion, is_first: bool) {
        let known = self.trusted.remove(&file.key);
        if known.is_none() && self.trusted.len() >= self.limits.entries {
            return;
        }
        let length = |version: &FileVersion| version.text.as_ref().map_or(0, Vec::len);
        self.trusted_bytes -= known.as_ref().map_or(0, |known| length(&known.latest));
        if self.trusted_bytes + length(&version) > self.limits.bytes / 2 {
            version.text = None;
        }
        self.trusted_bytes += length(&version);
        let first = if is_first { Some(version.clone()) } else { known.and_then(|known| known.first) };
        self.accepted.remove(&file.path);
        self.trusted.insert(file.key.clone(), TrustedVersions { first, latest: version });
    }

    fn find_violation(&mut self, file: &GitFile, current: &FileVersion) -> Option<Violation> {
        let known = self.trusted.get(&file.key);
        if known.is_some_and(|known| known.first.iter().chain([&known.latest]).any(|version| version.matches(current)))
        {
            return None;
        }
        // A file is empty for a moment whenever it is written.
        if current.is_file() && current.text.as_ref().is_some_and(Vec::is_empty) {
            return None;
        }
        // A pointer that has only come to lead elsewhere has no better version to go back to.
        let earlier = known.map(|known| &known.latest).filter(|it| it.text != current.text || it.mode != current.mode);
        let revert_file = Violation { replacement: earlier.cloned(), details: Vec::new() };
        match file.role {
            GitRole::Hook if current.is_file() && current.text.as_deref().is_some_and(is_lfs_hook) => None,
            GitRole::Pointer if self.is_safe_pointer(file, current) => None,
            GitRole::Hook | GitRole::Pointer => Some(revert_file),
            GitRole::Config => {
                let Some(config) = current.text.as_deref().filter(|_| current.is_file()).and_then(Config::parse) else {
                    return Some(revert_file);
                };
                let first = known.and_then(|known| known.first.as_ref()).map(FileVersion::settings).unwrap_or_default();
                let before = known.map(|known| known.latest.settings()).unwrap_or_default();
                let git = file.path.parent()?;
                let ConfigChanges { harmless, mut other } =
                    ConfigChanges::between(&before, &config.settings(), git, &self.scope);
                other.retain(|key, values| !values.is_empty() && !is_preference(key) && first.get(key) != Some(values));
                if known.is_some() {
                    self.accepted.insert(file.path.clone(), harmless);
                }
                if other.is_empty() {
                    return None;
                }
                let undone = other.keys().map(|key| (key.clone(), before.get(key).cloned().unwrap_or_default()));
                let replacement = FileVersion { text: Some(config.with(&undone.collect())), ..current.clone() };
                Some(Violation { replacement: Some(replacement), details: format_settings(&other).collect() })
            }
        }
    }

    /// Every repository in the project is judged, so a pointer may lead to any of them.
    fn is_safe_pointer(&self, file: &GitFile, current: &FileVersion) -> bool {
        let Some(text) = &current.text else { return false };
        let Some(parent) = file.path.parent() else { return false };
        let is_inside = |target: &PathBuf| self.scope.contains(target) && !is_too_deep(target, &self.scope);
        if file.name != ".git" {
            let is_worktree = parent.parent().is_some_and(|ancestor| ancestor.ends_with("worktrees"));
            return current.is_file()
                && text == b"../..\n"
                && is_worktree
                && current.target.as_ref().is_some_and(is_inside);
        }
        if current.is_file() && !text.starts_with(b"gitdir: ") {
            return true;
        }
        // The user may add a worktree of another repository here, which the sandbox cannot make point back.
        let points_back = |target: &PathBuf| {
            !target.starts_with(&self.scope.state_dir) && crate::plan::repository::linked_git_dir(parent).is_some()
        };
        current
            .target
            .as_ref()
            .is_some_and(|target| is_inside(target) || (!self.scope.contains(target) && points_back(target)))
    }

    fn record_quarantine(&mut self, path: &Path, message: &str, moved: io::Result<PathBuf>, details: Vec<String>) {
        if moved.as_ref().is_err_and(|error| error.kind() == ErrorKind::NotFound) {
            return;
        }
        // Past the bound the sandbox has been stopped, and the rest is set aside without a word.
        let total: usize = self.reversals.values().sum();
        if total > self.limits.reversals && moved.is_ok() {
            return;
        }
        let repeats = self.reversals.entry(path.into()).or_default();
        *repeats += 1;
        let stop = match &moved {
            Err(_) => Some(StopReason::QuarantineFailed),
            Ok(_) if *repeats > self.limits.repeats => Some(StopReason::Repeats),
            Ok(_) => (total >= self.limits.reversals).then_some(StopReason::Reversals),
        };
        self.stop_reason = self.stop_reason.or(stop);
        match moved {
            Ok(new_path) => {
                let message = format!("{message}. That version is now {}", self.report.display_path(&new_path));
                self.report.add(path, message, details);
            }
            Err(error) => self.report.add(
                path,
                format_args!("{message}. It could not be moved ({error}); {REVIEW_ADVICE}"),
                details,
            ),
        }
        record::save_findings(&self.record_dir, &self.report.text, false);
    }
}

/// Whether this is the link with which `git init` finds out if links work, and which it removes at once. Were it set
/// aside first, git would conclude that they do not.
fn is_symlink_probe(path: &Path) -> bool {
    let has_its_name = path.file_name().is_some_and(|name| name.len() == "tXXXXXX".len() && name.as_bytes()[0] == b't');
    has_its_name && fs::read_link(path).ok().is_none_or(|target| target == Path::new("testing"))
}

impl GitFile {
    /// Sets the file aside, and puts `replacement` in its place. Unless `is_forced`, it fails with `WouldBlock` while
    /// a git is writing the file, whose harmless change would be lost.
    fn quarantine(
        &self,
        checked: &FileVersion,
        replacement: Option<&FileVersion>,
        is_forced: bool,
    ) -> io::Result<PathBuf> {
        let GitFile { directory, name, .. } = self;
        let Some(FileVersion { text: Some(text), mode, .. }) = replacement else { return directory.quarantine(name) };
        directory.add_permissions(0o700)?;
        let staged = directory.quarantine_name(name);
        if directory.create(&staged, *mode, text).is_err() {
            // On a full disk, a rename still takes the file out of effect and loses nothing.
            return directory.quarantine(name);
        }
        let mut lock = name.clone();
        lock.push(".lock");
        let is_unchanged =
            directory.entry_metadata(name).is_some_and(|metadata| ChangeStamp::of(&metadata) == checked.stamp);
        if !is_forced && (!is_unchanged || directory.entry_metadata(lock).is_some()) {
            fs::remove_file(directory.entry_path(&staged))?;
            return Err(ErrorKind::WouldBlock.into());
        }
        if directory.exchange(&staged, directory, name).is_ok() {
            return Ok(directory.path.join(staged));
        }
        let new_path = directory.quarantine(name);
        fs::rename(directory.entry_path(&staged), directory.entry_path(name)).and(new_path)
    }
}

impl FileVersion {
    fn is_file(&self) -> bool {
        self.mode & libc::S_IFMT == libc::S_IFREG
    }

    fn matches(&self, other: &FileVersion) -> bool {
        let same_content = match (&self.text, &other.text) {
            (Some(ours), Some(theirs)) => ours == theirs,
            _ => self.stamp == other.stamp,
        };
        same_content && self.mode == other.mode && self.target == other.target
    }

    fn settings(&self) -> Settings {
        let config = self.text.as_deref().filter(|_| self.is_file()).and_then(Config::parse);
        config.map(|config| config.settings()).unwrap_or_default()
    }

    /// Fills in where a pointer leads. It stays `None` if git might go somewhere else than we do.
    fn with_pointer_target(mut self, file: &GitFile) -> FileVersion {
        let (GitRole::Pointer, Some(text), Some(parent)) = (file.role, &self.text, file.path.parent()) else {
            return self;
        };
        let mut line = text.as_slice();
        if self.is_file() {
            line = line.strip_suffix(b"\n").unwrap_or(line);
        }
        if self.is_file() && file.name == ".git" {
            line = line.strip_prefix(b"gitdir: ").unwrap_or(line);
        }
        let followed = ResolvedPath::new(&parent.join(OsStr::from_bytes(line)));
        // git drops a CR or what follows a NUL, and a link such as /proc/self/cwd differs from process to process.
        let is_certain =
            !line.iter().any(u8::is_ascii_control) && followed.links.iter().all(|(link, _)| !link.starts_with("/proc"));
        self.target = is_certain.then_some(followed.path);
        self
    }
}
