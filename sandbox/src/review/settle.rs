//! Deciding what becomes of each file that changed while the command ran.

use std::io;
use std::path::Path;

use weir_l7::git::config::{Config, Key, Settings};

use super::harmless::Changes;
use super::repair;
use super::report::{Report, difference, listed};
use super::survey::{Found, Kind, Scope, read};

const REVIEW: &str = "review it before you work there outside the sandbox";

pub(super) struct Settling<'a> {
    pub(super) scope: &'a Scope,
    pub(super) report: &'a mut Report,
}

impl Settling<'_> {
    /// Takes a change to git's own files out of effect, unless it is harmless, and shows any other.
    pub(super) fn file(&mut self, path: &Path, was: Option<&Found>, now: &Found) {
        // What could not be kept cannot be put back.
        if was.is_some_and(|was| was.text.is_none()) {
            return self.show(path, was, now);
        }
        match now.kind {
            Kind::Pointer => {}
            Kind::Project | Kind::Closed => self.show(path, was, now),
            Kind::Hook | Kind::StrayPointer => self.withdraw(path, was, was.zip(Some(text(was))), Vec::new()),
            Kind::GitConfig => match self.changes(path, was, now) {
                Some((_, changes)) if changes.other.is_empty() => self.kept(path, was.is_some(), &changes.harmless),
                Some((before, Changes { harmless, other })) => {
                    let repaired = before.with(&harmless);
                    self.withdraw(path, was, Some((was.unwrap_or(now), &repaired)), listed(&other).collect());
                    self.kept(path, was.is_some(), &harmless);
                }
                None => self.withdraw(path, was, was.zip(Some(text(was))), Vec::new()),
            },
        }
    }

    /// For a file that may well be older than the run, and so is not ours to move.
    pub(super) fn show_unless_harmless(&mut self, path: &Path, now: &Found) {
        let is_harmless = self.changes(path, None, now).is_some_and(|(_, changes)| changes.other.is_empty());
        if now.kind != Kind::Pointer && !(now.kind == Kind::GitConfig && is_harmless) {
            self.report.say(path, format_args!("belongs to a repository that git may now enter; {REVIEW}"), []);
        }
    }

    /// Carries what is harmless from the sandbox's copy of the configuration to the real one.
    pub(super) fn copy(&mut self, path: &Path, (before, after): (Vec<u8>, Option<Vec<u8>>), most: usize) {
        if after.as_ref() == Some(&before) {
            return;
        }
        let Some((before, after)) = Config::parse(&before).zip(after.as_deref().and_then(Config::parse)) else {
            return self.report.say(path, "is as it was: the command left its copy unreadable", []);
        };
        let git = path.parent().unwrap_or(path);
        let Changes { harmless, other } = Changes::between(&before.settings(), &after.settings(), git, self.scope);
        let edited = || {
            let text = read(path, most);
            let config = text.as_deref().and_then(Config::parse).ok_or_else(|| io::Error::other("it is unreadable"))?;
            Ok(config.with(&harmless))
        };
        match if harmless.is_empty() { Ok(()) } else { repair::edit(path, edited) } {
            Ok(()) => self.kept(path, true, &harmless),
            Err(error) => self.report.say(path, format_args!("could not be given these ({error}):"), listed(&harmless)),
        }
        if !other.is_empty() {
            let what = "was not given these, which could run a program. Set any that you want with `git config`:";
            self.report.say(path, what, listed(&other));
        }
    }

    fn changes<'a>(&self, path: &Path, was: Option<&'a Found>, now: &Found) -> Option<(Config<'a>, Changes)> {
        if now.is_link() || was.is_some_and(Found::is_link) {
            return None;
        }
        let (before, after) = (Config::parse(text(was))?, Config::parse(now.text.as_ref()?)?);
        let changes = Changes::between(&before.settings(), &after.settings(), path.parent()?, self.scope);
        Some((before, changes))
    }

    fn withdraw(&mut self, path: &Path, was: Option<&Found>, instead: Option<(&Found, &[u8])>, details: Vec<String>) {
        let verb = if was.is_some() { "changed" } else { "is new" };
        let moved = repair::set_aside(path).and_then(|aside| {
            instead.map_or(Ok(()), |(model, text)| repair::create(path, model, text)).map(|()| aside)
        });
        let what = match moved {
            Ok(aside) => format!("{verb}, and could run a program. That version is now {}", self.report.name(&aside)),
            Err(error) => format!("{verb}, could run a program, and could not be set aside ({error}); {REVIEW}"),
        };
        self.report.say(path, what, details);
    }

    /// Of what is harmless, the user is told what decides where their code goes, under whose name, and whether git still works.
    fn kept(&mut self, path: &Path, existed: bool, harmless: &Settings) {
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
        if existed && !told.is_empty() {
            self.report.say(path, "now has:", listed(&told));
        }
    }

    fn show(&mut self, path: &Path, was: Option<&Found>, now: &Found) {
        let lines = now.text.as_ref().map(|now| difference(text(was), now)).unwrap_or_default();
        let runs = |line: &String| ["+ exec", "+ x ", "+ x\t"].iter().any(|start| line.starts_with(start));
        let what = match (now.kind, was) {
            _ if path.ends_with("git-rebase-todo")
                && now.text.is_some()
                && !now.is_link()
                && !lines.iter().any(runs) =>
            {
                return;
            }
            (Kind::Closed, _) => "cannot be listed, so weir has not looked into it",
            (_, Some(_)) => "changed",
            (_, None) if now.is_link() => "is a new link",
            (_, None) => "is new",
        };
        self.report.say(path, format_args!("{what}; {REVIEW}"), lines);
    }
}

fn text(found: Option<&Found>) -> &[u8] {
    found.and_then(|found| found.text.as_deref()).unwrap_or_default()
}
