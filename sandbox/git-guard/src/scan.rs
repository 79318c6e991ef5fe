//! This module scans a project for the files that the host runs automatically, and for the
//! repositories in it.
//!
//! The git guard scans once before the command starts and once after it ends, and compares the two
//! results. The scan is breadth-first, and stops at `sandbox.review_entries` entries or
//! `sandbox.review_bytes` of memory.

mod file;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ffi::OsStr;
use std::fs::{self, DirEntry};
use std::io;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use weir_limits::sandbox::{REVIEW_BYTES, REVIEW_ENTRIES};
use weir_limits::{Exceeded, Limits};

pub(crate) use self::file::{FileKind, ScannedFile};
use crate::directory::{Directory, is_quarantined, read_no_follow};
use crate::project::Project;
use crate::relocation;
use crate::stamp::ChangeStamp;

/// The files that shells, agents, editors and hook managers run or read, in any directory.
///
/// Each name comes with the entries below it that matter. With an empty list, the file or the whole
/// directory matters.
const TOOL_CONFIGS: [(&str, &[&str]); 16] = [
    (".envrc", &[]),
    (".mcp.json", &[]),
    (
        ".claude",
        &[
            "settings.json",
            "settings.local.json",
            "hooks",
            "agents",
            "commands",
            "skills",
        ],
    ),
    (".codex", &[]),
    (".gemini", &["settings.json"]),
    (".cursor", &["mcp.json", "hooks.json"]),
    (".opencode", &["plugin", "plugins"]),
    ("opencode.json", &[]),
    (".vscode", &["settings.json", "tasks.json", "mcp.json"]),
    (".githooks", &[]),
    (".husky", &[]),
    (".pre-commit-config.yaml", &[]),
    ("lefthook.yml", &[]),
    (".lefthook.yml", &[]),
    ("mise.toml", &[]),
    (".mise.toml", &[]),
];
/// The scan skips these directories, which are large and which nobody works in. Only a repository
/// matters there, and the process that watches the project during the run (`monitor`) finds those.
const CACHES: [&str; 6] = [
    "node_modules",
    "target",
    ".venv",
    "venv",
    "__pycache__",
    ".cache",
];
/// The approximate memory that an entry uses in addition to its path and its text.
const ENTRY_OVERHEAD: usize = 128;

/// The result of one scan.
#[derive(Debug, Default)]
pub(crate) struct ProjectScan {
    pub(crate) files: BTreeMap<PathBuf, ScannedFile>,
    /// The git directories, and the directories with a `.git` file or with a link where a git
    /// directory should be.
    pub(crate) repositories: BTreeSet<PathBuf>,
    /// The limit that stopped the scan before its end, if any.
    pub(crate) truncated_by: Option<Exceeded>,
}

/// Scans `project`, within `limits`.
pub(crate) fn scan(project: &Project, limits: &Limits) -> ProjectScan {
    let mut scanner = Scanner {
        project,
        limits,
        repositories: BTreeSet::new(),
        files: BTreeMap::new(),
        pending: VecDeque::new(),
        visited: BTreeSet::new(),
        entries: 0,
        bytes: 0,
    };
    let truncated_by = scanner.run().err();
    ProjectScan {
        files: scanner.files,
        repositories: scanner.repositories,
        truncated_by,
    }
}

/// How the scanner treats a directory's entries.
#[derive(Clone, Copy, PartialEq, Eq)]
enum DirectoryRole {
    /// The directory is part of the work tree.
    Tree,
    /// The directory is at or below a repository's `modules` or `worktrees`.
    Repositories,
    /// The directory is a git directory.
    Repository,
    /// Every file in the directory, at any depth, is recorded as this kind.
    Whole(FileKind),
}

/// The way in which a path has been visited. One path may be visited in both.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Visit {
    Repository,
    SymlinkTarget,
}

struct Scanner<'a> {
    project: &'a Project,
    limits: &'a Limits,
    repositories: BTreeSet<PathBuf>,
    files: BTreeMap<PathBuf, ScannedFile>,
    pending: VecDeque<(PathBuf, DirectoryRole)>,
    /// The paths that `.git` files and symbolic links have led to, so that none is followed twice.
    visited: BTreeSet<(PathBuf, Visit)>,
    entries: usize,
    bytes: usize,
}

impl Scanner<'_> {
    /// Scans the project's own git directory first, and then the directories that are nearest the
    /// root.
    fn run(&mut self) -> Result<(), Exceeded> {
        let project = self.project;
        if let Some(git_dir) = &project.git_dir {
            self.scan_repository(git_dir)?;
        }
        self.queue(&project.root, DirectoryRole::Tree)?;
        while let Some((directory, role)) = self.pending.pop_front() {
            self.bytes -= directory.as_os_str().len();
            match role {
                DirectoryRole::Repository => self.scan_repository(&directory)?,
                _ => self.scan_directory(&directory, role)?,
            }
        }
        Ok(())
    }

    fn scan_directory(&mut self, directory: &Path, role: DirectoryRole) -> Result<(), Exceeded> {
        let entries = match fs::read_dir(directory) {
            Ok(entries) => entries,
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
            Err(_) => return self.record_file(directory, FileKind::Unlistable),
        };

        let queued = self.pending.len();
        let mut has_head = false;
        for entry in entries.flatten() {
            self.entries += 1;
            self.limits.check(REVIEW_ENTRIES, self.entries)?;
            let Ok(file_type) = entry.file_type() else {
                continue;
            };
            has_head |= entry.file_name() == "HEAD";
            self.scan_entry(directory, role, &entry, file_type)?;
        }

        let is_git_dir = has_head
            && ["objects", "commondir"]
                .iter()
                .any(|part| directory.join(part).exists());
        if !is_git_dir {
            return Ok(());
        }
        match role {
            DirectoryRole::Repositories => {
                // Its subdirectories, such as `objects`, are not more git directories.
                self.bytes -= self
                    .pending
                    .drain(queued..)
                    .map(|(path, _)| path.as_os_str().len())
                    .sum::<usize>();
                self.scan_repository(directory)
            }
            DirectoryRole::Tree => self.scan_repository(directory),
            _ => Ok(()),
        }
    }

    fn scan_entry(
        &mut self,
        directory: &Path,
        role: DirectoryRole,
        entry: &DirEntry,
        file_type: fs::FileType,
    ) -> Result<(), Exceeded> {
        let name = entry.file_name();
        match role {
            DirectoryRole::Whole(_) if directory.ends_with("hooks") && is_sample(&name) => Ok(()),
            DirectoryRole::Whole(_) if is_quarantined(&name) => Ok(()),
            DirectoryRole::Whole(kind) => self.scan_path(&entry.path(), kind),
            DirectoryRole::Repositories
                if file_type.is_symlink() && name != "config" && !is_quarantined(&name) =>
            {
                self.repositories.insert(directory.into());
                self.scan_path(&entry.path(), FileKind::Hook)
            }
            DirectoryRole::Repositories | DirectoryRole::Repository if !file_type.is_dir() => {
                Ok(())
            }
            DirectoryRole::Repositories | DirectoryRole::Repository => {
                self.queue(&entry.path(), DirectoryRole::Repositories)
            }
            DirectoryRole::Tree if name == ".git" && file_type.is_dir() => {
                self.scan_repository(&entry.path())
            }
            DirectoryRole::Tree if name == ".git" => self.scan_pointer(&entry.path()),
            DirectoryRole::Tree => {
                if let Some((_, parts)) = TOOL_CONFIGS
                    .iter()
                    .find(|(tool_config, _)| name == *tool_config)
                {
                    if parts.is_empty() || file_type.is_symlink() {
                        self.scan_path(&entry.path(), FileKind::ToolConfig)?;
                    } else {
                        for part in *parts {
                            self.scan_path(&entry.path().join(part), FileKind::ToolConfig)?;
                        }
                    }
                }
                if file_type.is_dir() && !is_cache(&name) {
                    self.queue(&entry.path(), role)?;
                }
                Ok(())
            }
        }
    }

    fn scan_repository(&mut self, git: &Path) -> Result<(), Exceeded> {
        if !self.mark_visited(git, Visit::Repository)? {
            return Ok(());
        }
        self.repositories.insert(git.into());

        if fs::read_dir(git).is_err() {
            self.record_file(git, FileKind::Unlistable)?;
        }
        // While another sandbox runs, `config` is a symbolic link of weir's own, which is not a
        // change to report.
        if !Directory::open(git).is_ok_and(|git| relocation::is_relocated(&git)) {
            self.record_file(&git.join("config"), FileKind::GitConfig)?;
        }
        self.scan_path(&git.join("config.worktree"), FileKind::GitConfig)?;
        self.scan_pointer(&git.join("commondir"))?;
        self.scan_path(&git.join("hooks"), FileKind::Hook)?;
        // An `exec` line there runs at the next `git rebase --continue`.
        self.scan_path(
            &git.join("rebase-merge/git-rebase-todo"),
            FileKind::ToolConfig,
        )?;

        for more in ["worktrees", "modules"].map(|name| git.join(name)) {
            match more.symlink_metadata() {
                Ok(metadata) if metadata.is_dir() => {
                    self.queue(&more, DirectoryRole::Repositories)?
                }
                Ok(_) => self.scan_path(&more, FileKind::Hook)?,
                Err(_) => {}
            }
        }
        Ok(())
    }

    /// Records a `.git` file or link, or a `commondir`, and queues the repository that it leads to.
    fn scan_pointer(&mut self, path: &Path) -> Result<(), Exceeded> {
        let Ok(metadata) = path.symlink_metadata() else {
            return Ok(());
        };
        let Some(parent) = path.parent() else {
            return Ok(());
        };
        self.repositories.insert(parent.into());
        match pointer_target(path, parent, metadata.is_symlink()) {
            Some(target) if target.is_dir() && self.project.contains(&target) => {
                self.record_file(path, FileKind::Pointer)?;
                self.queue(&target, DirectoryRole::Repository)
            }
            _ => self.record_file(path, FileKind::StrayPointer),
        }
    }

    /// Records a file, everything in a directory, or a link together with its target in the
    /// project.
    fn scan_path(&mut self, path: &Path, kind: FileKind) -> Result<(), Exceeded> {
        let Ok(metadata) = path.symlink_metadata() else {
            return Ok(());
        };
        if metadata.is_dir() {
            return if kind == FileKind::GitConfig {
                Ok(())
            } else {
                self.queue(path, DirectoryRole::Whole(kind))
            };
        }
        self.record_file(path, kind)?;
        if metadata.is_symlink()
            && let Ok(target) = path.canonicalize()
            && self.project.contains(&target)
            && self.mark_visited(&target, Visit::SymlinkTarget)?
        {
            self.scan_path(&target, FileKind::ToolConfig)?;
        }
        Ok(())
    }

    /// Records one file. A file that is already recorded as one of git's keeps that kind.
    fn record_file(&mut self, path: &Path, kind: FileKind) -> Result<(), Exceeded> {
        let Ok(metadata) = path.symlink_metadata() else {
            return Ok(());
        };
        if self
            .files
            .get(path)
            .is_some_and(|known| known.kind != FileKind::ToolConfig || kind == FileKind::ToolConfig)
        {
            return Ok(());
        }
        self.charge(path.as_os_str().len() + ENTRY_OVERHEAD)?;

        // Texts may use only half of the memory, so that they cannot crowd out the names of later
        // files.
        let remaining = (self.limits.size(REVIEW_BYTES) / 2).saturating_sub(self.bytes);
        let text = if metadata.is_symlink() {
            fs::read_link(path)
                .ok()
                .map(|target| target.into_os_string().into_vec())
        } else {
            read_no_follow(path, remaining)
        };
        self.charge(text.as_ref().map_or(0, Vec::len))?;

        // A fixed text keeps activity inside an unlistable directory from counting as a change to
        // it.
        let text = if kind == FileKind::Unlistable {
            Some(Vec::new())
        } else {
            text
        };
        self.files.insert(
            path.into(),
            ScannedFile {
                kind,
                text,
                mode: metadata.mode(),
                stamp: ChangeStamp::of(&metadata),
            },
        );
        Ok(())
    }

    /// Returns `true` the first time that it is called for a path.
    fn mark_visited(&mut self, path: &Path, visit: Visit) -> Result<bool, Exceeded> {
        let is_new = self.visited.insert((path.into(), visit));
        self.charge(if is_new {
            path.as_os_str().len() + ENTRY_OVERHEAD
        } else {
            0
        })?;
        Ok(is_new)
    }

    fn queue(&mut self, directory: &Path, role: DirectoryRole) -> Result<(), Exceeded> {
        self.charge(directory.as_os_str().len())?;
        self.pending.push_back((directory.into(), role));
        Ok(())
    }

    /// Counts `bytes` against the scan's memory limit.
    fn charge(&mut self, bytes: usize) -> Result<(), Exceeded> {
        self.bytes += bytes;
        self.limits.check(REVIEW_BYTES, self.bytes)
    }
}

/// Returns the real path that the pointer at `path` leads to, or `None` if that is not certain.
fn pointer_target(path: &Path, parent: &Path, is_symlink: bool) -> Option<PathBuf> {
    let text = read_no_follow(path, libc::PATH_MAX as usize).unwrap_or_default();
    let text = text.strip_suffix(b"\n").unwrap_or(&text);
    // git drops a CR, or whatever follows a NUL, and would then go somewhere else than we do.
    if text.iter().any(u8::is_ascii_control) {
        return None;
    }

    let target = if !path.ends_with(".git") {
        // git writes a `commondir` only in `worktrees/NAME`, and only with this text.
        if text != b"../.." || !parent.parent()?.ends_with("worktrees") {
            return None;
        }
        parent.join("../..")
    } else if is_symlink {
        path.to_owned()
    } else {
        parent.join(OsStr::from_bytes(text.strip_prefix(b"gitdir: ")?))
    };
    target.canonicalize().ok()
}

fn is_cache(name: &OsStr) -> bool {
    CACHES.iter().any(|cache| name == *cache)
}

fn is_sample(name: &OsStr) -> bool {
    name.as_bytes().ends_with(b".sample")
}
