//! Audit records, their OCSF form and the bounded queue that writes them.

mod expiry;
mod file;
mod fold;
mod folder;
mod json;
mod line;
mod ocsf;
mod queue;
mod record;
mod summary;
#[cfg(test)]
mod tests;
mod writer;

pub use file::LogFile;
pub use folder::OlderFiles;
pub use line::{Event, one_line};
pub use queue::Log;
pub use record::{Activity, Change, Finding, Outcome, Program, Record, Request, Rule, Severity};
pub use summary::{Denial, Summary};
pub use writer::Sinks;
