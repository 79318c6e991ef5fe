//! This layer defines a loaded policy and a loaded profile.

pub(crate) mod policy;
pub(crate) mod profile;
