//! Noticing where in a project git's files may have changed, by inotify and by searching.
//!
//! The search goes depth first and a few entries at a time. So its memory does not grow with the project, and an event
//! never waits for it to end.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::fs::{self, Permissions, ReadDir};
use std::io::ErrorKind;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use weir_limits::sandbox::GIT_DEPTH;

use super::Assignment;
use crate::review::directory::{Directory, is_aside};
use crate::review::survey::{Move, Scope, Time};

/// An entry with one of these names may make its directory a repository, or lead git to one.
const MARKERS: [&str; 3] = [".git", "head", "worktrees"];
/// The other names whose change may matter to git.
const PARTS: [&str; 9] =
    ["lfs", "modules", "objects", "refs", "commondir", "config", "config.worktree", "hooks", "weir"];
/// The directories of a repository in which git writes files. It writes to those at the top too.
const WRITTEN: [&str; 12] = [
    "info",
    "lfs",
    "logs",
    "modules",
    "objects",
    "rebase-apply",
    "rebase-merge",
    "refs",
    "reftable",
    "rr-cache",
    "sequencer",
    "worktrees",
];
/// These are judged with their repository, and may be links.
const JUDGED: [&str; 5] = ["commondir", "config", "config.worktree", "hooks", "weir"];
/// The entries that are searched, and the events that are read, before the guard acts on what they showed.
const BATCH: usize = 256;
/// The new directories that may wait their turn. Past this, the whole project is searched instead.
const ARRIVALS: usize = 4096;
/// A longer path leaves no room for git's own names below it.
const PATH_BYTES: usize = libc::PATH_MAX as usize - 512;

pub(super) struct Watcher {
    scope: Scope,
    began: Time,
    inotify: Option<OwnedFd>,
    watches: HashMap<i32, Watch>,
    max_watches: usize,
    /// The names, in lower case, whose events matter.
    names: HashSet<OsString>,
    /// What has happened at each path that a mount protects.
    writes: HashMap<PathBuf, Writes>,
    news: News,
    /// The directories that are being listed, innermost last.
    stack: Vec<Level>,
    arrivals: Vec<PathBuf>,
    to_recheck: Vec<PathBuf>,
    /// The unchanged directories that this search may still enter.
    allowance: usize,
    max_directories: usize,
    /// Whether there is a directory whose events do not arrive.
    is_partly_blind: bool,
    has_ended: bool,
    pub(super) cut_short: bool,
}

/// What the guard is to look at.
#[derive(Default)]
pub(super) struct News {
    /// Directories that may be a repository or have a `.git`.
    pub(super) directories: BTreeSet<PathBuf>,
    pub(super) too_deep: Vec<PathBuf>,
    /// Links that have come to be among git's own files.
    pub(super) links: Vec<PathBuf>,
    pub(super) concerns_git: bool,
}

/// Why a directory is watched.
#[derive(Clone, PartialEq)]
pub(super) enum Interest {
    /// A repository could appear in it.
    Arrivals,
    /// It has git's files in it.
    Files,
    /// Everything in it belongs to this repository, as hooks do.
    PartOf(PathBuf),
}

struct Watch {
    path: PathBuf,
    interest: Interest,
}

#[derive(Default)]
struct Writes {
    count: usize,
    /// A file that was made in place is written next, which is still one write.
    was_created: bool,
}

struct Level {
    directory: Directory,
    entries: ReadDir,
    /// Whether it, or a directory above it, has changed in this run.
    is_changed: bool,
    /// Whether it has been made or moved here in this run, so that even an old link in it is new in this place.
    has_arrived: bool,
    /// The mode to put back on a directory that had to be opened up.
    permissions: Option<Permissions>,
}

impl Watcher {
    pub(super) fn new(assignment: &Assignment) -> Watcher {
        let mounted = assignment.mounted.iter().map(|mounted| &mounted.obeyed);
        let mut names: HashSet<OsString> = MARKERS.iter().chain(&PARTS).map(OsString::from).collect();
        for obeyed in mounted.clone().chain(&assignment.watched) {
            let within = obeyed.path.strip_prefix(&assignment.scope.root).unwrap_or(&obeyed.path);
            names.extend(within.iter().map(OsStr::to_ascii_lowercase));
        }
        let allowed = fs::read_to_string("/proc/sys/fs/inotify/max_user_watches").unwrap_or_default();
        Watcher {
            scope: assignment.scope.clone(),
            began: assignment.began,
            inotify: inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok(),
            watches: HashMap::new(),
            max_watches: assignment.bounds.watches.min(allowed.trim().parse().unwrap_or(usize::MAX) / 4),
            names,
            writes: mounted.map(|obeyed| (obeyed.path.clone(), Writes::default())).collect(),
            news: News::default(),
            stack: Vec::new(),
            arrivals: Vec::new(),
            to_recheck: Vec::new(),
            allowance: assignment.bounds.entries,
            max_directories: assignment.bounds.entries,
            is_partly_blind: false,
            has_ended: false,
            cut_short: false,
        }
    }

    pub(super) fn inotify(&self) -> Option<&OwnedFd> {
        self.inotify.as_ref()
    }

    /// Call this before reading what is in `directory`, so that no change falls between the two.
    pub(super) fn watch(&mut self, directory: &Directory, interest: Interest) {
        if self.has_ended {
            return;
        }
        let mut events = WatchFlags::CREATE | WatchFlags::MOVED_TO | WatchFlags::ATTRIB | WatchFlags::MASK_ADD;
        if interest != Interest::Arrivals {
            events |= WatchFlags::MODIFY | WatchFlags::CLOSE_WRITE | WatchFlags::DELETE | WatchFlags::MOVED_FROM;
        }
        let added =
            self.inotify.as_ref().and_then(|fd| Some((fd, inotify::add_watch(fd, directory.itself(), events).ok()?)));
        let Some((inotify, number)) = added else {
            self.is_partly_blind = true;
            return;
        };
        let is_full = self.watches.len() >= self.max_watches;
        match self.watches.get_mut(&number) {
            Some(watch) => {
                watch.path.clone_from(&directory.path);
                if interest != Interest::Arrivals {
                    watch.interest = interest;
                }
            }
            None if is_full => {
                let _ = inotify::remove_watch(inotify, number);
                self.is_partly_blind = true;
            }
            None => drop(self.watches.insert(number, Watch { path: directory.path.clone(), interest })),
        }
    }

    pub(super) fn search_everything(&mut self) {
        self.allowance = self.max_directories;
        self.arrivals = vec![self.scope.root.clone()];
        self.arrivals.extend(self.scope.git.clone().filter(|git| !git.starts_with(&self.scope.root)));
        self.news.concerns_git = true;
    }

    /// Has `directory` searched, with all that is below it.
    pub(super) fn search(&mut self, directory: PathBuf) {
        if self.arrivals.len() < ARRIVALS {
            self.arrivals.push(directory);
        } else {
            self.search_everything();
        }
    }

    /// Has git's files read again, since a write through a hard link or a memory map raises no event for them.
    pub(super) fn recheck(&mut self) {
        if std::mem::take(&mut self.is_partly_blind) {
            self.search_everything();
        }
        let with_files = self.watches.values().filter(|watch| watch.interest == Interest::Files);
        self.to_recheck = with_files.map(|watch| watch.path.clone()).collect();
        self.news.concerns_git = true;
    }

    /// Notes that a directory could not be entered, so that the next search tries it again.
    pub(super) fn missed(&mut self) {
        self.is_partly_blind = true;
    }

    pub(super) fn follow(&mut self, moved: &Move) {
        self.scope.follow(moved);
        self.watches.values_mut().for_each(|watch| {
            moved.apply(&mut watch.path);
            if let Interest::PartOf(repository) = &mut watch.interest {
                moved.apply(repository);
            }
        });
        self.writes = self.writes.drain().map(|(path, writes)| (moved.applied(path), writes)).collect();
        self.stack.clear();
        self.search_everything();
    }

    /// For when the sandbox has ended.
    pub(super) fn stop_watching(&mut self) {
        self.has_ended = true;
    }

    pub(super) fn is_searching(&self) -> bool {
        let has_news = self.news.concerns_git || !self.news.directories.is_empty();
        has_news || !(self.stack.is_empty() && self.arrivals.is_empty() && self.to_recheck.is_empty())
    }

    /// How often the protected `path` has been replaced or written since this was last asked.
    pub(super) fn take_writes(&mut self, path: &Path) -> usize {
        self.read_events();
        self.writes.get_mut(path).map_or(0, |writes| std::mem::take(writes).count)
    }

    pub(super) fn news(&mut self) -> News {
        self.read_events();
        for _ in 0..BATCH {
            if !self.news.directories.is_empty() || !self.news.too_deep.is_empty() || !self.advance() {
                break;
            }
        }
        std::mem::take(&mut self.news)
    }

    fn read_events(&mut self) {
        let Some(inotify) = self.inotify.take() else { return };
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut reader = inotify::Reader::new(&inotify, &mut buffer);
        let mut count = 0;
        while count < 16 * BATCH || !reader.is_buffer_empty() {
            let Ok(event) = reader.next() else { break };
            let name = event.file_name().map(|name| OsStr::from_bytes(name.to_bytes()));
            self.note(event.wd(), event.events(), name.unwrap_or_default());
            count += 1;
        }
        // More are waiting, and the guard must not take itself to be done.
        self.news.concerns_git |= count >= 16 * BATCH;
        self.inotify = Some(inotify);
    }

    fn note(&mut self, number: i32, events: ReadFlags, name: &OsStr) {
        if events.contains(ReadFlags::QUEUE_OVERFLOW) {
            self.writes.values_mut().for_each(|writes| writes.count += 2);
            self.recheck();
            return self.search_everything();
        }
        if events.contains(ReadFlags::IGNORED) {
            self.watches.remove(&number);
        }
        let Some(watch) = self.watches.get(&number) else { return };
        let has_arrived = events.intersects(ReadFlags::CREATE | ReadFlags::MOVED_TO);
        let path = watch.path.join(name);
        if let Interest::PartOf(repository) = &watch.interest {
            self.news.directories.insert(repository.clone());
            self.news.concerns_git = true;
        }
        if self.names.contains(&name.to_ascii_lowercase()) {
            self.news.directories.insert(watch.path.clone());
            self.news.concerns_git = true;
        }
        if has_arrived && is_among_repositories(&watch.path) {
            self.news.directories.insert(watch.path.clone());
        }
        if let Some(writes) = self.writes.get_mut(&path) {
            writes.count += usize::from(has_arrived || (events.contains(ReadFlags::MODIFY) && !writes.was_created));
            writes.was_created |= events.contains(ReadFlags::CREATE);
        }
        if has_arrived && events.contains(ReadFlags::ISDIR) {
            self.search(path);
        } else if has_arrived && self.is_written_by_git(&path) && path.is_symlink() {
            self.news.links.push(path);
        }
    }

    /// Takes one step of the search. False if it is complete.
    fn advance(&mut self) -> bool {
        if (self.stack.len() as u64) < GIT_DEPTH.row().default
            && let Some(path) = self.arrivals.pop()
        {
            let is_new = path != self.scope.root && Some(&path) != self.scope.git.as_ref();
            match Directory::open(&path) {
                Ok(directory) => self.enter(directory, is_new, is_new),
                Err(error) => self.is_partly_blind |= error.kind() != ErrorKind::NotFound,
            }
            return true;
        }
        if let Some(directory) = self.to_recheck.pop() {
            self.news.directories.insert(directory);
            return true;
        }
        let Some(level) = self.stack.last_mut() else { return false };
        let Some(Ok(entry)) = level.entries.next() else {
            if let Some(Level { directory, permissions: Some(permissions), .. }) = self.stack.pop() {
                let _ = fs::set_permissions(directory.itself(), permissions);
            }
            return true;
        };
        let name = entry.file_name();
        let is_link = entry.file_type().is_ok_and(|kind| kind.is_symlink());
        if MARKERS.iter().any(|marker| name.eq_ignore_ascii_case(marker))
            || (is_link && is_among_repositories(&level.directory.path))
        {
            self.news.directories.insert(level.directory.path.clone());
        }
        let Level { is_changed, has_arrived, .. } = *level;
        if is_link {
            let path = level.directory.path.join(&name);
            let is_new = || has_arrived || entry.metadata().is_ok_and(|found| Time::changed(&found) >= self.began);
            if self.is_written_by_git(&path) && is_new() {
                self.news.links.push(path);
            }
        } else if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            match level.directory.child(&name) {
                Ok(directory) => self.enter(directory, is_changed, has_arrived),
                Err(error) => self.is_partly_blind |= is_changed && error.kind() != ErrorKind::NotFound,
            }
        }
        true
    }

    /// Whether git may open `path` for writing, or a file below it.
    fn is_written_by_git(&self, path: &Path) -> bool {
        let in_own = self.scope.git.as_ref().and_then(|git| path.strip_prefix(git).ok());
        let within = in_own.or_else(|| {
            let git = path
                .ancestors()
                .skip(1)
                .find(|above| above.ends_with(".git") && above.starts_with(&self.scope.root))?;
            path.strip_prefix(git).ok()
        });
        let Some(within) = within else { return false };
        let is_judged = within.iter().any(|part| JUDGED.iter().any(|name| part == *name))
            && !within.starts_with("logs")
            && !within.starts_with("refs");
        let is_written = within.iter().count() == 1 || WRITTEN.iter().any(|name| within.starts_with(name));
        is_written && !is_judged && !within.file_name().is_some_and(is_aside)
    }

    fn enter(&mut self, directory: Directory, is_below_change: bool, has_arrived: bool) {
        let Ok(found) = directory.metadata() else { return };
        let is_top = directory.path == self.scope.root;
        let is_changed = is_below_change || (!is_top && Time::changed(&found) >= self.began);
        if is_too_deep(&directory.path, &self.scope) {
            self.news.too_deep.extend(is_changed.then_some(directory.path));
            return;
        }
        if !is_changed {
            self.cut_short |= self.allowance == 0;
            let Some(left) = self.allowance.checked_sub(1) else { return };
            self.allowance = left;
        }
        // git cannot enter it now, but the sandbox may open it again, in this run or in a later one.
        let is_closed = found.mode() & 0o100 == 0 && found.uid() == rustix::process::geteuid().as_raw();
        let mut permissions = None;
        if is_closed && self.has_ended && is_changed {
            permissions = directory.permit(0o500).ok().map(|()| found.permissions());
        }
        self.is_partly_blind |= is_closed && !self.has_ended;
        if directory.path.ends_with(".git") {
            self.news.directories.insert(directory.path.clone());
        }
        if let Ok(entries) = directory.list() {
            self.watch(&directory, Interest::Arrivals);
            self.stack.push(Level { directory, entries, is_changed, has_arrived, permissions });
        }
    }
}

/// Whether `path` is where a repository keeps the git directories of its submodules or worktrees.
pub(super) fn is_among_repositories(path: &Path) -> bool {
    let is_holder = |above: &Path| above.ends_with("modules") || above.ends_with("worktrees");
    let is_repository = |above: &Path| above.join("HEAD").symlink_metadata().is_ok();
    if !path.ancestors().any(is_holder) {
        return false;
    }
    let within = path.ancestors().find(|above| is_repository(above)).and_then(|git| path.strip_prefix(git).ok());
    within.is_some_and(|within| within.starts_with("modules") || within.starts_with("worktrees"))
}

/// Whether the search does not go as far down as `path`.
pub(super) fn is_too_deep(path: &Path, scope: &Scope) -> bool {
    let depth = path.strip_prefix(&scope.root).unwrap_or(path).components().count();
    depth as u64 > GIT_DEPTH.row().default || path.as_os_str().len() > PATH_BYTES
}
