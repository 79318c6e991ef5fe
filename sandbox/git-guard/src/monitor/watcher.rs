//! This module finds the places in a project where a sandbox may have changed git's files, by
//! inotify and by searching. It runs in the monitor process, which then checks those places.
//!
//! The search goes depth first and a few entries at a time. So its memory does not grow with the
//! project, and an event never waits for it to end.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::fs::{self, Permissions, ReadDir};
use std::io::ErrorKind;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::inotify::{self, ReadFlags};
use weir_limits::sandbox::GIT_DEPTH;

use super::git_paths::{is_in_modules_or_worktrees, is_too_deep, is_written_by_git};
use super::protocol::MonitorConfig;
use super::watches::{WatchKind, WatchTable};
use crate::directory::Directory;
use crate::project::{Project, ProjectMove};
use crate::stamp::Timestamp;

/// An entry with one of these names may make its directory a repository, or lead git to one.
const REPOSITORY_MARKERS: [&str; 3] = [".git", "head", "worktrees"];
/// A change to an entry with one of these names may also matter to git.
const GIT_NAMES: [&str; 9] = [
    "lfs",
    "modules",
    "objects",
    "refs",
    "commondir",
    "config",
    "config.worktree",
    "hooks",
    "weir",
];
/// The number of entries that are searched before the monitor acts on the results.
const BATCH_SIZE: usize = 256;
/// The number of inotify events that are read before the monitor acts on them.
const EVENT_BATCH_SIZE: usize = 16 * BATCH_SIZE;
/// The number of new directories that may wait to be searched. Past this, the whole project is
/// searched instead.
const MAX_QUEUED_DIRECTORIES: usize = 4096;

/// Turns inotify events and an incremental search into [`PendingChecks`].
pub(crate) struct Watcher {
    project: Project,
    started: Timestamp,
    watches: WatchTable,
    /// The names, in lower case, whose events matter.
    names: HashSet<OsString>,
    /// The writes to each path that a mount protects.
    writes: HashMap<PathBuf, WriteCount>,
    pending: PendingChecks,
    /// The directories that are being listed, innermost last.
    stack: Vec<SearchFrame>,
    /// The directories whose search has not begun.
    search_queue: Vec<PathBuf>,
    /// The directories whose git files are to be read again.
    to_recheck: Vec<PathBuf>,
    /// The number of unchanged directories that this search may still enter.
    directories_left: usize,
    max_directories: usize,
    /// Whether there is a directory whose events do not arrive.
    has_blind_spots: bool,
    /// Whether the sandbox has ended.
    has_ended: bool,
    /// Whether a search has reached `max_directories`.
    pub(crate) is_truncated: bool,
}

/// The places that the monitor must check next.
#[derive(Default)]
pub(crate) struct PendingChecks {
    /// Directories that may be a repository or have a `.git`.
    pub(crate) directories: BTreeSet<PathBuf>,
    /// Changed directories that are too deep to search.
    pub(crate) too_deep: Vec<PathBuf>,
    /// Symbolic links that have appeared among git's own files.
    pub(crate) links: Vec<PathBuf>,
    /// Whether the protected and watched paths must be checked too.
    pub(crate) concerns_git: bool,
}

#[derive(Default)]
struct WriteCount {
    count: usize,
    /// Whether the file was just created. Creating a file and then writing it counts as one write.
    was_created: bool,
}

/// What the search knows about a directory from the directories above it.
#[derive(Clone, Copy)]
struct Ancestry {
    /// Whether a directory above it has changed during the run.
    is_below_change: bool,
    /// Whether it, or a directory above it, was created or moved here during the run.
    has_arrived: bool,
}

/// One directory that the search is in the middle of listing.
struct SearchFrame {
    directory: Directory,
    entries: ReadDir,
    /// Whether this directory, or one above it, has changed during the run.
    is_changed: bool,
    /// Whether this directory was created or moved here during the run, so that even an old link in
    /// it is new in this place.
    has_arrived: bool,
    /// The permissions to restore, if the directory had to be made searchable.
    permissions: Option<Permissions>,
}

impl Watcher {
    /// Creates a watcher that has no watches yet.
    pub(crate) fn new(config: &MonitorConfig) -> Watcher {
        let mounted = config.mounted.iter().map(|mounted| &mounted.sensitive);
        let mut names: HashSet<OsString> = REPOSITORY_MARKERS
            .iter()
            .chain(&GIT_NAMES)
            .map(OsString::from)
            .collect();
        for sensitive in mounted.clone().chain(&config.watched) {
            let relative = sensitive
                .path
                .strip_prefix(&config.project.root)
                .unwrap_or(&sensitive.path);
            names.extend(relative.iter().map(OsStr::to_ascii_lowercase));
        }

        Watcher {
            project: config.project.clone(),
            started: config.started,
            watches: WatchTable::new(config.limits.watches),
            names,
            writes: mounted
                .map(|sensitive| (sensitive.path.clone(), WriteCount::default()))
                .collect(),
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

    /// Returns the inotify descriptor, for polling.
    pub(crate) fn inotify(&self) -> Option<&OwnedFd> {
        self.watches.inotify.as_ref()
    }

    /// Watches `directory`. Call this before reading the directory, so that no change falls between
    /// the two.
    pub(crate) fn watch(&mut self, directory: &Directory, kind: WatchKind) {
        if !self.has_ended && !self.watches.add(directory, kind) {
            self.has_blind_spots = true;
        }
    }

    /// Schedules a search of the whole project.
    pub(crate) fn search_everything(&mut self) {
        self.directories_left = self.max_directories;
        self.search_queue = vec![self.project.root.clone()];
        self.search_queue.extend(
            self.project
                .git_dir
                .clone()
                .filter(|git| !git.starts_with(&self.project.root)),
        );
        self.pending.concerns_git = true;
    }

    /// Schedules a search of `directory` and everything below it.
    pub(crate) fn search(&mut self, directory: PathBuf) {
        if self.search_queue.len() < MAX_QUEUED_DIRECTORIES {
            self.search_queue.push(directory);
        } else {
            self.search_everything();
        }
    }

    /// Schedules git's files to be read again, since a write through a hard link or a memory map
    /// raises no event for them.
    pub(crate) fn recheck(&mut self) {
        if std::mem::take(&mut self.has_blind_spots) {
            self.search_everything();
        }
        let with_files = self
            .watches
            .by_id
            .values()
            .filter(|watch| watch.kind == WatchKind::GitFiles);
        self.to_recheck = with_files.map(|watch| watch.path.clone()).collect();
        self.pending.concerns_git = true;
    }

    /// Records that a directory could not be entered, so that the next recheck searches everything
    /// again.
    pub(crate) fn mark_blind_spot(&mut self) {
        self.has_blind_spots = true;
    }

    /// Updates the paths after the project has moved, and restarts the search.
    pub(crate) fn follow_move(&mut self, moved: &ProjectMove) {
        self.project.follow_move(moved);
        self.watches.follow_move(moved);
        self.writes = self
            .writes
            .drain()
            .map(|(path, writes)| (moved.applied(path), writes))
            .collect();
        self.stack.clear();
        self.search_everything();
    }

    /// Stops adding watches, because the sandbox has ended.
    pub(crate) fn stop_watching(&mut self) {
        self.has_ended = true;
    }

    /// Returns whether any search or check is still outstanding.
    pub(crate) fn is_searching(&self) -> bool {
        let has_checks = self.pending.concerns_git || !self.pending.directories.is_empty();
        has_checks
            || !self.stack.is_empty()
            || !self.search_queue.is_empty()
            || !self.to_recheck.is_empty()
    }

    /// Returns how often the protected `path` has been replaced or written since the last call.
    pub(crate) fn take_writes(&mut self, path: &Path) -> usize {
        self.read_events();
        self.writes
            .get_mut(path)
            .map_or(0, |writes| std::mem::take(writes).count)
    }

    /// Reads new events, advances the search by one batch, and returns what must be checked.
    pub(crate) fn poll(&mut self) -> PendingChecks {
        self.read_events();
        for _ in 0..BATCH_SIZE {
            if !self.pending.directories.is_empty()
                || !self.pending.too_deep.is_empty()
                || !self.advance()
            {
                break;
            }
        }
        std::mem::take(&mut self.pending)
    }

    fn read_events(&mut self) {
        let Some(inotify) = self.watches.inotify.take() else {
            return;
        };
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut reader = inotify::Reader::new(&inotify, &mut buffer);
        let mut count = 0;
        while count < EVENT_BATCH_SIZE || !reader.is_buffer_empty() {
            let Ok(event) = reader.next() else { break };
            let name = event
                .file_name()
                .map(|name| OsStr::from_bytes(name.to_bytes()));
            self.handle_event(event.wd(), event.events(), name.unwrap_or_default());
            count += 1;
        }
        // If more events are waiting, the monitor must not conclude that it is done.
        self.pending.concerns_git |= count >= EVENT_BATCH_SIZE;
        self.watches.inotify = Some(inotify);
    }

    fn handle_event(&mut self, watch_id: i32, events: ReadFlags, name: &OsStr) {
        if events.contains(ReadFlags::QUEUE_OVERFLOW) {
            // Events were lost. Two writes are enough for a protected file not to be taken for the
            // user's.
            self.writes
                .values_mut()
                .for_each(|writes| writes.count += 2);
            self.recheck();
            return self.search_everything();
        }
        if events.contains(ReadFlags::IGNORED) {
            self.watches.by_id.remove(&watch_id);
        }

        let Some(watch) = self.watches.by_id.get(&watch_id) else {
            return;
        };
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
            writes.count += usize::from(
                has_arrived || (events.contains(ReadFlags::MODIFY) && !writes.was_created),
            );
            writes.was_created |= events.contains(ReadFlags::CREATE);
        }
        if has_arrived && events.contains(ReadFlags::ISDIR) {
            self.search(path);
        } else if has_arrived && is_written_by_git(&path, &self.project) && path.is_symlink() {
            self.pending.links.push(path);
        }
    }

    /// Takes one step of the search. Returns `false` if the search is complete.
    fn advance(&mut self) -> bool {
        if (self.stack.len() as u64) < GIT_DEPTH.row().default
            && let Some(path) = self.search_queue.pop()
        {
            let is_new = path != self.project.root && Some(&path) != self.project.git_dir.as_ref();
            match Directory::open(&path) {
                Ok(directory) => self.enter(
                    directory,
                    Ancestry {
                        is_below_change: is_new,
                        has_arrived: is_new,
                    },
                ),
                Err(error) => self.has_blind_spots |= error.kind() != ErrorKind::NotFound,
            }
            return true;
        }
        if let Some(directory) = self.to_recheck.pop() {
            self.pending.directories.insert(directory);
            return true;
        }

        let Some(frame) = self.stack.last_mut() else {
            return false;
        };
        let Some(Ok(entry)) = frame.entries.next() else {
            if let Some(SearchFrame {
                directory,
                permissions: Some(permissions),
                ..
            }) = self.stack.pop()
            {
                let _ = fs::set_permissions(directory.fd_path(), permissions);
            }
            return true;
        };

        let name = entry.file_name();
        let is_link = entry.file_type().is_ok_and(|kind| kind.is_symlink());
        if REPOSITORY_MARKERS
            .iter()
            .any(|marker| name.eq_ignore_ascii_case(marker))
            || (is_link && is_in_modules_or_worktrees(&frame.directory.path))
        {
            self.pending
                .directories
                .insert(frame.directory.path.clone());
        }
        let SearchFrame {
            is_changed,
            has_arrived,
            ..
        } = *frame;
        if is_link {
            let path = frame.directory.path.join(&name);
            let is_new = || {
                has_arrived
                    || entry
                        .metadata()
                        .is_ok_and(|metadata| Timestamp::ctime(&metadata) >= self.started)
            };
            if is_written_by_git(&path, &self.project) && is_new() {
                self.pending.links.push(path);
            }
        } else if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            match frame.directory.child(&name) {
                Ok(directory) => self.enter(
                    directory,
                    Ancestry {
                        is_below_change: is_changed,
                        has_arrived,
                    },
                ),
                Err(error) => {
                    self.has_blind_spots |= is_changed && error.kind() != ErrorKind::NotFound
                }
            }
        }
        true
    }

    /// Starts to list `directory`, unless it is too deep or the search has reached its limit.
    fn enter(
        &mut self,
        directory: Directory,
        Ancestry {
            is_below_change,
            has_arrived,
        }: Ancestry,
    ) {
        let Ok(metadata) = directory.metadata() else {
            return;
        };
        let is_top = directory.path == self.project.root;
        let is_changed =
            is_below_change || (!is_top && Timestamp::ctime(&metadata) >= self.started);
        if is_too_deep(&directory.path, &self.project) {
            if is_changed {
                self.pending.too_deep.push(directory.path);
            }
            return;
        }
        if !is_changed {
            self.is_truncated |= self.directories_left == 0;
            let Some(left) = self.directories_left.checked_sub(1) else {
                return;
            };
            self.directories_left = left;
        }

        // git cannot enter a directory without the search permission, but the sandbox may restore
        // that in this run or a later one.
        let is_closed = metadata.mode() & libc::S_IXUSR == 0
            && metadata.uid() == rustix::process::geteuid().as_raw();
        let mut permissions = None;
        if is_closed
            && self.has_ended
            && is_changed
            && directory
                .add_permissions(libc::S_IRUSR | libc::S_IXUSR)
                .is_ok()
        {
            permissions = Some(metadata.permissions());
        }
        self.has_blind_spots |= is_closed && !self.has_ended;

        if directory.path.ends_with(".git") {
            self.pending.directories.insert(directory.path.clone());
        }
        if let Ok(entries) = directory.list() {
            self.watch(&directory, WatchKind::NewEntries);
            self.stack.push(SearchFrame {
                directory,
                entries,
                is_changed,
                has_arrived,
                permissions,
            });
        }
    }
}
