//! Sets aside a repository in which a guest's changes cannot be applied to the host: saves the
//! guest's whole git directory, and fetches its commits into the host's.

use std::io;
use std::path::{Path, PathBuf};

use weir_git_guard::config::Config;

use super::fetch::CommitFetcher;
use super::files::read_text;
use crate::copy_back::attempt::Phase;
use crate::copy_back::report::Conflict;
use crate::copy_back::transaction::Transaction;
use crate::copy_back::version::GuestVersion;

/// The repository format extensions that git needs in order to read a repository, with the values
/// that weir passes on.
const FORMAT_EXTENSIONS: [(&str, &str); 2] =
    [("objectformat", "sha256"), ("refstorage", "reftable")];

/// A git directory that is left as it is on the host, and whose guest's version has been saved.
pub(in crate::copy_back) struct DivergedRepository {
    git_dir: PathBuf,
    cause: Conflict,
    /// Whether some of its changes may already have been applied.
    has_begun: bool,
    /// The repository itself, and the submodules and worktrees inside it.
    saved: Vec<SavedRepository>,
}

/// One git directory among the saved files. Both of its fields are paths on the host.
struct SavedRepository {
    git_dir: PathBuf,
    /// The git directory to fetch its commits into. For a worktree, that is its main repository's.
    fetch_into: PathBuf,
}

impl Transaction<'_> {
    /// Gives up on the repository that contains `path`, after applying a change there has failed.
    ///
    /// The repository is valid after every change, so it can stay as it is while the other changes
    /// are applied.
    pub(in crate::copy_back) fn abandon_repository(
        &mut self,
        path: &Path,
        cause: Conflict,
    ) -> io::Result<()> {
        let git_dir = self.git_dirs.outermost(path).unwrap_or(path).to_owned();
        let has_begun = true;
        let diverged = self.set_aside(git_dir, cause, has_begun)?;
        self.conflict_store.sync()?;
        self.fetch_commits_and_report(vec![diverged])
    }

    /// Withdraws every change under `git_dir`, and saves the guest's whole version of that
    /// directory.
    pub(super) fn set_aside(
        &mut self,
        git_dir: PathBuf,
        cause: Conflict,
        has_begun: bool,
    ) -> io::Result<DivergedRepository> {
        self.changes.retain(|path, _| !path.starts_with(&git_dir));
        self.settings.retain(|path, _| !path.starts_with(&git_dir));
        self.rejected
            .retain(|change| !change.path.starts_with(&git_dir));
        let saved = self.save_repository(&git_dir)?;
        Ok(DivergedRepository {
            git_dir,
            cause,
            has_begun,
            saved,
        })
    }

    /// Fetches the commits of each saved repository into the host's, and adds the repository to the
    /// report.
    pub(in crate::copy_back) fn fetch_commits_and_report(
        &mut self,
        diverged: Vec<DivergedRepository>,
    ) -> io::Result<()> {
        let ref_prefix = format!("refs/weir/{}", self.attempt.run_id);
        for repository in diverged {
            (self.attempt.checkpoint)(Phase::Check)?;
            let saved_path = self.conflict_store.saved_path(&repository.git_dir);
            let commits = match self.fetch_commits(&repository, &ref_prefix) {
                _ if repository.saved.is_empty() => "the sandbox left no repository there".into(),
                Ok(has_new_commits) if has_new_commits => format!(
                    "the sandbox's commits are on refs of their own: \
                     `git for-each-ref {ref_prefix}` lists them"
                ),
                Ok(_) => format!("the sandbox's repository is saved as {saved_path:?}"),
                Err(error) => format!(
                    "the sandbox's commits are in {saved_path:?}, and could not be \
                     fetched: {error}"
                ),
            };

            let DivergedRepository {
                git_dir,
                cause,
                has_begun,
                ..
            } = repository;
            self.report.add(
                git_dir,
                Conflict::Repository {
                    cause: Box::new(cause),
                    commits,
                    has_begun,
                },
                self.attempt.limits,
            );
        }
        Ok(())
    }

    /// Fetches from every saved repository, even after one has failed. Returns whether there were
    /// any new commits, or the first error.
    fn fetch_commits(&self, repository: &DivergedRepository, ref_prefix: &str) -> io::Result<bool> {
        let fetcher = CommitFetcher::new(self.attempt.scratch_dir, self.attempt.limits);
        // It is safe to run git only in a directory that was already the user's repository before
        // the run.
        let existed_before = |saved: &&SavedRepository| {
            self.manifest
                .entries
                .contains_key(&saved.fetch_into.join("HEAD"))
        };

        let mut outcomes = Vec::new();
        for (index, saved) in repository.saved.iter().filter(existed_before).enumerate() {
            let prefix = if saved.git_dir == repository.git_dir {
                ref_prefix.into()
            } else {
                format!("{ref_prefix}/{index}")
            };
            outcomes.push(fetcher.fetch(
                &self.conflict_store.saved_path(&saved.git_dir),
                &saved.fetch_into,
                &prefix,
            ));
        }
        let has_new_commits = outcomes.into_iter().collect::<io::Result<Vec<bool>>>()?;
        Ok(has_new_commits.contains(&true))
    }

    /// Saves all of the guest's `git_dir`, as repositories that git can read and that have no
    /// active hook or setting.
    fn save_repository(&mut self, git_dir: &Path) -> io::Result<Vec<SavedRepository>> {
        let Some(tree) = self.manifest.tree_of(git_dir).cloned() else {
            return Ok(Vec::new());
        };
        let relative_path = git_dir.strip_prefix(&tree.root).unwrap_or(git_dir);
        let stream = self
            .attempt
            .source
            .directory(&tree.guest_path, relative_path)?;
        let mut versions = self.read_versions(&tree, stream)?;
        versions.retain(|path, _| path.starts_with(git_dir));
        for (path, version) in &versions {
            (self.attempt.checkpoint)(Phase::Check)?;
            self.conflict_store.save(path, version, &self.git_dirs)?;
        }

        // The guest's `config` and `commondir` files were saved under other names, so safe ones are
        // written in their place.
        let has = |directory: &Path, name| versions.contains_key(&directory.join(name));
        let mut saved = Vec::new();
        for directory in versions.keys().filter(|directory| has(directory, "HEAD")) {
            if let Some(main_git_dir) = main_git_dir_of_worktree(directory)
                && has(main_git_dir, "objects")
            {
                self.conflict_store
                    .save_generated(&directory.join("commondir"), b"../..\n")?;
                saved.push(SavedRepository {
                    git_dir: directory.clone(),
                    fetch_into: main_git_dir.into(),
                });
            } else if has(directory, "objects") {
                let config_path = directory.join("config");
                let guest_config = match versions.get(&config_path) {
                    Some(GuestVersion::File { staged, .. }) => {
                        read_text(staged.open()?, self.attempt.limits)
                    }
                    _ => None,
                };
                let config = minimal_config(&guest_config.unwrap_or_default());
                self.conflict_store
                    .save_generated(&config_path, config.as_bytes())?;
                saved.push(SavedRepository {
                    git_dir: directory.clone(),
                    fetch_into: directory.clone(),
                });
            }
        }
        Ok(saved)
    }
}

/// Returns `GIT_DIR` if `directory` is `GIT_DIR/worktrees/NAME`.
fn main_git_dir_of_worktree(directory: &Path) -> Option<&Path> {
    let parent = directory.parent()?;
    if parent.ends_with("worktrees") {
        parent.parent()
    } else {
        None
    }
}

/// Returns a configuration with only what git needs to read a repository that had `guest_config`.
/// None of its text comes from the guest.
fn minimal_config(guest_config: &[u8]) -> String {
    let settings = Config::parse(guest_config)
        .map(|config| config.settings())
        .unwrap_or_default();
    let mut text =
        String::from("[core]\n\trepositoryformatversion = 1\n\tbare = true\n[extensions]\n");
    for (name, value) in FORMAT_EXTENSIONS {
        let is_set = settings.iter().any(|(key, values)| {
            key.section == "extensions"
                && key.name == name
                && values.iter().flatten().any(|set| set == value.as_bytes())
        });
        if is_set {
            text += &format!("\t{name} = {value}\n");
        }
    }
    text
}
