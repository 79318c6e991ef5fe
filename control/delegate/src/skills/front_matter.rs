//! This module reads the YAML front matter at the top of a `SKILL.md`, between two lines of `---`.
//!
//! The fuzz crate compiles this file too, so it must not import from this crate.

use std::collections::HashMap;

use weir_limits::delegate::FRONT_MATTER_BYTES;
use weir_limits::{Exceeded, Limits};
use weir_policy::yaml::{YamlDocument, YamlError, YamlErrorKind, YamlNode, YamlOptions};

// No key that weir reads is longer or more deeply nested than this. Other keys are skipped, because
// each of their values would store a copy of its whole path.
const MAX_KEY_BYTES: usize = 64;
const MAX_DEPTH: usize = 4;

/// The scalar values of the front matter, by key. Lists are flattened, and a nested key is written
/// `outer.inner`.
#[derive(Default)]
pub(crate) struct FrontMatter(HashMap<String, Vec<String>>);

/// The reason why a file's front matter cannot be read.
#[derive(Debug, thiserror::Error)]
pub(crate) enum FrontMatterError {
    #[error("it must start with a line of `---`")]
    Missing,
    #[error("its front matter has no closing `---`")]
    Unclosed,
    #[error("its front matter is too large: {0}")]
    TooLarge(#[from] Exceeded),
    #[error("its front matter may not use aliases")]
    Alias,
    #[error("line {}: {}", .0.line, .0)]
    Syntax(#[source] YamlError),
}

impl FrontMatter {
    /// Parses the front matter of `text`, and returns it with the rest of the file, trimmed.
    pub(crate) fn split<'a>(
        text: &'a str,
        limits: &Limits,
    ) -> Result<(Self, &'a str), FrontMatterError> {
        let text = text.trim_start_matches('\u{feff}');
        let is_delimiter = |line: &str| line.trim_end() == "---";
        let mut lines = text.split_inclusive('\n');
        let mut yaml_end = match lines.next() {
            Some(line) if is_delimiter(line) => line.len(),
            _ => return Err(FrontMatterError::Missing),
        };

        for line in lines {
            if is_delimiter(line) {
                limits.check(FRONT_MATTER_BYTES, yaml_end)?;
                // The opening `---` is parsed too, so that errors have the file's line numbers.
                return Ok((
                    Self::parse(&text[..yaml_end])?,
                    text[yaml_end + line.len()..].trim(),
                ));
            }
            yaml_end += line.len();
        }
        Err(FrontMatterError::Unclosed)
    }

    /// Returns every value under any of `keys`, trimmed. Empty and null values are left out.
    pub(crate) fn values(&self, keys: &[&str]) -> Vec<&str> {
        let values = keys.iter().filter_map(|key| self.0.get(*key)).flatten();
        values
            .map(|value| value.trim())
            .filter(|value| !matches!(*value, "" | "~"))
            .collect()
    }

    fn parse(yaml: &str) -> Result<Self, FrontMatterError> {
        let options = YamlOptions {
            max_aliases: 0,
            ..YamlOptions::UNRESTRICTED
        };
        let document = YamlDocument::parse(yaml, &options).map_err(|error| match error.kind {
            YamlErrorKind::TooManyAliases | YamlErrorKind::RecursiveAlias => {
                FrontMatterError::Alias
            }
            _ => FrontMatterError::Syntax(error),
        })?;
        let mut front_matter = Self::default();
        for root in document.roots() {
            front_matter.collect(root, &mut Vec::new(), 0);
        }
        Ok(front_matter)
    }

    /// Records the scalars in `node`, which is under the keys `path` and inside `depth` lists and
    /// maps.
    fn collect<'a>(&mut self, node: YamlNode<'a>, path: &mut Vec<&'a str>, depth: usize) {
        if let Some(value) = node.scalar() {
            self.0.entry(path.join(".")).or_default().push(value.into());
            return;
        }
        if depth == MAX_DEPTH {
            return;
        }
        for item in node.items() {
            self.collect(item, path, depth + 1);
        }
        for (key, value) in node.pairs() {
            if let Some(key) = key.scalar()
                && key.len() <= MAX_KEY_BYTES
            {
                path.push(key);
                self.collect(value, path, depth + 1);
                path.pop();
            }
        }
    }
}
