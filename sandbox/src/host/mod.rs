//! The supervisor's side of a sandbox.

pub(crate) mod capture;
mod ids;
mod process;
mod redirect;
pub(crate) mod run;
pub(crate) mod start;
mod streams;
mod terminal;
