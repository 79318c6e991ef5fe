//! This module detects that a sandbox has not run at all for a while, which proves that a change in
//! that time was the user's.
//!
//! inotify does not say who changed a file, and the sandbox writes with the user's own ids.

use std::fs;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::PathBuf;

use crate::stamp::Timestamp;

/// A sandbox with more threads than this never counts as idle, because sampling them all would cost
/// too much.
const MAX_THREADS: usize = 64;

/// Samples the context-switch counts of a sandbox's threads. The default value has no sandbox, and
/// never reports it as idle.
#[derive(Default)]
pub(crate) struct ActivityTracker {
    /// The sandbox's root directory, which contains its `/proc`.
    root: Option<OwnedFd>,
    /// Every thread's id and context-switch counts at the last sample, or `None` if a thread was
    /// running.
    switches: Option<String>,
    unchanged_since: Timestamp,
}

impl ActivityTracker {
    /// Tracks the sandbox whose root directory is `root`.
    pub(crate) fn new(root: &OwnedFd) -> ActivityTracker {
        ActivityTracker {
            root: root.try_clone().ok(),
            ..ActivityTracker::default()
        }
    }

    /// Takes a sample, and restarts the idle period if any thread has run since the last one.
    pub(crate) fn sample(&mut self) {
        let switches = self.read_switch_counts();
        if switches.is_none() || switches != self.switches {
            self.switches = switches;
            self.unchanged_since = Timestamp::precise();
        }
    }

    /// Returns whether no thread of the sandbox has run between `time` and now.
    pub(crate) fn is_idle_since(&mut self, time: Timestamp) -> bool {
        self.sample();
        self.switches.is_some() && self.unchanged_since < time
    }

    fn read_switch_counts(&self) -> Option<String> {
        let proc = PathBuf::from(format!(
            "/proc/self/fd/{}/proc",
            self.root.as_ref()?.as_raw_fd()
        ));
        let mut switches = String::new();
        let mut threads = 0;
        for process in fs::read_dir(proc).ok()? {
            let process = process.ok()?;
            // Only the entries of `/proc` that are numbers are processes.
            if process
                .file_name()
                .to_str()
                .is_none_or(|name| name.parse::<u32>().is_err())
            {
                continue;
            }
            for thread in fs::read_dir(process.path().join("task")).ok()? {
                threads += 1;
                let status = fs::read_to_string(thread.ok()?.path().join("status")).ok()?;
                if threads > MAX_THREADS || status.lines().any(|line| line.starts_with("State:\tR"))
                {
                    return None;
                }
                let counts = [
                    "Pid:",
                    "voluntary_ctxt_switches:",
                    "nonvoluntary_ctxt_switches:",
                ];
                for name in counts {
                    switches.push_str(status.lines().find(|line| line.starts_with(name))?);
                }
            }
        }
        (threads > 0).then_some(switches)
    }
}
