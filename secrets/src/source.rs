//! A secret's source, as the operator file writes it.

use std::path::{Path, PathBuf};

use schemars::JsonSchema;
use serde::Deserialize;

/// Where a secret comes from. It is never in the operator file itself.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(try_from = "RawSource")]
#[schemars(with = "SourceTable")]
pub enum SecretSource {
    /// A variable of weir's own environment.
    Env(String),
    /// A file, relative to the operator file.
    File(PathBuf),
    /// What a program prints. The first word is the program.
    Command(Vec<String>),
}

/// Takes anything, since serde's own error would quote a secret that was written in place of its source.
#[derive(Deserialize)]
#[serde(untagged)]
enum RawSource {
    Source(SourceTable),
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

    fn try_from(written: RawSource) -> Result<Self, Self::Error> {
        match written {
            RawSource::Source(SourceTable { env: Some(name), file: None, command: None }) => Ok(Self::Env(name)),
            RawSource::Source(SourceTable { env: None, file: Some(path), command: None }) => Ok(Self::File(path)),
            RawSource::Source(SourceTable { env: None, file: None, command: Some(words) }) if !words.is_empty() => {
                Ok(Self::Command(words))
            }
            _ => Err(r#"a secret's source is { env = "NAME" }, { file = "PATH" } or { command = ["PROGRAM", "ARG"] }"#),
        }
    }
}

impl SecretSource {
    /// Names the source for an error message. `directory` is the operator file's.
    pub fn describe(&self, directory: &Path) -> String {
        match self {
            Self::Env(name) if looks_like_a_key(name) => "the variable that `env` names (a name, not a key)".into(),
            Self::Env(name) => format!("the variable {name}"),
            Self::File(path) => format!("the file {}", directory.join(path).display()),
            Self::Command(words) => {
                let program = words.first().and_then(|word| word.split(' ').next());
                format!("the output of `{}`", program.unwrap_or_default())
            }
        }
    }
}

/// Whether somebody has probably written a variable's value where its name belongs.
fn looks_like_a_key(name: &str) -> bool {
    let is_conventional =
        name.contains('_') && name.bytes().all(|byte| matches!(byte, b'A'..=b'Z' | b'0'..=b'9' | b'_'));
    name.len() >= 16 && !is_conventional
}
