//! This layer defines the compiled form of a policy: its patterns, rules and endpoints, and the
//! indexes that find them.
//!
//! A lookup goes from a host to its endpoints through `endpoint_index`, from a port and a caller to
//! an `endpoint_group`, and from a path to a `rule` through `path_index`. The last step runs for
//! every request.

pub(crate) mod allow_flag;
pub(crate) mod binaries;
pub(crate) mod endpoint;
pub(crate) mod endpoint_group;
pub(crate) mod endpoint_index;
pub(crate) mod glob;
pub(crate) mod host_index;
pub(crate) mod host_pattern;
mod path_index;
pub(crate) mod rule;
pub(crate) mod source;
