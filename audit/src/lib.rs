//! Audit records, their OCSF form and the bounded queue that writes them.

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
pub use record::{Activity, CallerProcess, ChangeId, Finding, Outcome, Record, RequestInfo, RuleInfo, Severity};
pub use summary::{DenialSummary, SummaryEntry};
pub use writer::AuditSinks;
