//! This module reports each quarantine, and decides when there have been so many that the sandbox
//! must be stopped.
//!
//! A quarantine is the renaming of a hook or a configuration that the sandbox wrote, so that git
//! ignores it. The monitor process performs them, and keeps this log.

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use super::protocol::{MonitorConfig, MonitorLimits, StopReason};
use crate::record;
use crate::report::{REVIEW_ADVICE, Report};

/// The monitor's findings, with a count of the quarantines of each path.
pub(crate) struct QuarantineLog {
    pub(crate) report: Report,
    /// The first reason to kill the sandbox, once there is one.
    pub(crate) stop_reason: Option<StopReason>,
    counts: HashMap<PathBuf, usize>,
    limits: MonitorLimits,
    record_dir: PathBuf,
}

impl QuarantineLog {
    /// Creates an empty log.
    pub(crate) fn new(config: &MonitorConfig) -> QuarantineLog {
        QuarantineLog {
            report: Report::new(&config.project.root),
            stop_reason: None,
            counts: HashMap::new(),
            limits: config.limits,
            record_dir: config.record_dir.clone(),
        }
    }

    /// Records an attempt to quarantine `path`. `moved` is the file's new path, or the reason why
    /// it could not be moved.
    pub(crate) fn add(
        &mut self,
        path: &Path,
        message: &str,
        moved: io::Result<PathBuf>,
        details: Vec<String>,
    ) {
        if moved
            .as_ref()
            .is_err_and(|error| error.kind() == ErrorKind::NotFound)
        {
            return;
        }
        // Past the limit, the sandbox has been stopped, and the remaining files are quarantined
        // silently.
        let total: usize = self.counts.values().sum();
        if total > self.limits.reversals && moved.is_ok() {
            return;
        }

        let repeats = self.counts.entry(path.into()).or_default();
        *repeats += 1;
        let stop = match &moved {
            Err(_) => Some(StopReason::QuarantineFailed),
            Ok(_) if *repeats > self.limits.repeats => Some(StopReason::Repeats),
            Ok(_) if total >= self.limits.reversals => Some(StopReason::Reversals),
            Ok(_) => None,
        };
        self.stop_reason = self.stop_reason.or(stop);

        let message = match moved {
            Ok(new_path) => format!(
                "{message}. That version is now {}",
                self.report.display_path(&new_path)
            ),
            Err(error) => format!("{message}. It could not be moved ({error}); {REVIEW_ADVICE}"),
        };
        self.report.add(path, message, details);
        record::save_findings(&self.record_dir, &self.report.text);
    }

    /// Saves the findings in the run's record, and marks the record as watched to its end.
    pub(crate) fn complete(&self) {
        record::save_findings(&self.record_dir, &self.report.text);
        record::mark_complete(&self.record_dir);
    }
}
