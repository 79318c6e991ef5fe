//! These modules replace the generation (one loaded configuration) of a running supervisor.
//!
//! A reload happens when a watched file changes or SIGHUP arrives (`watch`), when a person approves
//! a rule (`policy_store`), or when a gateway sends a policy revision. `candidate` builds the next
//! generation, `restart_only` finds the changes that a running sandbox cannot take, and `reloader`
//! installs the result.

mod candidate;
pub(crate) mod policy_store;
pub(crate) mod reloader;
mod restart_only;
pub(crate) mod watch;
