//! What the user is told at exit. Names and lines are the sandbox's, so a terminal gets them only as text.

use std::collections::HashSet;
use std::fmt::{Display, Write};
use std::path::{Path, PathBuf};

use weir_l7::git::config::Settings;
use weir_text::Plain;

const LINES: usize = 8;
const LINE_CHARACTERS: usize = 200;

pub(super) struct Report {
    root: PathBuf,
    pub(super) text: String,
}

impl Report {
    pub(super) fn new(root: &Path) -> Report {
        Report { root: root.into(), text: String::new() }
    }

    /// One finding about `path`, with the first of its details.
    pub(super) fn say(&mut self, path: &Path, what: impl Display, details: impl IntoIterator<Item = String>) {
        let _ = writeln!(self.text, "weir: {} {what}", self.name(path));
        let mut details = details.into_iter();
        for detail in details.by_ref().take(LINES) {
            let cut = if detail.chars().nth(LINE_CHARACTERS).is_some() { "..." } else { "" };
            let _ =
                writeln!(self.text, "      {}{cut}", Plain(&detail.chars().take(LINE_CHARACTERS).collect::<String>()));
        }
        if let more @ 1.. = details.count() {
            let _ = writeln!(self.text, "      and {more} more");
        }
    }

    pub(super) fn name(&self, path: &Path) -> String {
        let within = path.strip_prefix(&self.root).ok().filter(|rest| !rest.as_os_str().is_empty());
        Plain(&within.unwrap_or(path).to_string_lossy()).to_string()
    }
}

/// The lines that only one of two texts has.
pub(super) fn difference(before: &[u8], after: &[u8]) -> Vec<String> {
    let [before, after] = [before, after].map(String::from_utf8_lossy);
    let only = |sign: char, ours: &str, theirs: &str| {
        let theirs: HashSet<_> = theirs.lines().collect();
        let lines = ours.lines().filter(|line| !line.trim().is_empty() && !theirs.contains(line));
        lines.map(|line| format!("{sign} {}", line.trim())).collect::<Vec<_>>()
    };
    [only('+', &after, &before), only('-', &before, &after)].concat()
}

pub(super) fn listed(settings: &Settings) -> impl Iterator<Item = String> {
    settings.iter().flat_map(|(key, values)| {
        let set = values
            .iter()
            .map(move |value| format!("{key} = {}", String::from_utf8_lossy(value.as_deref().unwrap_or(b"true"))));
        set.chain(values.is_empty().then(|| format!("{key} removed")))
    })
}
