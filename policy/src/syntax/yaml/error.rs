//! These are the errors of the YAML reader.

use granit_parser::ScanError;

/// Describes why a text could not be read as YAML, and where reading stopped.
#[derive(Debug, thiserror::Error)]
#[error("{kind}")]
pub struct YamlError {
    /// Says what is wrong.
    pub kind: YamlErrorKind,
    /// Gives the position in the text, in bytes.
    pub offset: usize,
    /// Gives the line of that position, counted from 1.
    pub line: usize,
}

/// Lists the ways in which reading YAML can fail. The options named here are fields of
/// [`YamlOptions`](super::YamlOptions).
#[derive(Debug, thiserror::Error)]
pub enum YamlErrorKind {
    /// The text is not valid YAML.
    #[error("{}", .0.info())]
    Syntax(#[source] Box<ScanError>),
    /// The text contains a NUL character.
    #[error("the file holds a NUL byte, so it is not plain text")]
    Nul,
    /// A node has a tag outside YAML's core schema, and `allow_custom_tags` is off.
    #[error("custom YAML tags are not supported")]
    CustomTag,
    /// The text has a second document that is not empty, and `allow_multiple_documents` is off.
    #[error("a second YAML document starts here")]
    SecondDocument,
    /// An alias refers to a node that contains the alias.
    #[error("this alias is inside its own anchor")]
    RecursiveAlias,
    /// The text exceeds `max_depth`.
    #[error("lists and maps are nested too deeply")]
    TooDeep,
    /// The text exceeds `max_aliases`.
    #[error("the file has too many aliases")]
    TooManyAliases,
    /// The text exceeds `max_nodes`.
    #[error("the file has too many keys and values, with its aliases expanded")]
    TooManyNodes,
    /// The text exceeds `max_bytes`.
    #[error("the file is too large, with its aliases expanded")]
    TooLarge,
}
