//! The guard's process: its start, its loop and its last search.

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::time::Duration;
use std::{env, io, process};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::Signal;
use tokio::time::Instant;
use weir_limits::sandbox::GIT_RECHECK;

use super::activity::ActivityTracker;
use super::judge::{Author, Enforcer};
use super::mounted::ProtectiveMounts;
use super::watcher::Watcher;
use super::{MonitorConfig, MonitorOutcome, PROCESS_NAME, StopReason, lfs};
use crate::channel;
use crate::review::directory::Directory;
use crate::review::shelter;
use crate::review::survey::ProjectMove;

/// If this process was started as a guard, does that job and never returns.
pub(in crate::review) fn enter_if_guard() {
    if env::args_os().next().is_none_or(|name| name != PROCESS_NAME) {
        return;
    }
    // A signal for weir's process group, such as Ctrl-Z, must not reach the guard.
    crate::detach();
    let _ = env::set_current_dir("/");
    let supervisor = io::stdin().as_fd().try_clone_to_owned().map(UnixStream::from);
    process::exit(i32::from(supervisor.and_then(|supervisor| run(&supervisor)).is_err()));
}

fn run(supervisor: &UnixStream) -> io::Result<()> {
    let (config, _) = channel::receive::<MonitorConfig>(supervisor, u64::MAX)?;
    let project = Directory::open(&config.scope.root)?;
    let mut enforcer = Enforcer::new(&config, Watcher::new(&config));
    let mounts = ProtectiveMounts::new(&config, &mut enforcer);
    config.repositories.iter().for_each(|directory| enforcer.check_directory(directory, Author::User));
    config.watched.iter().for_each(|sensitive| enforcer.check_sensitive_path(sensitive, Author::User));

    let Ok(((), handles)) = channel::receive(supervisor, u64::MAX) else {
        // The sandbox did not start.
        drop(mounts);
        return channel::send(supervisor, &MonitorOutcome::default(), &[]);
    };
    let [init, root] = <[OwnedFd; 2]>::try_from(handles).map_err(|_| channel::protocol_error())?;
    let mounts = mounts.and_then(|mounts| mounts.attach(&init, &root));
    channel::send(supervisor, &mounts.as_ref().map(drop).map_err(ToString::to_string), &[])?;
    enforcer.activity = ActivityTracker::new(&root);

    let mut monitor = Monitor { enforcer, mounts: mounts?, config, init, project, moved: None };
    monitor.watch_until_exit();
    monitor.final_search();
    let Monitor { mut enforcer, mounts, config, moved, .. } = monitor;
    drop(mounts);
    let outcome = MonitorOutcome { moved, ..enforcer.finish() };
    // The supervisor takes anything that it can read before it asks for a sign that the guard has died.
    let _ = channel::receive::<()>(supervisor, 0);
    let sent = channel::send(supervisor, &outcome, &[]);
    if sent.is_ok() {
        return sent;
    }
    // A weir that was killed cannot move the configurations back, and it may have still held its locks just now.
    std::thread::sleep(Duration::from_millis(GIT_RECHECK.row().default));
    for mounted in config.mounted.iter().filter(|mounted| mounted.link.is_some()) {
        mounted.sensitive.path.parent().into_iter().for_each(shelter::restore_if_unused);
    }
    sent
}

struct Monitor {
    enforcer: Enforcer,
    mounts: ProtectiveMounts,
    config: MonitorConfig,
    init: OwnedFd,
    /// The project's root, wherever it is moved to.
    project: Directory,
    moved: Option<ProjectMove>,
}

impl Monitor {
    /// Returns when every process of the sandbox has ended.
    fn watch_until_exit(&mut self) {
        let interval = Duration::from_millis(GIT_RECHECK.row().default);
        let started = Instant::now();
        let (mut next_recheck, mut next_sample) = (started + interval, started);
        let mut recheck_started = None;
        self.enforcer.watcher.search_everything();
        loop {
            let is_busy = self.step();
            if self.enforcer.stop_reason.is_some() {
                let _ = rustix::process::pidfd_send_signal(&self.init, Signal::KILL);
            }
            let now = Instant::now();
            if now >= next_sample {
                self.enforcer.activity.sample();
                // A command that goes on to sleep mostly does so early.
                next_sample = now + ((now - started) / 8).clamp(interval / 100, interval / 2);
            }
            if !is_busy && let Some(began) = recheck_started.take() {
                // Searching again takes at most a tenth of the time.
                next_recheck = now + interval.max(9 * (now - began));
            }
            if now >= next_recheck && !is_busy {
                self.enforcer.watcher.recheck();
                recheck_started = Some(now);
                continue;
            }
            let timeout = if is_busy { Duration::ZERO } else { next_sample.min(next_recheck) - now };
            if self.wait_for_exit(timeout) {
                return;
            }
        }
    }

    /// Nothing can change a file any more, so whatever this search leaves is final.
    fn final_search(&mut self) {
        self.mounts.detach();
        self.enforcer.watcher.stop_watching();
        while self.step() {}
        self.enforcer.watcher.recheck();
        while self.step() {}
    }

    /// Deals with what has just happened, and then does a little of the search. False if nothing is left to do.
    fn step(&mut self) -> bool {
        if !self.follow_project() {
            return false;
        }
        let changes = self.enforcer.watcher.poll();
        if changes.concerns_git {
            self.mounts.check(&mut self.enforcer);
            lfs::install_hooks(&self.config, &mut self.enforcer.report);
            self.config
                .watched
                .iter()
                .for_each(|sensitive| self.enforcer.check_sensitive_path(sensitive, Author::Unknown));
        }
        changes.directories.iter().for_each(|directory| self.enforcer.check_directory(directory, Author::Unknown));
        changes.links.iter().for_each(|link| self.enforcer.check_symlink(link));
        changes.too_deep.iter().for_each(|directory| self.enforcer.quarantine_deep_directory(directory));
        self.enforcer.watcher.is_searching() || !changes.directories.is_empty()
    }

    /// Stops the sandbox if the project has left its path, since the mounts can no longer be put back by name, and
    /// goes on at the new one. False if the project is gone, so that whatever has its path now is not the sandbox's.
    fn follow_project(&mut self) -> bool {
        let Ok(now) = std::fs::read_link(self.project.fd_path()) else { return true };
        if now == self.config.scope.root {
            return true;
        }
        self.enforcer.stop_reason.get_or_insert(StopReason::ProjectMoved);
        if self.project.metadata().is_ok_and(|metadata| metadata.nlink() == 0) {
            return false;
        }
        let moved = ProjectMove { from: self.config.scope.root.clone(), to: now.clone() };
        self.config.scope.follow_move(&moved);
        let mounted = self.config.mounted.iter_mut().map(|mounted| &mut mounted.sensitive);
        mounted.chain(&mut self.config.watched).for_each(|sensitive| moved.apply(&mut sensitive.path));
        self.mounts.follow_move(&moved);
        self.enforcer.follow_move(&moved);
        self.moved = Some(ProjectMove { from: self.project.path.clone(), to: now });
        true
    }

    /// Waits for an event or for the sandbox's end, at most for `timeout`.
    fn wait_for_exit(&self, timeout: Duration) -> bool {
        let mut fds = vec![PollFd::new(&self.init, PollFlags::IN)];
        fds.extend(self.enforcer.watcher.inotify().map(|inotify| PollFd::new(inotify, PollFlags::IN)));
        let _ = rustix::event::poll(&mut fds, Some(&Timespec::try_from(timeout).unwrap_or_default()));
        !fds[0].revents().is_empty()
    }
}
