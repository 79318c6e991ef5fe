//! This module writes files into the sandbox's home: the user's git settings, and the configuration
//! files that a credential provider's profile supplies for its client programs.
//!
//! Init, the sandbox's first process, is already confined when it calls these functions. So a
//! symbolic link that an earlier run left in the home cannot lead anywhere that the command could
//! not write itself.

use std::fs::DirBuilder;
use std::io::{self, ErrorKind};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use weir_git_guard::config::{Config, Key, Settings};
use weir_limits::sandbox::HOST_FILE_BYTES;

/// This file, next to `.gitconfig`, records which settings the last run copied from the host.
const HOST_SETTINGS_FILE: &str = ".gitconfig-from-host";

/// The user's git settings, for the home's `.gitconfig`.
#[derive(Serialize, Deserialize)]
pub struct HomeGitConfig {
    /// The path of `.gitconfig` inside the sandbox.
    #[serde(with = "weir_sys::serde_path")]
    pub path: PathBuf,
    /// The settings from the host.
    #[serde(with = "weir_sys::serde_path")]
    pub text: Vec<u8>,
    /// Whether weir created the home, as opposed to the user naming it with `--home`.
    pub(crate) is_managed_home: bool,
}

impl HomeGitConfig {
    /// Brings the file up to date with the host. Changes that `git config --global` has made inside
    /// the sandbox are kept.
    pub(crate) fn write(&self) -> io::Result<()> {
        let record = self.path.with_file_name(HOST_SETTINGS_FILE);
        let current = read_regular(&self.path);
        let earlier = read_regular(&record);
        if current.is_some() && earlier.as_deref() == Some(self.text.as_slice()) {
            return Ok(());
        }

        let merged = current
            .as_deref()
            .and_then(|current| self.merge(current, earlier.as_deref()));
        let text = merged.unwrap_or_else(|| self.text.clone());
        if text.is_empty() && current.is_none() {
            return Ok(());
        }
        weir_files::replace(&self.path, text, 0o644)?;
        weir_files::replace(record, &self.text, 0o644)
    }

    /// Returns the host's settings, followed by the settings in `current` that differ from the
    /// `earlier` copy from the host.
    ///
    /// Returns `None` if either file cannot be parsed.
    fn merge(&self, current: &[u8], earlier: Option<&[u8]>) -> Option<Vec<u8>> {
        let current = Config::parse(current)?;
        let host = Config::parse(&self.text)?;
        let now = current.settings();
        let earlier = match earlier.and_then(Config::parse) {
            Some(earlier) => earlier.settings(),
            // Version 0.1 wrote only the name and email, and kept no record.
            None => {
                let was_written =
                    |key: &Key| key.section == "user" && ["name", "email"].contains(&&*key.name);
                now.clone()
                    .into_iter()
                    .filter(|(key, _)| self.is_managed_home && was_written(key))
                    .collect()
            }
        };

        let is_changed_inside = |key: &&Key| now.get(*key) != earlier.get(*key);
        let (changed_inside, from_host): (Vec<_>, Vec<_>) = now
            .keys()
            .chain(earlier.keys())
            .partition(is_changed_inside);
        let removal = |keys: Vec<&Key>| {
            keys.into_iter()
                .map(|key| (key.clone(), Vec::new()))
                .collect::<Settings>()
        };
        Some(
            [
                host.with_changes(&removal(changed_inside)),
                current.with_changes(&removal(from_host)),
            ]
            .concat(),
        )
    }
}

/// Reads one of the home's two git files, which may have grown past the size of the host's own.
/// Returns `None` if it is not a regular file.
fn read_regular(path: &Path) -> Option<Vec<u8>> {
    if !path.is_file() {
        return None;
    }
    weir_files::read(path, 2 * HOST_FILE_BYTES.row().default).ok()
}

/// Writes `text` to the file at `path`, unless the existing file is larger than `max_bytes`.
///
/// If both the file and `text` are JSON objects, the file keeps its other keys, because programs
/// store their state there.
pub fn write_home_file(path: &Path, text: &str, max_bytes: u64) -> io::Result<()> {
    let mut old = Vec::new();
    let mut new = text.as_bytes().to_vec();
    if path
        .symlink_metadata()
        .is_ok_and(|metadata| metadata.is_file())
    {
        old = match weir_files::read(path, max_bytes) {
            Err(error) if error.kind() == ErrorKind::FileTooLarge => return Ok(()),
            read => read?,
        };
        if old == new {
            return Ok(());
        }
    }

    if let [Ok(kept), Ok(supplied)] =
        [&old, &new].map(|json| serde_json::from_slice::<Map<String, Value>>(json))
    {
        let mut merged = kept.clone();
        merged.extend(supplied);
        if merged == kept {
            return Ok(());
        }
        new = serde_json::to_vec_pretty(&merged)?;
    }

    if let Some(parent) = path.parent() {
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(parent)?;
    }
    weir_files::replace(path, new, 0o600)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    /// This size limit is larger than any file in these tests.
    const AMPLE_BYTES: u64 = 100;

    #[test]
    fn empty_home_file_is_created() {
        let scratch = tempfile::tempdir().unwrap();
        let path = scratch.path().join("a/empty");
        write_home_file(&path, "", AMPLE_BYTES).unwrap();
        assert_eq!(fs::read(&path).unwrap(), b"");
    }

    #[test]
    fn json_home_file_is_merged_unless_it_is_too_large_to_read() {
        let scratch = tempfile::tempdir().unwrap();
        let path = scratch.path().join("a/b.json");
        let read = || serde_json::from_slice::<Value>(&fs::read(&path).unwrap()).unwrap();
        let first = r#"{"a":1,"b":1}"#;
        // The limit applies only to an existing file, so the first write succeeds even with 0, and
        // the second is skipped.
        write_home_file(&path, first, 0).unwrap();
        write_home_file(&path, r#"{"a":2}"#, first.len() as u64 - 1).unwrap();
        assert_eq!(read(), serde_json::json!({ "a": 1, "b": 1 }));
        write_home_file(&path, r#"{"a":2}"#, first.len() as u64).unwrap();
        assert_eq!(read(), serde_json::json!({ "a": 2, "b": 1 }));
        // Text that is not a JSON object replaces the file.
        write_home_file(&path, "3", AMPLE_BYTES).unwrap();
        assert_eq!(read(), 3);
    }
}
