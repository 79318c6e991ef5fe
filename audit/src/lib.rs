//! Audit records, their OCSF form and the bounded queue that writes them.

mod file;
mod line;
mod ocsf;
mod queue;
mod record;
mod summary;

pub use file::{LogFile, numbered};
pub use line::{Event, one_line};
pub use queue::Log;
pub use record::{Activity, Finding, Outcome, Program, Record, Request, Rule, Severity};
pub use summary::{Denial, Summary};
