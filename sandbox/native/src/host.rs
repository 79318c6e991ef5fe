//! The supervisor's side of a sandbox.

pub(crate) mod capture;
mod cgroup;
pub(crate) mod console;
mod escapes;
pub(crate) mod exec;
pub(crate) mod frozen;
mod ids;
pub(crate) mod inward;
pub(crate) mod native;
pub(crate) mod process;
mod redirect;
pub(crate) mod refusals;
pub(crate) mod run;
pub(crate) mod start;
pub(crate) mod streams;
mod terminal;
