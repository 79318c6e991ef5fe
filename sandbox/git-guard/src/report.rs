//! What the user is told at exit. Names and lines are the sandbox's, so a terminal gets them only as text.

use std::collections::HashSet;
use std::fmt::{Display, Write};
use std::path::{Path, PathBuf};

use weir_l7::git::config::{Key, Settings};
use weir_text::Escaped;

use super::survey::{FileKind, ScannedFile};

pub(super) const REVIEW_ADVICE: &str = "review it before you work there outside the sandbox";
const MAX_DETAIL_LINES: usize = 8;
const MAX_LINE_CHARACTERS: usize = 200;

pub(super) struct Report {
    root: PathBuf,
    pub(super) text: String,
}

impl Report {
    pub(super) fn new(root: &Path) -> Report {
        Report { root: root.into(), text: String::new() }
    }

    /// One finding about `path`, with the first of its details.
    pub(super) fn add(&mut self, path: &Path, message: impl Display, details: impl IntoIterator<Item = String>) {
        let _ = writeln!(self.text, "weir: {} {message}", self.display_path(path));
        let mut details = details.into_iter();
        for detail in details.by_ref().take(MAX_DETAIL_LINES) {
            let cut = if detail.chars().nth(MAX_LINE_CHARACTERS).is_some() { "..." } else { "" };
            let _ = writeln!(
                self.text,
                "      {}{cut}",
                Escaped(&detail.chars().take(MAX_LINE_CHARACTERS).collect::<String>())
            );
        }
        if let more @ 1.. = details.count() {
            let _ = writeln!(self.text, "      and {more} more");
        }
    }

    /// Of harmless settings, names those that decide where code goes, under whose name, and whether git still works.
    pub(super) fn add_merged_settings(&mut self, path: &Path, harmless: &Settings) {
        let is_notable = |(key, values): &(&Key, &Vec<Option<Vec<u8>>>)| {
            let is_address = |value: &Vec<u8>| value.iter().any(|byte| b":/".contains(byte));
            let fills_branches = |refspec: &Vec<u8>| !String::from_utf8_lossy(refspec).contains(":refs/remotes/");
            ["user", "extensions"].contains(&&*key.section)
                || (key.section == "core" && ["bare", "repositoryformatversion"].contains(&&*key.name))
                || (key.name == "fetch" && values.iter().flatten().any(fills_branches))
                || key.name.ends_with("url")
                || (key.name.ends_with("remote") && values.iter().flatten().any(is_address))
        };
        let notable: Settings =
            harmless.iter().filter(is_notable).map(|(key, values)| (key.clone(), values.clone())).collect();
        if !notable.is_empty() {
            self.add(path, "now has:", format_settings(&notable));
        }
    }

    /// Shows the change to a file of the work tree.
    pub(super) fn add_changed_file(&mut self, path: &Path, previous: Option<&ScannedFile>, current: &ScannedFile) {
        let before = previous.and_then(|found| found.text.as_deref()).unwrap_or_default();
        let lines = current.text.as_ref().map(|current| difference(before, current)).unwrap_or_default();
        let runs = |line: &String| ["+ exec", "+ x ", "+ x\t"].iter().any(|start| line.starts_with(start));
        if path.ends_with("git-rebase-todo") && current.text.is_some() && !current.is_link() && !lines.iter().any(runs)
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

    pub(super) fn display_path(&self, path: &Path) -> String {
        let within = path.strip_prefix(&self.root).ok().filter(|rest| !rest.as_os_str().is_empty());
        Escaped(&within.unwrap_or(path).to_string_lossy()).to_string()
    }
}

/// The lines that only one of two texts has.
fn difference(before: &[u8], after: &[u8]) -> Vec<String> {
    let [before, after] = [before, after].map(String::from_utf8_lossy);
    let only = |sign: char, ours: &str, theirs: &str| {
        let theirs: HashSet<_> = theirs.lines().collect();
        let lines = ours.lines().filter(|line| !line.trim().is_empty() && !theirs.contains(line));
        lines.map(|line| format!("{sign} {}", line.trim())).collect::<Vec<_>>()
    };
    [only('+', &after, &before), only('-', &before, &after)].concat()
}

pub(super) fn format_settings(settings: &Settings) -> impl Iterator<Item = String> {
    settings.iter().flat_map(|(key, values)| {
        let set = values
            .iter()
            .map(move |value| format!("{key} = {}", String::from_utf8_lossy(value.as_deref().unwrap_or(b"true"))));
        set.chain(values.is_empty().then(|| format!("{key} removed")))
    })
}
