//! This crate writes weir's audit log, and reads it back.
//!
//! The proxy describes each decision as a [`Record`] and passes it to an [`AuditLog`], which
//! encodes it as one line of OCSF JSON into a bounded queue. A background thread writes the queue
//! to a rotating [`LogFile`], so traffic never waits for the disk.
//!
//! [`AuditEvent`] formats a stored line for people, and [`DenialSummary`] collects the denials that
//! `weir run` prints at exit.

mod file;
mod fold;
mod line;
mod ocsf;
mod queue;
mod record;
mod summary;
#[cfg(test)]
mod tests;
mod writer;

pub use file::LogFile;
pub use file::directory::RotatedFiles;
pub use line::{AuditEvent, format_line};
pub use queue::AuditLog;
pub use record::{
    Activity, CallerProcess, ChangeId, Finding, Outcome, Record, RequestInfo, RuleInfo, Severity,
};
pub use summary::{DenialSummary, SummaryEntry};
pub use writer::AuditSinks;
