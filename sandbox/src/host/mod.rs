//! The supervisor's side of a sandbox.

pub(crate) mod capture;
mod cgroup;
pub(crate) mod console;
pub(crate) mod exec;
pub(crate) mod frozen;
mod ids;
pub(crate) mod inward;
pub(crate) mod native;
pub(crate) mod process;
mod redirect;
pub(crate) mod run;
pub(crate) mod start;
mod streams;
mod terminal;
