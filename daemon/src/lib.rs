//! Making a supervisor from its files, joining it to a sandbox and a fleet, and keeping it current.

pub(crate) mod assemble;
pub(crate) mod confine;
pub(crate) mod environment;
pub(crate) mod inputs;
pub(crate) mod joining;
mod link;
pub(crate) mod membership;
pub(crate) mod operator;
mod reload;
mod stamps;
pub(crate) mod vm;
