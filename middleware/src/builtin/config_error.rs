//! The errors in a policy's middleware entry that names a built-in, which is middleware that runs
//! inside weir.

use weir_limits::Quantity;
use weir_limits::middleware::{SECRET_PATTERN_BYTES, SECRET_PATTERNS};

/// The reason why a built-in cannot be configured. A pattern's `number` is its position in
/// `patterns`, from 1.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "each message says what the variant is")]
pub enum BuiltinConfigError {
    #[error("{0:?} is not a built-in; those are `openshell/regex` and `weir/secrets`")]
    UnknownBuiltin(String),
    #[error("the config of `weir/secrets` has `mode` and `patterns`, and no {0:?}")]
    UnknownKey(String),
    #[error("the `mode` of `weir/secrets` is `redact` or `deny`")]
    InvalidMode,
    #[error("`patterns` is a list of regular expressions")]
    PatternsNotAList,
    #[error("there are more `patterns` than {} ({limit})", SECRET_PATTERNS.id())]
    TooManyPatterns { limit: Quantity },
    #[error("pattern {number} is not a string; put it in quotes")]
    PatternNotAString { number: usize },
    #[error("pattern {number} cannot be used: {cause}")]
    PatternSyntax { number: usize, cause: String },
    #[error("pattern {number} cannot be used: it can match no text at all")]
    PatternMatchesEmpty { number: usize },
    #[error("pattern {number} compiles to more than {} ({limit})", SECRET_PATTERN_BYTES.id())]
    PatternTooLarge { number: usize, limit: Quantity },
}
