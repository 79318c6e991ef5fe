//! These modules implement the subcommands, one module for each family. `dispatch` lists them and
//! picks the one to run.

mod answer;
mod conversations;
mod delegate;
mod demo;
pub(crate) mod dispatch;
mod doctor;
mod fleet;
mod gateway;
mod image;
mod limits;
mod logs;
mod middleware;
mod policy;
mod proposals;
mod proxy;
mod recover;
mod reference;
mod run;
mod sandbox;
mod schedule;
mod schema;
mod top;

/// The exit status for a failure of weir itself, in a command that otherwise exits with a sandboxed
/// command's status.
const WEIR_FAILED: u8 = 125;
