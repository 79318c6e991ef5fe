//! This module formats the git guard's report, which tells the user at exit what a sandbox did to
//! files that the host runs, such as hooks.
//!
//! The sandbox chose the file names and lines in it, so they are escaped before they reach a
//! terminal.

use std::collections::HashSet;
use std::fmt::{Display, Write};
use std::path::{Path, PathBuf};

use weir_text::Escaped;

use crate::config::{Key, Settings, Value};
use crate::scan::{FileKind, ScannedFile};

/// The advice that ends a finding about a file that is left in place.
pub(crate) const REVIEW_ADVICE: &str = "review it before you work there outside the sandbox";
const MAX_DETAIL_LINES: usize = 8;
const MAX_LINE_CHARACTERS: usize = 200;

/// The text of a report, with one finding for each path.
pub(crate) struct Report {
    /// The project's root, which paths are shown relative to.
    root: PathBuf,
    pub(crate) text: String,
}

impl Report {
    /// Creates an empty report for the project at `root`.
    pub(crate) fn new(root: &Path) -> Report {
        Report {
            root: root.into(),
            text: String::new(),
        }
    }

    /// Adds a finding about `path`, followed by the first few of its `details`.
    pub(crate) fn add(
        &mut self,
        path: &Path,
        message: impl Display,
        details: impl IntoIterator<Item = String>,
    ) {
        let _ = writeln!(self.text, "weir: {} {message}", self.display_path(path));
        let mut details = details.into_iter();
        for detail in details.by_ref().take(MAX_DETAIL_LINES) {
            let shown: String = detail.chars().take(MAX_LINE_CHARACTERS).collect();
            let ellipsis = if shown.len() < detail.len() {
                "..."
            } else {
                ""
            };
            let _ = writeln!(self.text, "      {}{ellipsis}", Escaped(&shown));
        }
        if let more @ 1.. = details.count() {
            let _ = writeln!(self.text, "      and {more} more");
        }
    }

    /// Lists those of the merged settings that the user should know about.
    pub(crate) fn add_merged_settings(&mut self, path: &Path, harmless: &Settings) {
        let mut notable = harmless.clone();
        notable.retain(|key, values| is_notable(key, values));
        if !notable.is_empty() {
            self.add(path, "now has:", format_settings(&notable));
        }
    }

    /// Shows the change to a file in the work tree.
    pub(crate) fn add_changed_file(
        &mut self,
        path: &Path,
        previous: Option<&ScannedFile>,
        current: &ScannedFile,
    ) {
        let before = previous
            .and_then(|file| file.text.as_deref())
            .unwrap_or_default();
        let lines = current
            .text
            .as_ref()
            .map(|after| difference(before, after))
            .unwrap_or_default();
        // An unfinished rebase matters only if it has gained a line that runs a command.
        let runs = |line: &String| {
            ["+ exec", "+ x ", "+ x\t"]
                .iter()
                .any(|start| line.starts_with(start))
        };
        if path.ends_with("git-rebase-todo")
            && current.text.is_some()
            && !current.is_link()
            && !lines.iter().any(runs)
        {
            return;
        }

        let message = match (current.kind, previous) {
            (FileKind::Unlistable, _) => "cannot be listed, so weir has not looked into it",
            (_, Some(_)) => "changed",
            (_, None) if current.is_link() => "is a new link",
            (_, None) => "is new",
        };
        self.add(path, format_args!("{message}; {REVIEW_ADVICE}"), lines);
    }

    /// Returns `path` relative to the project, escaped for a terminal.
    pub(crate) fn display_path(&self, path: &Path) -> String {
        let relative = path
            .strip_prefix(&self.root)
            .ok()
            .filter(|rest| !rest.as_os_str().is_empty());
        Escaped(&relative.unwrap_or(path).to_string_lossy()).to_string()
    }
}

/// Returns whether a harmless setting decides where code is pushed, under whose name, or whether
/// git still works.
fn is_notable(key: &Key, values: &[Value]) -> bool {
    let is_address = |value: &Vec<u8>| value.iter().any(|byte| b":/".contains(byte));
    let fills_branches =
        |refspec: &Vec<u8>| !String::from_utf8_lossy(refspec).contains(":refs/remotes/");
    ["user", "extensions"].contains(&&*key.section)
        || (key.section == "core" && ["bare", "repositoryformatversion"].contains(&&*key.name))
        || (key.name == "fetch" && values.iter().flatten().any(fills_branches))
        || key.name.ends_with("url")
        || (key.name.ends_with("remote") && values.iter().flatten().any(is_address))
}

/// Returns the lines that only one of the two texts has, marked with `+` or `-`.
fn difference(before: &[u8], after: &[u8]) -> Vec<String> {
    let [before, after] = [before, after].map(String::from_utf8_lossy);
    let only = |sign: char, text: &str, other: &str| {
        let other: HashSet<_> = other.lines().collect();
        let lines = text
            .lines()
            .filter(|line| !line.trim().is_empty() && !other.contains(line));
        lines
            .map(|line| format!("{sign} {}", line.trim()))
            .collect::<Vec<_>>()
    };
    [only('+', &after, &before), only('-', &before, &after)].concat()
}

/// Returns one line for each value in `settings`, and one for each removed setting.
pub(crate) fn format_settings(settings: &Settings) -> Vec<String> {
    let mut lines = Vec::new();
    for (key, values) in settings {
        if values.is_empty() {
            lines.push(format!("{key} removed"));
        }
        for value in values {
            lines.push(format!(
                "{key} = {}",
                String::from_utf8_lossy(value.as_deref().unwrap_or(b"true"))
            ));
        }
    }
    lines
}
