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

use super::activity::Activity;
use super::judge::{Author, Judge};
use super::mounted::Mounts;
use super::watcher::Watcher;
use super::{Assignment, NAME, Outcome, Stop, lfs};
use crate::channel;
use crate::review::directory::Directory;
use crate::review::shelter;
use crate::review::survey::Move;

/// If this process was started as a guard, does that job and never returns.
pub(in crate::review) fn enter_if_guard() {
    if env::args_os().next().is_none_or(|name| name != NAME) {
        return;
    }
    // A signal for weir's process group, such as Ctrl-Z, must not reach the guard.
    crate::detach();
    let _ = env::set_current_dir("/");
    let supervisor = io::stdin().as_fd().try_clone_to_owned().map(UnixStream::from);
    process::exit(i32::from(supervisor.and_then(|supervisor| run(&supervisor)).is_err()));
}

fn run(supervisor: &UnixStream) -> io::Result<()> {
    let (assignment, _) = channel::receive::<Assignment>(supervisor, u64::MAX)?;
    let project = Directory::open(&assignment.scope.root)?;
    let mut judge = Judge::new(&assignment, Watcher::new(&assignment));
    let mounts = Mounts::new(&assignment, &mut judge);
    assignment.repositories.iter().for_each(|directory| judge.examine(directory, Author::User));
    assignment.watched.iter().for_each(|obeyed| judge.obeyed(obeyed, Author::User));

    let Ok(((), handles)) = channel::receive(supervisor, u64::MAX) else {
        // The sandbox did not start.
        drop(mounts);
        return channel::send(supervisor, &Outcome::default(), &[]);
    };
    let [init, root] = <[OwnedFd; 2]>::try_from(handles).map_err(|_| channel::out_of_turn())?;
    let mounts = mounts.and_then(|mounts| mounts.attach(&init, &root));
    channel::send(supervisor, &mounts.as_ref().map(drop).map_err(ToString::to_string), &[])?;
    judge.activity = Activity::of(&root);

    let mut guard = Guard { judge, mounts: mounts?, assignment, init, project, moved: None };
    guard.keep_watch();
    guard.search_once_more();
    let Guard { mut judge, mounts, assignment, moved, .. } = guard;
    drop(mounts);
    let outcome = Outcome { moved, ..judge.conclude() };
    // The supervisor takes anything that it can read before it asks for a sign that the guard has died.
    let _ = channel::receive::<()>(supervisor, 0);
    let sent = channel::send(supervisor, &outcome, &[]);
    if sent.is_ok() {
        return sent;
    }
    // A weir that was killed cannot move the configurations back, and it may have still held its locks just now.
    std::thread::sleep(Duration::from_millis(GIT_RECHECK.row().default));
    for mounted in assignment.mounted.iter().filter(|mounted| mounted.link.is_some()) {
        mounted.obeyed.path.parent().into_iter().for_each(shelter::tidy);
    }
    sent
}

struct Guard {
    judge: Judge,
    mounts: Mounts,
    assignment: Assignment,
    init: OwnedFd,
    /// The project's root, wherever it is moved to.
    project: Directory,
    moved: Option<Move>,
}

impl Guard {
    /// Returns when every process of the sandbox has ended.
    fn keep_watch(&mut self) {
        let pause = Duration::from_millis(GIT_RECHECK.row().default);
        let started = Instant::now();
        let (mut next_recheck, mut next_sample) = (started + pause, started);
        let mut recheck_began = None;
        self.judge.watcher.search_everything();
        loop {
            let is_busy = self.step();
            if self.judge.stopped.is_some() {
                let _ = rustix::process::pidfd_send_signal(&self.init, Signal::KILL);
            }
            let now = Instant::now();
            if now >= next_sample {
                self.judge.activity.sample();
                // A command that goes on to sleep mostly does so early.
                next_sample = now + ((now - started) / 8).clamp(pause / 100, pause / 2);
            }
            if !is_busy && let Some(began) = recheck_began.take() {
                // Searching again takes at most a tenth of the time.
                next_recheck = now + pause.max(9 * (now - began));
            }
            if now >= next_recheck && !is_busy {
                self.judge.watcher.recheck();
                recheck_began = Some(now);
                continue;
            }
            let timeout = if is_busy { Duration::ZERO } else { next_sample.min(next_recheck) - now };
            if self.has_ended(timeout) {
                return;
            }
        }
    }

    /// Nothing can change a file any more, so whatever this search leaves is final.
    fn search_once_more(&mut self) {
        self.mounts.detach();
        self.judge.watcher.stop_watching();
        while self.step() {}
        self.judge.watcher.recheck();
        while self.step() {}
    }

    /// Deals with what has just happened, and then does a little of the search. False if nothing is left to do.
    fn step(&mut self) -> bool {
        if !self.follow_project() {
            return false;
        }
        let news = self.judge.watcher.news();
        if news.concerns_git {
            self.mounts.check(&mut self.judge);
            lfs::install_hooks(&self.assignment, &mut self.judge.report);
            self.assignment.watched.iter().for_each(|obeyed| self.judge.obeyed(obeyed, Author::Unknown));
        }
        news.directories.iter().for_each(|directory| self.judge.examine(directory, Author::Unknown));
        news.links.iter().for_each(|link| self.judge.link(link));
        news.too_deep.iter().for_each(|directory| self.judge.move_to_top(directory));
        self.judge.watcher.is_searching() || !news.directories.is_empty()
    }

    /// Stops the sandbox if the project has left its path, since the mounts can no longer be put back by name, and
    /// goes on at the new one. False if the project is gone, so that whatever has its path now is not the sandbox's.
    fn follow_project(&mut self) -> bool {
        let Ok(now) = std::fs::read_link(self.project.itself()) else { return true };
        if now == self.assignment.scope.root {
            return true;
        }
        self.judge.stopped.get_or_insert(Stop::Moved);
        if self.project.metadata().is_ok_and(|found| found.nlink() == 0) {
            return false;
        }
        let moved = Move { from: self.assignment.scope.root.clone(), to: now.clone() };
        self.assignment.scope.follow(&moved);
        let mounted = self.assignment.mounted.iter_mut().map(|mounted| &mut mounted.obeyed);
        mounted.chain(&mut self.assignment.watched).for_each(|obeyed| moved.apply(&mut obeyed.path));
        self.mounts.follow(&moved);
        self.judge.follow(&moved);
        self.moved = Some(Move { from: self.project.path.clone(), to: now });
        true
    }

    /// Waits for an event or for the sandbox's end, at most for `timeout`.
    fn has_ended(&self, timeout: Duration) -> bool {
        let mut fds = vec![PollFd::new(&self.init, PollFlags::IN)];
        fds.extend(self.judge.watcher.inotify().map(|inotify| PollFd::new(inotify, PollFlags::IN)));
        let _ = rustix::event::poll(&mut fds, Some(&Timespec::try_from(timeout).unwrap_or_default()));
        !fds[0].revents().is_empty()
    }
}
