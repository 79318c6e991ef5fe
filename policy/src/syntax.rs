//! This layer reads text into a YAML tree, and reports errors with their locations.

pub(crate) mod diagnostic;
pub(crate) mod encoding;
pub(crate) mod keys;
pub(crate) mod node;
pub(crate) mod schema;
pub(crate) mod value;
pub mod yaml;
