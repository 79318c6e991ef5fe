//! These modules implement the advisor that runs in a supervisor.

pub(crate) mod policy_local;
pub(crate) mod proposals;
pub(crate) mod questions;
