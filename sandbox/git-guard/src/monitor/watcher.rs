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

use super::MonitorConfig;
use crate::review::directory::{Directory, is_quarantined};
use crate::review::survey::{GuardScope, ProjectMove, Timestamp};

/// An entry with one of these names may make its directory a repository, or lead git to one.
const REPOSITORY_MARKERS: [&str; 3] = [".git", "head", "worktrees"];
/// The other names whose change may matter to git.
const GIT_NAMES: [&str; 9] =
    ["lfs", "modules", "objects", "refs", "commondir", "config", "config.worktree", "hooks", "weir"];
/// The directories of a repository in which git writes files. It writes to those at the top too.
const WRITTEN_BY_GIT: [&str; 12] = [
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
const CHECKED_WITH_REPOSITORY: [&str; 5] = ["commondir", "config", "config.worktree", "hooks", "weir"];
/// The entries that are searched, and the events that are read, before the guard acts on what they showed.
const BATCH_SIZE: usize = 256;
/// The new directories that may wait their turn. Past this, the whole project is searched instead.
const MAX_QUEUED_DIRECTORIES: usize = 4096;
/// A longer path leaves no room for git's own names below it.
const MAX_PATH_BYTES: usize = libc::PATH_MAX as usize - 512;

pub(super) struct Watcher {
    scope: GuardScope,
    started: Timestamp,
    inotify: Option<OwnedFd>,
    watches: HashMap<i32, Watch>,
    max_watches: usize,
    /// The names, in lower case, whose events matter.
    names: HashSet<OsString>,
    /// What has happened at each path that a mount protects.
    writes: HashMap<PathBuf, WriteCount>,
    pending: PendingChecks,
    /// The directories that are being listed, innermost last.
    stack: Vec<SearchFrame>,
    search_queue: Vec<PathBuf>,
    to_recheck: Vec<PathBuf>,
    /// The unchanged directories that this search may still enter.
    directories_left: usize,
    max_directories: usize,
    /// Whether there is a directory whose events do not arrive.
    has_blind_spots: bool,
    has_ended: bool,
    pub(super) is_truncated: bool,
}

/// What the guard is to look at.
#[derive(Default)]
pub(super) struct PendingChecks {
    /// Directories that may be a repository or have a `.git`.
    pub(super) directories: BTreeSet<PathBuf>,
    pub(super) too_deep: Vec<PathBuf>,
    /// Links that have come to be among git's own files.
    pub(super) links: Vec<PathBuf>,
    pub(super) concerns_git: bool,
}

/// Why a directory is watched.
#[derive(Clone, PartialEq)]
pub(super) enum WatchKind {
    /// A repository could appear in it.
    NewEntries,
    /// It has git's files in it.
    GitFiles,
    /// Everything in it belongs to this repository, as hooks do.
    PartOf(PathBuf),
}

struct Watch {
    path: PathBuf,
    kind: WatchKind,
}

#[derive(Default)]
struct WriteCount {
    count: usize,
    /// A file that was made in place is written next, which is still one write.
    was_created: bool,
}

struct SearchFrame {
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
    pub(super) fn new(config: &MonitorConfig) -> Watcher {
        let mounted = config.mounted.iter().map(|mounted| &mounted.sensitive);
        let mut names: HashSet<OsString> = REPOSITORY_MARKERS.iter().chain(&GIT_NAMES).map(OsString::from).collect();
        for sensitive in mounted.clone().chain(&config.watched) {
            let relative = sensitive.path.strip_prefix(&config.scope.root).unwrap_or(&sensitive.path);
            names.extend(relative.iter().map(OsStr::to_ascii_lowercase));
        }
        let allowed = fs::read_to_string("/proc/sys/fs/inotify/max_user_watches").unwrap_or_default();
        Watcher {
            scope: config.scope.clone(),
            started: config.started,
            inotify: inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok(),
            watches: HashMap::new(),
            max_watches: config.limits.watches.min(allowed.trim().parse().unwrap_or(usize::MAX) / 4),
            names,
            writes: mounted.map(|sensitive| (sensitive.path.clone(), WriteCount::default())).collect(),
            pending: PendingChecks::default(),
            stack: Vec::new(),
            search_queue: Vec::new(),
            to_recheck: Vec::new(),
            directories_left: config.limits.entries,
            max_directories: config.limits.entries,
            has_blind_spots: false,
            has_ended: false,
            is_truncated: false,
        }
    }

    pub(super) fn inotify(&self) -> Option<&OwnedFd> {
        self.inotify.as_ref()
    }

    /// Call this before reading what is in `directory`, so that no change falls between the two.
    pub(super) fn watch(&mut self, directory: &Directory, watch_kind: WatchKind) {
        if self.has_ended {
            return;
        }
        let mut events = WatchFlags::CREATE | WatchFlags::MOVED_TO | WatchFlags::ATTRIB | WatchFlags::MASK_ADD;
        if watch_kind != WatchKind::NewEntries {
            events |= WatchFlags::MODIFY | WatchFlags::CLOSE_WRITE | WatchFlags::DELETE | WatchFlags::MOVED_FROM;
        }
        let added =
            self.inotify.as_ref().and_then(|fd| Some((fd, inotify::add_watch(fd, directory.fd_path(), events).ok()?)));
        let Some((inotify, watch_id)) = added else {
            self.has_blind_spots = true;
            return;
        };
        let is_full = self.watches.len() >= self.max_watches;
        match self.watches.get_mut(&watch_id) {
            Some(watch) => {
                watch.path.clone_from(&directory.path);
                if watch_kind != WatchKind::NewEntries {
                    watch.kind = watch_kind;
                }
            }
            None if is_full => {
                let _ = inotify::remove_watch(inotify, watch_id);
                self.has_blind_spots = true;
            }
            None => drop(self.watches.insert(watch_id, Watch { path: directory.path.clone(), kind: watch_kind })),
        }
    }

    pub(super) fn search_everything(&mut self) {
        self.directories_left = self.max_directories;
        self.search_queue = vec![self.scope.root.clone()];
        self.search_queue.extend(self.scope.git_dir.clone().filter(|git| !git.starts_with(&self.scope.root)));
        self.pending.concerns_git = true;
    }

    /// Has `directory` searched, with all that is below it.
    pub(super) fn search(&mut self, directory: PathBuf) {
        if self.search_queue.len() < MAX_QUEUED_DIRECTORIES {
            self.search_queue.push(directory);
        } else {
            self.search_everything();
        }
    }

    /// Has git's files read again, since a write through a hard link or a memory map raises no event for them.
    pub(super) fn recheck(&mut self) {
        if std::mem::take(&mut self.has_blind_spots) {
            self.search_everything();
        }
        let with_files = self.watches.values().filter(|watch| watch.kind == WatchKind::GitFiles);
        self.to_recheck = with_files.map(|watch| watch.path.clone()).collect();
        self.pending.concerns_git = true;
    }

    /// Notes that a directory could not be entered, so that the next search tries it again.
    pub(super) fn mark_blind_spot(&mut self) {
        self.has_blind_spots = true;
    }

    pub(super) fn follow_move(&mut self, moved: &ProjectMove) {
        self.scope.follow_move(moved);
        self.watches.values_mut().for_each(|watch| {
            moved.apply(&mut watch.path);
            if let WatchKind::PartOf(repository) = &mut watch.kind {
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
        let has_news = self.pending.concerns_git || !self.pending.directories.is_empty();
        has_news || !(self.stack.is_empty() && self.search_queue.is_empty() && self.to_recheck.is_empty())
    }

    /// How often the protected `path` has been replaced or written since this was last asked.
    pub(super) fn take_writes(&mut self, path: &Path) -> usize {
        self.read_events();
        self.writes.get_mut(path).map_or(0, |writes| std::mem::take(writes).count)
    }

    pub(super) fn poll(&mut self) -> PendingChecks {
        self.read_events();
        for _ in 0..BATCH_SIZE {
            if !self.pending.directories.is_empty() || !self.pending.too_deep.is_empty() || !self.advance() {
                break;
            }
        }
        std::mem::take(&mut self.pending)
    }

    fn read_events(&mut self) {
        let Some(inotify) = self.inotify.take() else { return };
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut reader = inotify::Reader::new(&inotify, &mut buffer);
        let mut count = 0;
        while count < 16 * BATCH_SIZE || !reader.is_buffer_empty() {
            let Ok(event) = reader.next() else { break };
            let name = event.file_name().map(|name| OsStr::from_bytes(name.to_bytes()));
            self.handle_event(event.wd(), event.events(), name.unwrap_or_default());
            count += 1;
        }
        // More are waiting, and the guard must not take itself to be done.
        self.pending.concerns_git |= count >= 16 * BATCH_SIZE;
        self.inotify = Some(inotify);
    }

    fn handle_event(&mut self, watch_id: i32, events: ReadFlags, name: &OsStr) {
        if events.contains(ReadFlags::QUEUE_OVERFLOW) {
            self.writes.values_mut().for_each(|writes| writes.count += 2);
            self.recheck();
            return self.search_everything();
        }
        if events.contains(ReadFlags::IGNORED) {
            self.watches.remove(&watch_id);
        }
        let Some(watch) = self.watches.get(&watch_id) else { return };
        let has_arrived = events.intersects(ReadFlags::CREATE | ReadFlags::MOVED_TO);
        let path = watch.path.join(name);
        if let WatchKind::PartOf(repository) = &watch.kind {
            self.pending.directories.insert(repository.clone());
            self.pending.concerns_git = true;
        }
        if self.names.contains(&name.to_ascii_lowercase()) {
            self.pending.directories.insert(watch.path.clone());
            self.pending.concerns_git = true;
        }
        if has_arrived && is_in_modules_or_worktrees(&watch.path) {
            self.pending.directories.insert(watch.path.clone());
        }
        if let Some(writes) = self.writes.get_mut(&path) {
            writes.count += usize::from(has_arrived || (events.contains(ReadFlags::MODIFY) && !writes.was_created));
            writes.was_created |= events.contains(ReadFlags::CREATE);
        }
        if has_arrived && events.contains(ReadFlags::ISDIR) {
            self.search(path);
        } else if has_arrived && self.is_written_by_git(&path) && path.is_symlink() {
            self.pending.links.push(path);
        }
    }

    /// Takes one step of the search. False if it is complete.
    fn advance(&mut self) -> bool {
        if (self.stack.len() as u64) < GIT_DEPTH.row().default
            && let Some(path) = self.search_queue.pop()
        {
            let is_new = path != self.scope.root && Some(&path) != self.scope.git_dir.as_ref();
            match Directory::open(&path) {
                Ok(directory) => self.enter(directory, is_new, is_new),
                Err(error) => self.has_blind_spots |= error.kind() != ErrorKind::NotFound,
            }
            return true;
        }
        if let Some(directory) = self.to_recheck.pop() {
            self.pending.directories.insert(directory);
            return true;
        }
        let Some(frame) = self.stack.last_mut() else { return false };
        let Some(Ok(entry)) = frame.entries.next() else {
            if let Some(SearchFrame { directory, permissions: Some(permissions), .. }) = self.stack.pop() {
                let _ = fs::set_permissions(directory.fd_path(), permissions);
            }
            return true;
        };
        let name = entry.file_name();
        let is_link = entry.file_type().is_ok_and(|kind| kind.is_symlink());
        if REPOSITORY_MARKERS.iter().any(|marker| name.eq_ignore_ascii_case(marker))
            || (is_link && is_in_modules_or_worktrees(&frame.directory.path))
        {
            self.pending.directories.insert(frame.directory.path.clone());
        }
        let SearchFrame { is_changed, has_arrived, .. } = *frame;
        if is_link {
            let path = frame.directory.path.join(&name);
            let is_new =
                || has_arrived || entry.metadata().is_ok_and(|metadata| Timestamp::ctime(&metadata) >= self.started);
            if self.is_written_by_git(&path) && is_new() {
                self.pending.links.push(path);
            }
        } else if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            match frame.directory.child(&name) {
                Ok(directory) => self.enter(directory, is_changed, has_arrived),
                Err(error) => self.has_blind_spots |= is_changed && error.kind() != ErrorKind::NotFound,
            }
        }
        true
    }

    /// Whether git may open `path` for writing, or a file below it.
    fn is_written_by_git(&self, path: &Path) -> bool {
        let in_own = self.scope.git_dir.as_ref().and_then(|git| path.strip_prefix(git).ok());
        let relative = in_own.or_else(|| {
            let git = path
                .ancestors()
                .skip(1)
                .find(|ancestor| ancestor.ends_with(".git") && ancestor.starts_with(&self.scope.root))?;
            path.strip_prefix(git).ok()
        });
        let Some(relative) = relative else { return false };
        let is_checked = relative.iter().any(|part| CHECKED_WITH_REPOSITORY.iter().any(|name| part == *name))
            && !relative.starts_with("logs")
            && !relative.starts_with("refs");
        let is_written = relative.iter().count() == 1 || WRITTEN_BY_GIT.iter().any(|name| relative.starts_with(name));
        is_written && !is_checked && !relative.file_name().is_some_and(is_quarantined)
    }

    fn enter(&mut self, directory: Directory, is_below_change: bool, has_arrived: bool) {
        let Ok(metadata) = directory.metadata() else { return };
        let is_top = directory.path == self.scope.root;
        let is_changed = is_below_change || (!is_top && Timestamp::ctime(&metadata) >= self.started);
        if is_too_deep(&directory.path, &self.scope) {
            self.pending.too_deep.extend(is_changed.then_some(directory.path));
            return;
        }
        if !is_changed {
            self.is_truncated |= self.directories_left == 0;
            let Some(left) = self.directories_left.checked_sub(1) else { return };
            self.directories_left = left;
        }
        // git cannot enter it now, but the sandbox may open it again, in this run or in a later one.
        let is_closed = metadata.mode() & 0o100 == 0 && metadata.uid() == rustix::process::geteuid().as_raw();
        let mut permissions = None;
        if is_closed && self.has_ended && is_changed {
            permissions = directory.add_permissions(0o500).ok().map(|()| metadata.permissions());
        }
        self.has_blind_spots |= is_closed && !self.has_ended;
        if directory.path.ends_with(".git") {
            self.pending.directories.insert(directory.path.clone());
        }
        if let Ok(entries) = directory.list() {
            self.watch(&directory, WatchKind::NewEntries);
            self.stack.push(SearchFrame { directory, entries, is_changed, has_arrived, permissions });
        }
    }
}

/// Whether `path` is where a repository keeps the git directories of its submodules or worktrees.
pub(super) fn is_in_modules_or_worktrees(path: &Path) -> bool {
    let is_holder = |ancestor: &Path| ancestor.ends_with("modules") || ancestor.ends_with("worktrees");
    let is_repository = |ancestor: &Path| ancestor.join("HEAD").symlink_metadata().is_ok();
    if !path.ancestors().any(is_holder) {
        return false;
    }
    let relative =
        path.ancestors().find(|ancestor| is_repository(ancestor)).and_then(|git| path.strip_prefix(git).ok());
    relative.is_some_and(|relative| relative.starts_with("modules") || relative.starts_with("worktrees"))
}

/// Whether the search does not go as far down as `path`.
pub(super) fn is_too_deep(path: &Path, scope: &GuardScope) -> bool {
    let depth = path.strip_prefix(&scope.root).unwrap_or(path).components().count();
    depth as u64 > GIT_DEPTH.row().default || path.as_os_str().len() > MAX_PATH_BYTES
}
