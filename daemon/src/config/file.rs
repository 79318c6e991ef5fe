//! The text of the operator file, and errors that point into it without giving a secret away.

use std::fmt::Display;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use weir_limits::process::CONFIG_BYTES;
use weir_policy::{Diagnostic, mask_keys};

use crate::places::xdg_dir;
use crate::{CliError, trusted};

/// No secret has any business in these tables.
const PLAIN_TABLES: [&str; 5] = ["identity", "limits", "middleware", "network", "reaper"];
/// Wherever a line is, one of these in it suggests a secret.
const SIGNS_OF_A_SECRET: [&str; 8] = ["@", "?", "credential", "material", "key", "token", "secret", "password"];

/// The operator file as it was read at one moment.
#[derive(Clone, PartialEq)]
pub(crate) struct OperatorFile {
    pub(crate) path: PathBuf,
    pub(super) text: Arc<str>,
    /// False for a pipe, which can be read only once.
    pub(crate) is_regular: bool,
}

impl OperatorFile {
    /// Reads `path`, or else the user's own file if there is one.
    pub(crate) fn read(path: Option<&Path>) -> Result<Option<Self>, CliError> {
        let usual =
            || xdg_dir("XDG_CONFIG_HOME", ".config").map(|dir| dir.join("config.toml")).filter(|file| file.exists());
        let Some(path) = path.map(Path::to_path_buf).or_else(usual) else { return Ok(None) };
        let name = path.display().to_string();
        let bytes = trusted::read(&path, CONFIG_BYTES, CONFIG_BYTES.row().default);
        let bytes = bytes.map_err(CliError::cannot(format!("read the operator file {name}")))?;
        let text = (*weir_policy::decode_text(&name, &bytes)?).into();
        Ok(Some(Self { is_regular: path.is_file(), path, text }))
    }

    /// What the paths in it are relative to.
    pub(super) fn directory(&self) -> &Path {
        self.path.parent().unwrap_or(Path::new(""))
    }

    /// An error of weir's own about the bytes `span`. It quotes the line only if that can hold no secret.
    pub(super) fn error(&self, span: Range<usize>, message: impl Display) -> Diagnostic {
        let may_hold_secret = self.may_hold_secret(span.start);
        let error = Diagnostic::at(&self.path.display().to_string(), &self.text, span, message).with_typography_hint();
        if may_hold_secret { error.without_excerpt() } else { error }
    }

    /// An error of the TOML reader's, whose message quotes the value that it did not expect.
    pub(super) fn syntax_error(&self, error: &toml::de::Error) -> Diagnostic {
        let span = error.span().unwrap_or(0..0);
        let mut message = mask_keys(error.message());
        if self.may_hold_secret(span.start)
            && !message.starts_with("unknown field")
            && let Some((found, expected)) = message.rsplit_once(", expected ")
            && let Some((kind, _value)) = found.split_once(['"', '`'])
        {
            message = format!("{}, expected {expected}", kind.trim_end());
        }
        self.error(span, message)
    }

    /// No secret belongs in the file, but the line at `offset` may be one on which somebody wrote one.
    fn may_hold_secret(&self, offset: usize) -> bool {
        let number = self.text.bytes().take(offset).filter(|byte| *byte == b'\n').count();
        let lines = || self.text.split('\n').take(number + 1);
        let line = lines().last().unwrap_or_default().to_ascii_lowercase();
        let header = lines().filter_map(|line| line.trim_start().strip_prefix('[')).last();
        let table = header.and_then(|header| header.trim_start_matches(['[', ' ']).split(['.', ']', ' ']).next());
        !table.is_some_and(|table| PLAIN_TABLES.contains(&table))
            || SIGNS_OF_A_SECRET.iter().any(|sign| line.contains(sign))
    }
}
