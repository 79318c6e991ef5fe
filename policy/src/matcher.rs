//! This layer defines compiled patterns, rules and endpoints, and their indexes.

pub(crate) mod allow_flag;
pub(crate) mod binaries;
pub(crate) mod endpoint;
pub(crate) mod endpoint_group;
pub(crate) mod endpoint_index;
pub(crate) mod glob;
pub(crate) mod host_pattern;
pub(crate) mod path_index;
pub(crate) mod rule;
