//! This module is the monitor's start-up, main loop and final search.
//!
//! The monitor is a process that weir's main process, the supervisor, starts next to a sandbox. It
//! watches the project, and quarantines the git hooks and settings that the sandbox writes.

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::time::Duration;
use std::{env, io, process};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::Signal;
use tokio::time::Instant;
use weir_limits::sandbox::GIT_RECHECK;
use weir_sys::message;

use super::activity::ActivityTracker;
use super::enforcer::{Author, Enforcer};
use super::lfs;
use super::protocol::{AttachResult, MonitorConfig, MonitorOutcome, PROCESS_NAME, StopReason};
use super::remount::ProtectiveMounts;
use crate::directory::Directory;
use crate::project::ProjectMove;
use crate::relocation;

/// The interval between rereads of git's files, which catch the writes that inotify does not
/// report.
const RECHECK_INTERVAL: Duration = Duration::from_millis(GIT_RECHECK.row().default);
/// After a recheck, the monitor waits at least this many times as long as the recheck took.
/// Rechecks therefore use at most a tenth of the time.
const RECHECK_BACKOFF: u32 = 9;
/// The wait between two samples of the sandbox's activity is its age divided by this.
const SAMPLE_AGE_DIVISOR: u32 = 8;

/// If this process was started as a git guard's monitor, does that job and never returns.
///
/// Call it at the start of `main`, before anything is opened.
pub fn enter_if_monitor() {
    if env::args_os()
        .next()
        .is_none_or(|name| name != PROCESS_NAME)
    {
        return;
    }
    // A signal for weir's process group, such as Ctrl-Z, must not reach the monitor.
    weir_sys::process::detach();
    let _ = env::set_current_dir("/");
    let supervisor = io::stdin()
        .as_fd()
        .try_clone_to_owned()
        .map(UnixStream::from);
    let result = supervisor.and_then(|supervisor| run(&supervisor));
    process::exit(i32::from(result.is_err()));
}

fn run(supervisor: &UnixStream) -> io::Result<()> {
    let (config, _) = message::receive::<MonitorConfig>(supervisor, u64::MAX)?;
    let root_directory = Directory::open(&config.project.root)?;
    let mut enforcer = Enforcer::new(&config);
    let mounts = ProtectiveMounts::new(&config, &mut enforcer);

    // The command has not started, so everything that exists now is the user's.
    for directory in &config.repositories {
        enforcer.check_directory(directory, Author::User);
    }
    for sensitive in &config.watched {
        enforcer.check_sensitive_path(sensitive, Author::User);
    }

    let Ok(((), handles)) = message::receive(supervisor, u64::MAX) else {
        // The sandbox did not start.
        drop(mounts);
        return message::send(supervisor, &MonitorOutcome::default(), &[]);
    };
    let [init, root] = <[OwnedFd; 2]>::try_from(handles).map_err(|_| message::protocol_error())?;
    let mounts = mounts.and_then(|mounts| mounts.attach(&init, &root));
    let result = match &mounts {
        Ok(_) => AttachResult::Ready,
        Err(error) => AttachResult::Failed(error.to_string()),
    };
    message::send(supervisor, &result, &[])?;
    enforcer.activity = ActivityTracker::new(&root);

    let mut monitor = Monitor {
        enforcer,
        mounts: mounts?,
        config,
        init,
        root_directory,
        moved: None,
    };
    monitor.watch_until_exit();
    monitor.final_search();
    let Monitor {
        mut enforcer,
        mounts,
        config,
        moved,
        ..
    } = monitor;
    drop(mounts);
    let outcome = MonitorOutcome {
        moved,
        ..enforcer.finish()
    };

    // The supervisor treats an unexpected message as a sign that the monitor has died, so wait
    // until it asks.
    let _ = message::receive::<()>(supervisor, 0);
    let sent = message::send(supervisor, &outcome, &[]);
    if sent.is_err() {
        restore_configs(&config);
    }
    sent
}

/// Moves each `config` that was hidden from the sandbox back to its place, which a supervisor that
/// was killed cannot do.
fn restore_configs(config: &MonitorConfig) {
    // The dying supervisor may still have held its locks a moment ago.
    std::thread::sleep(RECHECK_INTERVAL);
    for mounted in config
        .mounted
        .iter()
        .filter(|mounted| mounted.remount_symlink.is_some())
    {
        if let Some(git) = mounted.sensitive.path.parent() {
            relocation::restore_if_unused(git);
        }
    }
}

/// The state of a monitor whose sandbox is running.
struct Monitor {
    enforcer: Enforcer,
    mounts: ProtectiveMounts,
    config: MonitorConfig,
    /// The pidfd of the sandbox's first process.
    init: OwnedFd,
    /// The project's root directory, wherever it is moved to.
    root_directory: Directory,
    moved: Option<ProjectMove>,
}

impl Monitor {
    /// Runs the main loop, and returns when every process of the sandbox has ended.
    fn watch_until_exit(&mut self) {
        let started = Instant::now();
        let mut next_recheck = started + RECHECK_INTERVAL;
        let mut next_sample = started;
        let mut recheck_started = None;
        self.enforcer.watcher.search_everything();
        loop {
            let is_busy = self.step();
            if self.enforcer.quarantines.stop_reason.is_some() {
                let _ = rustix::process::pidfd_send_signal(&self.init, Signal::KILL);
            }

            let now = Instant::now();
            if now >= next_sample {
                self.enforcer.activity.sample();
                // A command that becomes idle mostly does so early, so samples are frequent at
                // first.
                let wait = (now - started) / SAMPLE_AGE_DIVISOR;
                next_sample = now + wait.clamp(RECHECK_INTERVAL / 100, RECHECK_INTERVAL / 2);
            }
            if !is_busy && let Some(recheck_start) = recheck_started.take() {
                next_recheck = now + RECHECK_INTERVAL.max(RECHECK_BACKOFF * (now - recheck_start));
            }
            if now >= next_recheck && !is_busy {
                self.enforcer.watcher.recheck();
                recheck_started = Some(now);
                continue;
            }

            let timeout = if is_busy {
                Duration::ZERO
            } else {
                next_sample.min(next_recheck) - now
            };
            if self.wait_for_exit(timeout) {
                return;
            }
        }
    }

    /// Searches once more after the sandbox has ended. Nothing can change a file any more, so the
    /// result is final.
    fn final_search(&mut self) {
        self.mounts.detach();
        self.enforcer.watcher.stop_watching();
        while self.step() {}
        self.enforcer.watcher.recheck();
        while self.step() {}
    }

    /// Handles new events, and then does a small part of the search. Returns `false` if there is
    /// nothing left to do.
    fn step(&mut self) -> bool {
        if !self.follow_project() {
            return false;
        }
        let changes = self.enforcer.watcher.poll();
        if changes.concerns_git {
            self.mounts.check(&mut self.enforcer);
            lfs::install_hooks(&self.config, &mut self.enforcer.quarantines.report);
            for sensitive in &self.config.watched {
                self.enforcer
                    .check_sensitive_path(sensitive, Author::Unknown);
            }
        }
        for directory in &changes.directories {
            self.enforcer.check_directory(directory, Author::Unknown);
        }
        for link in &changes.links {
            self.enforcer.check_symlink(link);
        }
        for directory in &changes.too_deep {
            self.enforcer.quarantine_deep_directory(directory);
        }
        self.enforcer.watcher.is_searching() || !changes.directories.is_empty()
    }

    /// Follows the project if it has left its path, and stops the sandbox, because mounts can no
    /// longer be restored by name.
    ///
    /// Returns `false` if the project has been deleted. Whatever has its path now was not written
    /// by the sandbox.
    fn follow_project(&mut self) -> bool {
        let Ok(root) = std::fs::read_link(self.root_directory.fd_path()) else {
            return true;
        };
        if root == self.config.project.root {
            return true;
        }
        self.enforcer
            .quarantines
            .stop_reason
            .get_or_insert(StopReason::ProjectMoved);
        if self
            .root_directory
            .metadata()
            .is_ok_and(|metadata| metadata.nlink() == 0)
        {
            return false;
        }

        let moved = ProjectMove {
            from: self.config.project.root.clone(),
            to: root.clone(),
        };
        self.config.project.follow_move(&moved);
        let mounted = self
            .config
            .mounted
            .iter_mut()
            .map(|mounted| &mut mounted.sensitive);
        mounted
            .chain(&mut self.config.watched)
            .for_each(|sensitive| moved.apply(&mut sensitive.path));
        self.mounts.follow_move(&moved);
        self.enforcer.follow_move(&moved);
        self.moved = Some(ProjectMove {
            from: self.root_directory.path.clone(),
            to: root,
        });
        true
    }

    /// Waits up to `timeout` for an inotify event or for the sandbox to end. Returns whether the
    /// sandbox has ended.
    fn wait_for_exit(&self, timeout: Duration) -> bool {
        let mut fds = vec![PollFd::new(&self.init, PollFlags::IN)];
        fds.extend(
            self.enforcer
                .watcher
                .inotify()
                .map(|inotify| PollFd::new(inotify, PollFlags::IN)),
        );
        let _ = rustix::event::poll(
            &mut fds,
            Some(&Timespec::try_from(timeout).unwrap_or_default()),
        );
        !fds[0].revents().is_empty()
    }
}
