//! Deciding whether a git directory's changes can all be applied, and saving the guest's whole directory if not.
//!
//! The files of a git directory depend on each other, so half of one side's changes can lose a branch. Both sides'
//! changes go together only if they touch different files, and neither has repacked or pruned beside the other.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::{Path, PathBuf};

use weir_git_guard::config::Config;

use super::rescue::CommitFetcher;
use super::{CONFIG_FILES, WEIR_GIT_SUBDIR, read_text};
use crate::copy_back::check::is_unchanged;
use crate::copy_back::{Conflict, GuestVersion, Phase, Transaction, entries_under};
use crate::tree::{self, join_relative};

/// A git directory that is left as it is.
pub(in crate::copy_back) struct DivergedRepository {
    git: PathBuf,
    cause: Conflict,
    /// Whether some of its changes may be in place already.
    has_begun: bool,
    /// The saved repositories at and under it: itself, its submodules and its worktrees.
    members: Vec<SavedRepository>,
}

/// A saved repository, and the one on the host that is to hold its commits. Both are named by the host's paths.
struct SavedRepository {
    path: PathBuf,
    destination: PathBuf,
}

/// The files that one side changed, each with whether it was removed.
type ChangedFiles = BTreeMap<PathBuf, bool>;

impl Transaction<'_> {
    pub(in crate::copy_back) fn set_aside_diverged_repositories(&mut self) -> io::Result<Vec<DivergedRepository>> {
        let outermost: BTreeSet<PathBuf> =
            self.git_dirs.0.iter().filter_map(|git| self.git_dirs.outermost(git)).map(Path::to_owned).collect();
        let mut diverged = Vec::new();
        for git in outermost {
            let Some(cause) = self.find_divergence(&git)? else { continue };
            diverged.push(self.set_aside(git, cause, self.attempt.is_resumed)?);
        }
        Ok(diverged)
    }

    /// Gives up on the repository that holds `path`, where a step has failed. It is valid after every step, so it can
    /// stay as it is while the rest of the changes go on.
    pub(in crate::copy_back) fn abandon_repository(&mut self, path: &Path, cause: Conflict) -> io::Result<()> {
        let git = self.git_dirs.outermost(path).unwrap_or(path).to_owned();
        let diverged = self.set_aside(git, cause, true)?;
        self.conflict_store.sync()?;
        self.rescue_commits(vec![diverged])
    }

    fn set_aside(&mut self, git: PathBuf, cause: Conflict, has_begun: bool) -> io::Result<DivergedRepository> {
        self.changes.retain(|path, _| !path.starts_with(&git));
        self.settings.retain(|path, _| !path.starts_with(&git));
        self.rejected.retain(|refusal| !refusal.path.starts_with(&git));
        Ok(DivergedRepository { members: self.save_repository(&git)?, git, cause, has_begun })
    }

    /// Fetches the commits of each saved repository into the host's, and reports it.
    pub(in crate::copy_back) fn rescue_commits(&mut self, diverged: Vec<DivergedRepository>) -> io::Result<()> {
        for DivergedRepository { git, cause, has_begun, members } in diverged {
            (self.attempt.checkpoint)(Phase::Check)?;
            let prefix = format!("refs/weir/{}", self.attempt.id);
            let rescue = CommitFetcher::new(self.attempt.scratch_dir, self.attempt.limits);
            let mut fetched = io::Result::Ok(false);
            // Only a directory that was a repository all along is the user's, and safe to run git in.
            let is_users =
                |member: &&SavedRepository| self.manifest.known.contains_key(&member.destination.join("HEAD"));
            for (number, member) in members.iter().filter(is_users).enumerate() {
                let prefix = if member.path == git { prefix.clone() } else { format!("{prefix}/{number}") };
                let more = rescue.fetch(&self.conflict_store.saved_path(&member.path), &member.destination, &prefix);
                fetched = fetched.and_then(|any| Ok(more? || any));
            }
            let saved = self.conflict_store.saved_path(&git);
            let commits = match fetched {
                _ if members.is_empty() => "the sandbox left no repository there".into(),
                Ok(false) => format!("the sandbox's repository is saved as {saved:?}"),
                Ok(true) => {
                    format!("the sandbox's commits are on refs of their own: `git for-each-ref {prefix}` lists them")
                }
                Err(error) => format!("the sandbox's commits are in {saved:?}, and could not be fetched: {error}"),
            };
            self.conflicts.add(
                git,
                Conflict::Repository { cause: Box::new(cause), commits, has_begun },
                self.attempt.limits,
            );
        }
        Ok(())
    }

    /// Takes out of `removals` the objects of each repository that the host has changed since the check. A new ref
    /// there may need them.
    pub(in crate::copy_back) fn keep_objects_in_use(&self, removals: &mut Vec<PathBuf>) -> io::Result<()> {
        let repositories = removals.iter().filter_map(|path| self.git_dirs.outermost(path)).map(Path::to_owned);
        for git in BTreeSet::from_iter(repositories) {
            if !self.changed_on_host(&git)?.is_empty() {
                removals.retain(|path| !path.starts_with(&git));
            }
        }
        Ok(())
    }

    /// Why the changes to `git` cannot all be applied, if they cannot.
    fn find_divergence(&mut self, git: &Path) -> io::Result<Option<Conflict>> {
        let in_the_way = self.rejected.iter().position(|refusal| {
            refusal.path.starts_with(git)
                && matches!(
                    refusal.conflict,
                    Conflict::ChangedOnHost | Conflict::NotEmpty | Conflict::ChangedTwice | Conflict::Io(_)
                )
        });
        if let Some(position) = in_the_way {
            return Ok(Some(self.rejected.remove(position).conflict));
        }
        let mut members = self.git_dirs.0.range(git.to_owned()..).take_while(|member| member.starts_with(git));
        if members.any(|member| self.activates_planted_files(member)) {
            return Ok(Some(Conflict::CouldRunProgram));
        }

        let is_file = |(path, version): &(&PathBuf, &GuestVersion)| match version {
            GuestVersion::Absent => self.manifest.known.get(*path).is_some_and(|known| !known.is_directory()),
            other => !matches!(other, GuestVersion::Directory { .. }),
        };
        let changed = entries_under(&self.changes, git).filter(is_file).filter(|(path, _)| !self.is_independent(path));
        let guest: ChangedFiles =
            changed.map(|(path, version)| (path.clone(), matches!(version, GuestVersion::Absent))).collect();
        if guest.is_empty() {
            return Ok(None);
        }
        let host = self.changed_on_host(git)?;
        let holds_a_lock = |path: &PathBuf| {
            path.extension().is_some_and(|extension| extension == "lock")
                && guest.contains_key(&path.with_extension(""))
        };
        let have_diverged = self.removed_by_both.iter().any(|path| path.starts_with(git))
            || host.keys().any(holds_a_lock)
            || (!host.is_empty() && (self.has_repacked(&guest) || self.has_repacked(&host)))
            // Each may have deleted a branch because the other's still held its commits.
            || (self.has_removed(&guest, "refs") && self.has_removed(&host, "refs"));
        Ok(have_diverged.then_some(Conflict::ChangedOnHost))
    }

    fn changed_on_host(&self, git: &Path) -> io::Result<ChangedFiles> {
        let may_change = |path: &Path| self.manifest.tree_of(path).is_some_and(|tree| tree.is_writable(path));
        let now = tree::scan(git, may_change, self.attempt.limits)?;
        let now: tree::TreeListing = now.into_iter().map(|(path, stamp)| (join_relative(git, &path), stamp)).collect();
        let mut touched = ChangedFiles::new();
        for (path, stamp) in entries_under(&self.manifest.known, git).chain(&now) {
            let is_same = is_unchanged(self.manifest.known.get(path).copied(), now.get(path).copied());
            if !is_same && !stamp.is_directory() && !self.is_independent(path) && may_change(path) {
                touched.insert(path.clone(), !now.contains_key(path));
            }
        }
        Ok(touched)
    }

    /// Whether nothing else in a git directory depends on the file. Settings are merged one by one.
    fn is_independent(&self, path: &Path) -> bool {
        let names = CONFIG_FILES.into_iter().chain([WEIR_GIT_SUBDIR, "hooks"]);
        self.git_dirs.innermost(path).is_some_and(|git| names.into_iter().any(|name| path.starts_with(git.join(name))))
    }

    /// Whether a side has rewritten what all of a repository's branches share.
    fn has_repacked(&self, touched: &ChangedFiles) -> bool {
        touched.keys().any(|path| path.ends_with("packed-refs") || path.ends_with("shallow"))
            || self.has_removed(touched, "objects")
    }

    fn has_removed(&self, touched: &ChangedFiles, directory: &str) -> bool {
        let is_inside = |path: &Path| self.git_dirs.enclosing(path).any(|git| path.starts_with(git.join(directory)));
        touched.iter().any(|(path, is_removed)| *is_removed && is_inside(path))
    }

    /// Saves all of the guest's `git`, as repositories that git can read and that have no hook or setting.
    fn save_repository(&mut self, git: &Path) -> io::Result<Vec<SavedRepository>> {
        let Some(tree) = self.manifest.tree_of(git).cloned() else { return Ok(Vec::new()) };
        let stream = self.attempt.source.directory(&tree.inside, git.strip_prefix(&tree.root).unwrap_or(git))?;
        let mut versions = self.read_versions(&tree, stream)?;
        versions.retain(|path, _| path.starts_with(git));
        for (path, version) in &versions {
            (self.attempt.checkpoint)(Phase::Check)?;
            self.conflict_store.save(path, version, &self.git_dirs)?;
        }

        let has = |directory: &Path, name| versions.contains_key(&directory.join(name));
        let mut members = Vec::new();
        for directory in versions.keys().filter(|directory| has(directory, "HEAD")) {
            let common = directory.parent().filter(|above| above.ends_with("worktrees")).and_then(Path::parent);
            if let Some(common) = common.filter(|common| has(common, "objects")) {
                self.conflict_store.write(&directory.join("commondir"), b"../..\n")?;
                members.push(SavedRepository { path: directory.clone(), destination: common.into() });
            } else if has(directory, "objects") {
                let text = match versions.get(&directory.join("config")) {
                    Some(GuestVersion::File { staged, .. }) => read_text(staged.open()?, self.attempt.limits),
                    _ => None,
                };
                self.conflict_store
                    .write(&directory.join("config"), minimal_config(&text.unwrap_or_default()).as_bytes())?;
                members.push(SavedRepository { path: directory.clone(), destination: directory.clone() });
            }
        }
        Ok(members)
    }
}

/// A configuration, in weir's own words, with only what git needs to read a repository that had `config`.
fn minimal_config(config: &[u8]) -> String {
    let settings = Config::parse(config).map(|config| config.settings()).unwrap_or_default();
    let mut text = String::from("[core]\n\trepositoryformatversion = 1\n\tbare = true\n[extensions]\n");
    for (name, value) in [("objectformat", "sha256"), ("refstorage", "reftable")] {
        let is_set = settings.iter().any(|(key, values)| {
            key.section == "extensions" && key.name == name && values.iter().flatten().any(|it| it == value.as_bytes())
        });
        if is_set {
            text += &format!("\t{name} = {value}\n");
        }
    }
    text
}
