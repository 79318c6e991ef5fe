//! What the user is told at exit. Names and lines are the sandbox's, so a terminal gets them only as text.

use std::collections::HashSet;
use std::fmt::{Display, Write};
use std::path::{Path, PathBuf};

use weir_l7::git::config::{Key, Settings};
use weir_text::Plain;

use super::survey::{Found, Kind};

pub(super) const REVIEW: &str = "review it before you work there outside the sandbox";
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

    /// Of harmless settings, names those that decide where code goes, under whose name, and whether git still works.
    pub(super) fn kept(&mut self, path: &Path, harmless: &Settings) {
        let matters = |(key, values): &(&Key, &Vec<Option<Vec<u8>>>)| {
            let is_address = |value: &Vec<u8>| value.iter().any(|byte| b":/".contains(byte));
            let fills_branches = |refspec: &Vec<u8>| !String::from_utf8_lossy(refspec).contains(":refs/remotes/");
            ["user", "extensions"].contains(&&*key.section)
                || (key.section == "core" && ["bare", "repositoryformatversion"].contains(&&*key.name))
                || (key.name == "fetch" && values.iter().flatten().any(fills_branches))
                || key.name.ends_with("url")
                || (key.name.ends_with("remote") && values.iter().flatten().any(is_address))
        };
        let told: Settings =
            harmless.iter().filter(matters).map(|(key, values)| (key.clone(), values.clone())).collect();
        if !told.is_empty() {
            self.say(path, "now has:", listed(&told));
        }
    }

    /// Shows the change to a file of the work tree.
    pub(super) fn changed(&mut self, path: &Path, was: Option<&Found>, now: &Found) {
        let before = was.and_then(|found| found.text.as_deref()).unwrap_or_default();
        let lines = now.text.as_ref().map(|now| difference(before, now)).unwrap_or_default();
        let runs = |line: &String| ["+ exec", "+ x ", "+ x\t"].iter().any(|start| line.starts_with(start));
        if path.ends_with("git-rebase-todo") && now.text.is_some() && !now.is_link() && !lines.iter().any(runs) {
            return;
        }
        let what = match (now.kind, was) {
            (Kind::Closed, _) => "cannot be listed, so weir has not looked into it",
            (_, Some(_)) => "changed",
            (_, None) if now.is_link() => "is a new link",
            (_, None) => "is new",
        };
        self.say(path, format_args!("{what}; {REVIEW}"), lines);
    }

    pub(super) fn name(&self, path: &Path) -> String {
        let within = path.strip_prefix(&self.root).ok().filter(|rest| !rest.as_os_str().is_empty());
        Plain(&within.unwrap_or(path).to_string_lossy()).to_string()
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

pub(super) fn listed(settings: &Settings) -> impl Iterator<Item = String> {
    settings.iter().flat_map(|(key, values)| {
        let set = values
            .iter()
            .map(move |value| format!("{key} = {}", String::from_utf8_lossy(value.as_deref().unwrap_or(b"true"))));
        set.chain(values.is_empty().then(|| format!("{key} removed")))
    })
}
