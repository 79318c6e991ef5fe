//! Audit records, their OCSF form and the bounded queue that writes them.

mod file;
mod line;
mod ocsf;
mod queue;
mod record;
mod summary;

pub use file::{LogFile, numbered};
pub use line::{Event, Plain, one_line};
pub use queue::Log;
pub use record::{Activity, Outcome, Program, Record, Request, Rule};
pub use summary::{Denial, Summary};
