//! This module reads YAML into a tree that records where each node was written.
//!
//! It is weir's only YAML reader. Policies and profiles are loaded from the tree, the advisor uses
//! its positions to edit a policy's text in place, and skills read their front matter with it.
//!
//! An alias is stored as a reference and never copied, but it counts towards the limits in
//! [`YamlOptions`] as if it had been expanded. Code that walks a [`YamlDocument`] therefore does a
//! bounded amount of work.

mod error;
mod parser;
#[cfg(test)]
mod tests;
mod tree;

pub use self::error::{YamlError, YamlErrorKind};
pub use self::parser::YamlOptions;
pub use self::tree::{NodeKind, YamlDocument, YamlNode};
