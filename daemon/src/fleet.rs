//! These modules make a supervisor a member of a fleet, whose gateway supplies its policy and
//! collects its audit log.
//!
//! `join` enrols the supervisor before it starts, `membership` tracks the enrolment, and `link`
//! runs the connection to the gateway while the supervisor runs.

mod join;
pub(crate) mod link;
pub(crate) mod membership;

pub use self::join::{JoinOptions, join, join_long_lived, remove_sandbox};
pub use self::membership::Membership;
