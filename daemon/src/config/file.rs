//! This module reads the text of the operator file (weir's TOML configuration), and builds errors
//! that point into it without revealing a secret.
//!
//! No secret belongs in the operator file, but people paste one there by mistake, and that is often
//! the very line that has the error.

use std::fmt::Display;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use weir_limits::process::CONFIG_BYTES;
use weir_policy::{Diagnostic, mask_keys};

use crate::error::DaemonError;
use crate::paths::default_operator_file;
use crate::trusted;

/// The tables in which nobody has a reason to write a secret.
const TABLES_WITHOUT_SECRETS: [&str; 5] = ["identity", "limits", "middleware", "network", "reaper"];
/// Substrings which suggest that a line contains a secret, whatever table the line is in.
const SECRET_INDICATORS: [&str; 8] = [
    "@",
    "?",
    "credential",
    "material",
    "key",
    "token",
    "secret",
    "password",
];

/// The text of the operator file, as it was read at one moment.
#[derive(Clone, PartialEq)]
pub(crate) struct OperatorFile {
    pub(crate) path: PathBuf,
    pub(super) text: Arc<str>,
    /// Whether this is a regular file. It is false for a pipe, which can be read only once.
    pub(crate) is_regular: bool,
}

impl OperatorFile {
    /// Reads `path`, or else the user's default operator file. Returns `None` if there is neither.
    pub(crate) fn read(path: Option<&Path>) -> Result<Option<Self>, DaemonError> {
        let Some(path) = path.map(Path::to_path_buf).or_else(default_operator_file) else {
            return Ok(None);
        };
        let name = path.display().to_string();
        let bytes = trusted::read(&path, CONFIG_BYTES, CONFIG_BYTES.row().default).map_err(
            DaemonError::cannot(format!("read the operator file {name}")),
        )?;
        let text = (*weir_policy::decode_text(&name, &bytes)?).into();
        Ok(Some(Self {
            is_regular: path.is_file(),
            path,
            text,
        }))
    }

    /// Returns the directory to which the paths in the file are relative.
    pub(super) fn directory(&self) -> &Path {
        self.path.parent().unwrap_or(Path::new(""))
    }

    /// Returns an error about the bytes in `span`. It quotes the line only if the line cannot
    /// contain a secret.
    pub(super) fn error(&self, span: Range<usize>, message: impl Display) -> Diagnostic {
        let may_contain_secret = self.may_contain_secret(span.start);
        let error = Diagnostic::at(&self.path.display().to_string(), &self.text, span, message)
            .with_typography_hint();
        if may_contain_secret {
            error.without_excerpt()
        } else {
            error
        }
    }

    /// Returns the error for a file that is named at `span` and cannot be used.
    pub(super) fn unusable_file_error(
        &self,
        span: Range<usize>,
        path: &Path,
        cause: impl Display,
    ) -> Diagnostic {
        self.error(span, format_args!("cannot use {}: {cause}", path.display()))
    }

    /// Converts an error from the TOML parser. Its message quotes the unexpected value, which is
    /// removed if it may be a secret.
    pub(super) fn syntax_error(&self, error: &toml::de::Error) -> Diagnostic {
        let span = error.span().unwrap_or(0..0);
        let mut message = mask_keys(error.message());
        if self.may_contain_secret(span.start)
            && !message.starts_with("unknown field")
            && let Some((found, expected)) = message.rsplit_once(", expected ")
            && let Some((kind, _value)) = found.split_once(['"', '`'])
        {
            message = format!("{}, expected {expected}", kind.trim_end());
        }
        self.error(span, message)
    }

    /// Returns whether someone may have written a secret on the line that contains the byte at
    /// `offset`.
    fn may_contain_secret(&self, offset: usize) -> bool {
        let line_index = self
            .text
            .bytes()
            .take(offset)
            .filter(|byte| *byte == b'\n')
            .count();
        let lines_so_far = || self.text.split('\n').take(line_index + 1);

        let header = lines_so_far()
            .filter_map(|line| line.trim_start().strip_prefix('['))
            .last();
        let table = header.and_then(|header| {
            header
                .trim_start_matches(['[', ' '])
                .split(['.', ']', ' '])
                .next()
        });
        if !table.is_some_and(|table| TABLES_WITHOUT_SECRETS.contains(&table)) {
            return true;
        }

        let line = lines_so_far()
            .last()
            .unwrap_or_default()
            .to_ascii_lowercase();
        SECRET_INDICATORS
            .iter()
            .any(|indicator| line.contains(indicator))
    }
}
