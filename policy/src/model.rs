//! This layer defines a loaded policy and a loaded provider profile, with their sections. `load`
//! creates these values, and `eval` makes decisions with them.

pub(crate) mod binding;
pub(crate) mod filesystem;
pub(crate) mod middleware;
pub(crate) mod policy;
pub(crate) mod profile;
