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

use super::activity::Activity;
use super::watcher::{Interest, Watcher, is_among_repositories, is_too_deep};
use super::{Assignment, Bounds, Outcome, Stop};
use crate::plan::Resolved;
use crate::review::directory::{Directory, Identity, is_aside};
use crate::review::harmless::{Changes, is_lfs_hook, is_preference};
use crate::review::obeyed::{Obeyed, Role};
use crate::review::report::{REVIEW, Report, listed};
use crate::review::survey::{Move, Scope, Stamp, Time};
use crate::review::{record, shelter};

/// git runs only what is directly in the hooks directory, but a hook may run what is in a directory beside it.
const HOOK_LEVELS: usize = 3;
/// How often a configuration that is being rewritten is read again, before it is replaced regardless.
const ATTEMPTS: usize = 8;

/// Who wrote what is about to be read.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Author {
    User,
    /// The user, by all signs, but the sandbox could reach the file for a moment.
    UserUnprotected,
    Unknown,
}

pub(super) struct Judge {
    pub(super) watcher: Watcher,
    pub(super) activity: Activity,
    /// The paths that a mount protects at the moment.
    pub(super) protected: HashSet<PathBuf>,
    pub(super) stopped: Option<Stop>,
    scope: Scope,
    began: Time,
    bounds: Bounds,
    /// The user's versions of git's files, by directory and name, so that they are found after a directory has moved.
    users: HashMap<(Identity, OsString), Versions>,
    kept_bytes: usize,
    reversals: HashMap<PathBuf, usize>,
    /// The harmless changes to configurations that were there at the start.
    accepted: HashMap<PathBuf, Settings>,
    pub(super) report: Report,
    record: PathBuf,
}

#[derive(Clone)]
struct Versions {
    /// The file as the run found it.
    first: Option<Version>,
    latest: Version,
}

#[derive(Clone)]
struct Version {
    /// A file's content or a link's target, unless it is too large to keep.
    text: Option<Vec<u8>>,
    mode: u32,
    stamp: Stamp,
    /// Where a pointer leads, which can change without its text.
    target: Option<PathBuf>,
}

/// A file that is being judged.
struct Subject {
    directory: Directory,
    name: OsString,
    role: Role,
    /// The path by which git knows it, which differs for a configuration in a shelter.
    path: PathBuf,
    key: (Identity, OsString),
}

/// What is wrong with a file, and what is to take its place.
#[derive(Default)]
struct Offence {
    replacement: Option<Version>,
    details: Vec<String>,
}

impl Judge {
    pub(super) fn new(assignment: &Assignment, watcher: Watcher) -> Judge {
        Judge {
            watcher,
            activity: Activity::default(),
            protected: HashSet::new(),
            stopped: None,
            scope: assignment.scope.clone(),
            began: assignment.began,
            bounds: assignment.bounds,
            users: HashMap::new(),
            kept_bytes: 0,
            reversals: HashMap::new(),
            accepted: HashMap::new(),
            report: Report::new(&assignment.scope.root),
            record: assignment.record.clone(),
        }
    }

    /// Judges the `.git` in `path`, and the files of `path` itself if git would take it for a git directory.
    pub(super) fn examine(&mut self, path: &Path, author: Author) {
        let Some(directory) = self.open(path) else { return };
        let has = |name: &str| directory.entry(name).is_some();
        if directory.entry(".git").is_some_and(|found| !found.is_dir()) {
            self.watcher.watch(&directory, Interest::Files);
            self.file(&path.join(".git"), Role::Pointer, author);
        }
        let has_objects = || has("objects") && has("refs");
        // A `.git` counts even while it is broken, since the user may repair it.
        let is_repository = path.ends_with(".git")
            || (has("HEAD") && (has("commondir") || has_objects()))
            || (has("worktrees") && has_objects());
        if is_repository {
            self.watcher.watch(&directory, Interest::Files);
            self.file(&path.join("commondir"), Role::Pointer, author);
            self.file(&path.join("config"), Role::Config, author);
            self.file(&path.join("config.worktree"), Role::Config, author);
            self.hooks(&path.join("hooks"), path, HOOK_LEVELS, author);
            ["modules", "worktrees"].iter().for_each(|name| self.file(&path.join(name), Role::Hook, author));
        } else if is_among_repositories(path) {
            // `git submodule update` would follow a link here to a git directory outside the project.
            for entry in directory.list().into_iter().flatten().flatten() {
                if entry.file_type().is_ok_and(|kind| kind.is_symlink())
                    && !is_aside(&entry.file_name())
                    && !is_symlink_probe(&entry.path())
                {
                    self.file(&path.join(entry.file_name()), Role::Hook, author);
                }
            }
        }
    }

    pub(super) fn obeyed(&mut self, Obeyed { path, role }: &Obeyed, author: Author) {
        if let Some(parent) = path.parent().and_then(|parent| self.open(parent)) {
            self.watcher.watch(&parent, Interest::Files);
        }
        match role {
            Role::Hook => self.hooks(path, &self.scope.root.clone(), HOOK_LEVELS, author),
            _ => self.file(path, *role, author),
        }
    }

    /// Sets aside a new link among git's own files. The host's git would write through it, to any file of the user's.
    pub(super) fn link(&mut self, path: &Path) {
        let Some(subject) = self.subject(path, Role::Hook).filter(|_| !self.is_exempt(path)) else { return };
        let Some(now) = self.read(&subject).filter(|now| !now.is_file()) else { return };
        // With `core.preferSymlinkRefs`, git makes this one itself.
        let is_head = subject.name == "HEAD"
            && now.text.as_ref().is_some_and(|to| to.starts_with(b"refs/") && !to.windows(2).any(|two| two == b".."));
        let is_users = self.users.get(&subject.key).is_some_and(|known| known.latest.is_same(&now));
        if is_head || is_users || is_symlink_probe(&subject.directory.at(&subject.name)) {
            return;
        }
        if self.activity.has_slept_since(now.stamp.changed) {
            return self.keep(&subject, now, false);
        }
        let moved = subject.directory.set_aside(&subject.name);
        self.announce(path, "is a new link, which your git would write through", moved, Vec::new());
    }

    pub(super) fn follow(&mut self, moved: &Move) {
        self.scope.follow(moved);
        self.protected = self.protected.drain().map(|path| moved.applied(path)).collect();
        self.watcher.follow(moved);
    }

    /// Takes a protected file's version for the user's, if `is_still_protected` once it has been read.
    pub(super) fn remember(&mut self, obeyed: &Obeyed, is_still_protected: impl FnOnce() -> bool) {
        let Some(subject) = self.subject(&obeyed.path, obeyed.role) else { return };
        if let Some(version) = self.read(&subject).filter(|_| is_still_protected()) {
            self.keep(&subject, version, true);
        }
    }

    /// Moves a directory that is too deep to be searched to where it can be.
    pub(super) fn move_to_top(&mut self, path: &Path) {
        let moved = || {
            let (parent, name) = path.parent().zip(path.file_name()).ok_or(ErrorKind::InvalidInput)?;
            let (parent, top) = (Directory::open(parent)?, Directory::open(&self.scope.root)?);
            [&parent, &top, &parent.child(name)?].iter().try_for_each(|directory| directory.permit(0o700))?;
            let aside = top.aside_name(name);
            fs::rename(parent.at(name), top.at(&aside)).map(|()| top.path.join(aside))
        };
        let moved = moved();
        if let Ok(aside) = &moved {
            self.watcher.search(aside.clone());
        }
        self.announce(path, "is too deep to be searched for repositories", moved, Vec::new());
    }

    pub(super) fn conclude(&mut self) -> Outcome {
        let mut accepted: Vec<_> = self.accepted.drain().collect();
        accepted.sort();
        accepted.iter().for_each(|(path, harmless)| self.report.kept(path, harmless));
        record::save_findings(&self.record, &self.report.text, true);
        Outcome {
            findings: self.report.text.clone(),
            stopped: self.stopped,
            cut_short: self.watcher.cut_short,
            moved: None,
        }
    }

    fn open(&mut self, path: &Path) -> Option<Directory> {
        let opened = Directory::open(path);
        let is_closed = match &opened {
            Ok(directory) => directory.metadata().is_ok_and(|found| found.mode() & 0o100 == 0),
            Err(error) => error.kind() == ErrorKind::PermissionDenied,
        };
        if is_closed {
            self.watcher.missed();
        }
        opened.ok()
    }

    fn is_exempt(&self, path: &Path) -> bool {
        self.protected.contains(path) || self.scope.is_lifted(path)
    }

    fn hooks(&mut self, path: &Path, repository: &Path, levels: usize, author: Author) {
        if self.is_exempt(path) {
            return;
        }
        let Some(directory) = self.open(path) else { return self.file(path, Role::Hook, author) };
        self.watcher.watch(&directory, Interest::PartOf(repository.into()));
        for entry in directory.list().into_iter().flatten().flatten() {
            let name = entry.file_name();
            if is_aside(&name) || name.as_bytes().ends_with(b".sample") {
                continue;
            }
            if !entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                self.file(&path.join(name), Role::Hook, author);
            } else if levels > 1 {
                self.hooks(&path.join(name), repository, levels - 1, author);
            }
        }
    }

    fn file(&mut self, path: &Path, role: Role, author: Author) {
        if self.is_exempt(path) {
            return;
        }
        for attempt in 1..=ATTEMPTS {
            let Some(subject) = self.subject(path, role) else { return };
            let Some(now) = self.read(&subject) else { return };
            if author == Author::User || self.predates_run(&subject, &now) {
                return self.keep(&subject, now, true);
            }
            let Some(offence) = self.offence(&subject, &now) else { return };
            if self.activity.has_slept_since(now.stamp.changed) {
                return self.keep(&subject, now, false);
            }
            if author == Author::UserUnprotected {
                let what =
                    format_args!("was replaced from outside, which let the command reach it for a moment; {REVIEW}");
                self.report.say(path, what, offence.details);
                return self.keep(&subject, now, false);
            }
            let what = if self.users.contains_key(&subject.key) { "changed" } else { "is new" };
            match subject.withdraw(&now, offence.replacement.as_ref(), attempt == ATTEMPTS) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => std::thread::sleep(Duration::from_millis(2)),
                moved => {
                    return self.announce(path, &format!("{what}, and could run a program"), moved, offence.details);
                }
            }
        }
    }

    fn subject(&mut self, path: &Path, role: Role) -> Option<Subject> {
        let (mut directory, name) = (self.open(path.parent()?)?, path.file_name()?.to_owned());
        directory.entry(&name)?;
        let key = (Identity::of(&directory.metadata().ok()?), name.clone());
        if role == Role::Config
            && name == "config"
            && shelter::is_linked(&directory)
            && let Ok(inner) = directory.child(shelter::NAME)
        {
            self.watcher.watch(&inner, Interest::PartOf(directory.path.clone()));
            directory = inner;
        }
        Some(Subject { directory, name, role, path: path.into(), key })
    }

    /// `None` if there is nothing that git would read.
    fn read(&self, subject: &Subject) -> Option<Version> {
        let Subject { directory, name, .. } = subject;
        let mut version = None;
        for _ in 0..ATTEMPTS {
            let before = directory.entry(name).filter(|found| !found.is_dir())?;
            let text = if before.is_symlink() {
                fs::read_link(directory.at(name)).ok().map(|target| target.into_os_string().into_vec())
            } else {
                directory.read(name, self.bounds.bytes / 8)
            };
            // The time of change is taken afterwards, so that it is never older than the text.
            let stamp = Stamp::of(&directory.entry(name)?);
            version = Some(Version { text, mode: before.mode(), stamp, target: None }.followed(subject));
            if stamp == Stamp::of(&before) {
                break;
            }
        }
        version
    }

    /// For a repository that the survey at the start did not reach. Its directory must be unchanged too, or the
    /// sandbox could move a file that an earlier run prepared into place.
    fn predates_run(&self, subject: &Subject, now: &Version) -> bool {
        let is_old_directory = || subject.directory.metadata().is_ok_and(|found| Time::changed(&found) < self.began);
        let is_old_repository = || {
            let above = subject.path.ancestors().skip(1).find(|above| above.join("HEAD").symlink_metadata().is_ok());
            above.and_then(|git| git.metadata().ok()).is_some_and(|found| Time::changed(&found) < self.began)
        };
        !self.users.contains_key(&subject.key)
            && now.stamp.changed < self.began
            && (subject.name == ".git" || (is_old_directory() && is_old_repository()))
    }

    fn keep(&mut self, subject: &Subject, mut version: Version, is_first: bool) {
        let known = self.users.remove(&subject.key);
        if known.is_none() && self.users.len() >= self.bounds.entries {
            return;
        }
        let length = |version: &Version| version.text.as_ref().map_or(0, Vec::len);
        self.kept_bytes -= known.as_ref().map_or(0, |known| length(&known.latest));
        if self.kept_bytes + length(&version) > self.bounds.bytes / 2 {
            version.text = None;
        }
        self.kept_bytes += length(&version);
        let first = if is_first { Some(version.clone()) } else { known.and_then(|known| known.first) };
        self.accepted.remove(&subject.path);
        self.users.insert(subject.key.clone(), Versions { first, latest: version });
    }

    fn offence(&mut self, subject: &Subject, now: &Version) -> Option<Offence> {
        let known = self.users.get(&subject.key);
        if known.is_some_and(|known| known.first.iter().chain([&known.latest]).any(|users| users.is_same(now))) {
            return None;
        }
        // A file is empty for a moment whenever it is written.
        if now.is_file() && now.text.as_ref().is_some_and(Vec::is_empty) {
            return None;
        }
        // A pointer that has only come to lead elsewhere has no better version to go back to.
        let earlier = known.map(|known| &known.latest).filter(|it| it.text != now.text || it.mode != now.mode);
        let whole = Offence { replacement: earlier.cloned(), details: Vec::new() };
        match subject.role {
            Role::Hook if now.is_file() && now.text.as_deref().is_some_and(is_lfs_hook) => None,
            Role::Pointer if self.is_safe_pointer(subject, now) => None,
            Role::Hook | Role::Pointer => Some(whole),
            Role::Config => {
                let Some(config) = now.text.as_deref().filter(|_| now.is_file()).and_then(Config::parse) else {
                    return Some(whole);
                };
                let first = known.and_then(|known| known.first.as_ref()).map(Version::settings).unwrap_or_default();
                let before = known.map(|known| known.latest.settings()).unwrap_or_default();
                let git = subject.path.parent()?;
                let Changes { harmless, mut other } = Changes::between(&before, &config.settings(), git, &self.scope);
                other.retain(|key, values| !values.is_empty() && !is_preference(key) && first.get(key) != Some(values));
                if known.is_some() {
                    self.accepted.insert(subject.path.clone(), harmless);
                }
                if other.is_empty() {
                    return None;
                }
                let undone = other.keys().map(|key| (key.clone(), before.get(key).cloned().unwrap_or_default()));
                let replacement = Version { text: Some(config.with(&undone.collect())), ..now.clone() };
                Some(Offence { replacement: Some(replacement), details: listed(&other).collect() })
            }
        }
    }

    /// Every repository in the project is judged, so a pointer may lead to any of them.
    fn is_safe_pointer(&self, subject: &Subject, now: &Version) -> bool {
        let Some(text) = &now.text else { return false };
        let Some(parent) = subject.path.parent() else { return false };
        let is_inside = |target: &PathBuf| self.scope.holds(target) && !is_too_deep(target, &self.scope);
        if subject.name != ".git" {
            let is_worktree = parent.parent().is_some_and(|above| above.ends_with("worktrees"));
            return now.is_file() && text == b"../..\n" && is_worktree && now.target.as_ref().is_some_and(is_inside);
        }
        if now.is_file() && !text.starts_with(b"gitdir: ") {
            return true;
        }
        // The user may add a worktree of another repository here, which the sandbox cannot make point back.
        let points_back = |target: &PathBuf| {
            !target.starts_with(&self.scope.state) && crate::plan::repository::linked(parent).is_some()
        };
        now.target
            .as_ref()
            .is_some_and(|target| is_inside(target) || (!self.scope.holds(target) && points_back(target)))
    }

    fn announce(&mut self, path: &Path, what: &str, moved: io::Result<PathBuf>, details: Vec<String>) {
        if moved.as_ref().is_err_and(|error| error.kind() == ErrorKind::NotFound) {
            return;
        }
        // Past the bound the sandbox has been stopped, and the rest is set aside without a word.
        let total: usize = self.reversals.values().sum();
        if total > self.bounds.reversals && moved.is_ok() {
            return;
        }
        let repeats = self.reversals.entry(path.into()).or_default();
        *repeats += 1;
        let stop = match &moved {
            Err(_) => Some(Stop::Failure),
            Ok(_) if *repeats > self.bounds.repeats => Some(Stop::Repeats),
            Ok(_) => (total >= self.bounds.reversals).then_some(Stop::Reversals),
        };
        self.stopped = self.stopped.or(stop);
        match moved {
            Ok(aside) => {
                let what = format!("{what}. That version is now {}", self.report.name(&aside));
                self.report.say(path, what, details);
            }
            Err(error) => {
                self.report.say(path, format_args!("{what}. It could not be moved ({error}); {REVIEW}"), details)
            }
        }
        record::save_findings(&self.record, &self.report.text, false);
    }
}

/// Whether this is the link with which `git init` finds out if links work, and which it removes at once. Were it set
/// aside first, git would conclude that they do not.
fn is_symlink_probe(path: &Path) -> bool {
    let has_its_name = path.file_name().is_some_and(|name| name.len() == "tXXXXXX".len() && name.as_bytes()[0] == b't');
    has_its_name && fs::read_link(path).ok().is_none_or(|target| target == Path::new("testing"))
}

impl Subject {
    /// Sets the file aside, and puts `replacement` in its place. Unless `is_forced`, it fails with `WouldBlock` while
    /// a git is writing the file, whose harmless change would be lost.
    fn withdraw(&self, judged: &Version, replacement: Option<&Version>, is_forced: bool) -> io::Result<PathBuf> {
        let Subject { directory, name, .. } = self;
        let Some(Version { text: Some(text), mode, .. }) = replacement else { return directory.set_aside(name) };
        directory.permit(0o700)?;
        let staged = directory.aside_name(name);
        if directory.create(&staged, *mode, text).is_err() {
            // On a full disk, a rename still takes the file out of effect and loses nothing.
            return directory.set_aside(name);
        }
        let mut lock = name.clone();
        lock.push(".lock");
        let is_unchanged = directory.entry(name).is_some_and(|found| Stamp::of(&found) == judged.stamp);
        if !is_forced && (!is_unchanged || directory.entry(lock).is_some()) {
            fs::remove_file(directory.at(&staged))?;
            return Err(ErrorKind::WouldBlock.into());
        }
        if directory.exchange(&staged, directory, name).is_ok() {
            return Ok(directory.path.join(staged));
        }
        let aside = directory.set_aside(name);
        fs::rename(directory.at(&staged), directory.at(name)).and(aside)
    }
}

impl Version {
    fn is_file(&self) -> bool {
        self.mode & libc::S_IFMT == libc::S_IFREG
    }

    fn is_same(&self, other: &Version) -> bool {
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
    fn followed(mut self, subject: &Subject) -> Version {
        let (Role::Pointer, Some(text), Some(parent)) = (subject.role, &self.text, subject.path.parent()) else {
            return self;
        };
        let mut line = text.as_slice();
        if self.is_file() {
            line = line.strip_suffix(b"\n").unwrap_or(line);
        }
        if self.is_file() && subject.name == ".git" {
            line = line.strip_prefix(b"gitdir: ").unwrap_or(line);
        }
        let followed = Resolved::new(&parent.join(OsStr::from_bytes(line)));
        // git drops a CR or what follows a NUL, and a link such as /proc/self/cwd differs from process to process.
        let is_certain =
            !line.iter().any(u8::is_ascii_control) && followed.links.iter().all(|(link, _)| !link.starts_with("/proc"));
        self.target = is_certain.then_some(followed.path);
        self
    }
}
