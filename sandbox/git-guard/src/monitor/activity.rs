//! Telling that a sandbox has not run at all for a while, so that a change in that time was the user's.
//!
//! inotify does not say who changed a file, and the sandbox writes with the user's own ids.

use std::fs;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::PathBuf;

use crate::review::survey::Timestamp;

/// Reading more at every sample would cost too much, and a sandbox with more threads is never still.
const MAX_THREADS: usize = 64;

/// The default knows no sandbox, and so never finds it asleep.
#[derive(Default)]
pub(super) struct ActivityTracker {
    /// The sandbox's root, which has its `/proc`.
    root: Option<OwnedFd>,
    /// How often each thread had left the processor at the last sample. `None` if one was running.
    switches: Option<String>,
    unchanged_since: Timestamp,
}

impl ActivityTracker {
    pub(super) fn new(root: &OwnedFd) -> ActivityTracker {
        ActivityTracker { root: root.try_clone().ok(), ..ActivityTracker::default() }
    }

    pub(super) fn sample(&mut self) {
        let switches = self.read_switch_counts();
        if switches.is_none() || switches != self.switches {
            self.switches = switches;
            self.unchanged_since = Timestamp::precise();
        }
    }

    /// Whether no thread of the sandbox has run from before `time` until now.
    pub(super) fn is_idle_since(&mut self, time: Timestamp) -> bool {
        self.sample();
        self.switches.is_some() && self.unchanged_since < time
    }

    fn read_switch_counts(&self) -> Option<String> {
        let proc = PathBuf::from(format!("/proc/self/fd/{}/proc", self.root.as_ref()?.as_raw_fd()));
        let (mut switches, mut threads) = (String::new(), 0);
        for process in fs::read_dir(proc).ok()? {
            let process = process.ok()?;
            if process.file_name().to_str().is_none_or(|name| name.parse::<u32>().is_err()) {
                continue;
            }
            for thread in fs::read_dir(process.path().join("task")).ok()? {
                threads += 1;
                let status = fs::read_to_string(thread.ok()?.path().join("status")).ok()?;
                if threads > MAX_THREADS || status.lines().any(|line| line.starts_with("State:\tR")) {
                    return None;
                }
                let counts = ["Pid:", "voluntary_ctxt_switches:", "nonvoluntary_ctxt_switches:"];
                for name in counts {
                    switches.push_str(status.lines().find(|line| line.starts_with(name))?);
                }
            }
        }
        (threads > 0).then_some(switches)
    }
}
