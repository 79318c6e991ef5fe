//! This layer reads the text of a policy or a profile, and reports what is wrong with it and where.
//!
//! `encoding` decodes the bytes and `yaml` parses the text. `document`, `node` and `fields` give
//! the loader typed access to the tree, and add each mistake to a `report` so that loading can
//! continue. `keys` lists the keys of the format, and `schema` publishes them as a JSON Schema.

pub(crate) mod diagnostic;
pub(crate) mod document;
pub(crate) mod encoding;
pub(crate) mod fields;
pub(crate) mod keys;
pub(crate) mod mask;
pub(crate) mod message;
pub(crate) mod node;
pub(crate) mod report;
pub(crate) mod schema;
pub mod yaml;
