//! This module keeps the inotify watches of the monitor, the process that looks for a sandbox's
//! changes to git's files. It limits their number, and remembers what each one is for.

use std::collections::HashMap;
use std::fs;
use std::os::fd::OwnedFd;
use std::path::PathBuf;

use rustix::fs::inotify::{self, CreateFlags, WatchFlags};

use crate::directory::Directory;
use crate::project::ProjectMove;

/// The monitor takes at most one in this many of the user's inotify watches, so that editors still
/// get theirs.
const USER_WATCHES_DIVISOR: usize = 4;

/// The reason why a directory is watched.
#[derive(Clone, PartialEq)]
pub(crate) enum WatchKind {
    /// A repository could appear in the directory.
    NewEntries,
    /// The directory contains some of git's files.
    GitFiles,
    /// Everything in the directory belongs to this repository, as hooks do.
    PartOf(PathBuf),
}

/// One watched directory.
pub(crate) struct Watch {
    pub(crate) path: PathBuf,
    pub(crate) kind: WatchKind,
}

/// An inotify instance and its watches.
pub(crate) struct WatchTable {
    /// This is `None` if the kernel gave no instance, in which case the monitor relies on searching
    /// alone.
    pub(crate) inotify: Option<OwnedFd>,
    /// The watches, by watch descriptor.
    pub(crate) by_id: HashMap<i32, Watch>,
    max_watches: usize,
}

impl WatchTable {
    /// Creates an empty table that holds at most `max_watches`.
    pub(crate) fn new(max_watches: usize) -> WatchTable {
        let user_limit =
            fs::read_to_string("/proc/sys/fs/inotify/max_user_watches").unwrap_or_default();
        let user_limit = user_limit.trim().parse().unwrap_or(usize::MAX);
        WatchTable {
            inotify: inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok(),
            by_id: HashMap::new(),
            max_watches: max_watches.min(user_limit / USER_WATCHES_DIVISOR),
        }
    }

    /// Watches `directory`, or updates its watch. Returns `false` if its events will not arrive.
    pub(crate) fn add(&mut self, directory: &Directory, kind: WatchKind) -> bool {
        let mut events =
            WatchFlags::CREATE | WatchFlags::MOVED_TO | WatchFlags::ATTRIB | WatchFlags::MASK_ADD;
        if kind != WatchKind::NewEntries {
            events |= WatchFlags::MODIFY
                | WatchFlags::CLOSE_WRITE
                | WatchFlags::DELETE
                | WatchFlags::MOVED_FROM;
        }
        let Some(inotify) = &self.inotify else {
            return false;
        };
        let Ok(watch_id) = inotify::add_watch(inotify, directory.fd_path(), events) else {
            return false;
        };

        if let Some(watch) = self.by_id.get_mut(&watch_id) {
            watch.path.clone_from(&directory.path);
            if kind != WatchKind::NewEntries {
                watch.kind = kind;
            }
        } else if self.by_id.len() >= self.max_watches {
            let _ = inotify::remove_watch(inotify, watch_id);
            return false;
        } else {
            self.by_id.insert(
                watch_id,
                Watch {
                    path: directory.path.clone(),
                    kind,
                },
            );
        }
        true
    }

    /// Updates the paths after the project has moved.
    pub(crate) fn follow_move(&mut self, moved: &ProjectMove) {
        for watch in self.by_id.values_mut() {
            moved.apply(&mut watch.path);
            if let WatchKind::PartOf(repository) = &mut watch.kind {
                moved.apply(repository);
            }
        }
    }
}
