//! This stage decides whether a caller may reach a destination.
//!
//! It identifies the caller, evaluates the policy, and only then resolves the name and checks its
//! addresses. The result is a `Route`, which every later stage needs in order to send anything.

pub(crate) mod mode;
pub(crate) mod route;
pub(crate) mod router;
pub(crate) mod session;
