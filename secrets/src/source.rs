//! [`SecretSource`]: where a secret comes from, as it is written in the operator file (weir's TOML
//! configuration).

use std::path::{Path, PathBuf};

use schemars::JsonSchema;
use serde::Deserialize;

/// The length from which an unconventional variable name is suspected of being a key.
const MIN_KEY_LENGTH: usize = 16;

/// Where a secret comes from. It is never in the operator file itself.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(try_from = "RawSource")]
#[schemars(with = "SourceTable", rename = "Source")]
pub enum SecretSource {
    /// The secret is in this variable of weir's own environment.
    Env(String),
    /// The secret is in this file, whose path is relative to the operator file.
    File(PathBuf),
    /// The secret is the output of this command. The first word is the program.
    Command(Vec<String>),
}

/// Any TOML value. Deserializing it cannot fail, because serde's own error would quote a secret
/// that was written instead of its source.
#[derive(Deserialize)]
#[serde(untagged)]
enum RawSource {
    Table(SourceTable),
    Other(serde::de::IgnoredAny),
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct SourceTable {
    env: Option<String>,
    file: Option<PathBuf>,
    command: Option<Vec<String>>,
}

impl TryFrom<RawSource> for SecretSource {
    type Error = &'static str;

    /// Accepts a table with exactly one key.
    fn try_from(raw: RawSource) -> Result<Self, Self::Error> {
        match raw {
            RawSource::Table(SourceTable {
                env: Some(name),
                file: None,
                command: None,
            }) => Ok(Self::Env(name)),
            RawSource::Table(SourceTable {
                env: None,
                file: Some(path),
                command: None,
            }) => Ok(Self::File(path)),
            RawSource::Table(SourceTable {
                env: None,
                file: None,
                command: Some(words),
            }) if !words.is_empty() => Ok(Self::Command(words)),
            _ => Err(
                "a secret's source is { env = \"NAME\" }, { file = \"PATH\" } \
                      or { command = [\"PROGRAM\", \"ARG\"] }",
            ),
        }
    }
}

impl SecretSource {
    /// Describes the source for an error message, leaving out whatever might be a secret.
    /// `directory` is the operator file's directory.
    pub fn describe(&self, directory: &Path) -> String {
        match self {
            Self::Env(name) if looks_like_a_key(name) => {
                "the variable that `env` names (a name, not a key)".into()
            }
            Self::Env(name) => format!("the variable {name}"),
            Self::File(path) => format!("the file {}", directory.join(path).display()),
            Self::Command(words) => {
                // A whole command line may have been written as one word, and its arguments might
                // contain a secret.
                let program = words.first().and_then(|word| word.split(' ').next());
                format!("the output of `{}`", program.unwrap_or_default())
            }
        }
    }
}

/// Returns whether the operator has probably written a variable's value where its name belongs.
fn looks_like_a_key(name: &str) -> bool {
    let is_conventional = name.contains('_')
        && name
            .bytes()
            .all(|byte| matches!(byte, b'A'..=b'Z' | b'0'..=b'9' | b'_'));
    name.len() >= MIN_KEY_LENGTH && !is_conventional
}
