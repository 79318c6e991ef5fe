//! Finding the files of a project that the host acts on unasked.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ffi::OsStr;
use std::fs::{self, Metadata};
use std::io;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use weir_limits::sandbox::{REVIEW_BYTES, REVIEW_ENTRIES};
use weir_limits::{Exceeded, Limits};

use super::directory::{Directory, is_quarantined, read_no_follow};
use super::shelter;

/// What shells, agents, editors and hook managers run or obey, in any directory. A directory counts whole.
const TOOL_CONFIGS: [(&str, &[&str]); 16] = [
    (".envrc", &[]),
    (".mcp.json", &[]),
    (".claude", &["settings.json", "settings.local.json", "hooks", "agents", "commands", "skills"]),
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
/// Large, and no place that anyone works in. Only a repository matters there, which the guard finds.
const CACHES: [&str; 6] = ["node_modules", "target", ".venv", "venv", "__pycache__", ".cache"];
/// About what an entry costs beside its path and its text.
const ENTRY_OVERHEAD: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum FileKind {
    GitConfig,
    /// A hook, or a link among git's own files.
    Hook,
    /// A `.git` file or link, or a `commondir`, which leads to a repository that has been surveyed too.
    Pointer,
    /// One that leads anywhere else.
    StrayPointer,
    /// A file of the work tree, which may be tracked, and so is only ever shown.
    ToolConfig,
    /// A directory that cannot be listed.
    Unlistable,
}

#[derive(Debug)]
pub(super) struct ScannedFile {
    pub(super) kind: FileKind,
    /// A file's content or a link's target, if there was room for it.
    pub(super) text: Option<Vec<u8>>,
    pub(super) mode: u32,
    pub(super) stamp: ChangeStamp,
}

/// What differs after any change to a file, since no program can set it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct ChangeStamp {
    inode: u64,
    length: u64,
    pub(super) changed: Timestamp,
}

/// Seconds and nanoseconds since 1970.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Timestamp(i64, i64);

/// Where to look.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct GuardScope {
    pub(super) root: PathBuf,
    pub(super) git_dir: Option<PathBuf>,
    /// What `--rw` names among git's files. The user has asked that the command may change these.
    pub(super) exempt: Vec<PathBuf>,
    /// weir's state directory, which has the sandbox's home in it.
    pub(super) state_dir: PathBuf,
}

#[derive(Debug, Default)]
pub(super) struct ProjectScan {
    pub(super) files: BTreeMap<PathBuf, ScannedFile>,
    /// The git directories, and the directories with a `.git` file or with a link where a git directory should be.
    pub(super) repositories: BTreeSet<PathBuf>,
    pub(super) truncated_by: Option<Exceeded>,
}

/// What a directory is to the walk.
#[derive(Clone, Copy, PartialEq, Eq)]
enum DirectoryRole {
    Tree,
    /// Under `modules` or `worktrees`.
    Repositories,
    Repository,
    /// Everything in it is of this kind.
    Whole(FileKind),
}

struct Scanner<'a> {
    scope: &'a GuardScope,
    limits: &'a Limits,
    repositories: BTreeSet<PathBuf>,
    files: BTreeMap<PathBuf, ScannedFile>,
    pending: VecDeque<(PathBuf, DirectoryRole)>,
    /// Where pointers and links have led, so that none is followed twice.
    visited: BTreeSet<(PathBuf, bool)>,
    entries: usize,
    bytes: usize,
}

/// A project that the user has moved during a run.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct ProjectMove {
    pub(super) from: PathBuf,
    pub(super) to: PathBuf,
}

impl ProjectMove {
    /// Makes a path in the project lead to where the project is now.
    pub(super) fn apply(&self, path: &mut PathBuf) {
        if let Ok(within) = path.strip_prefix(&self.from) {
            *path = self.to.iter().chain(within).collect();
        }
    }

    pub(super) fn applied(&self, mut path: PathBuf) -> PathBuf {
        self.apply(&mut path);
        path
    }
}

impl GuardScope {
    pub(super) fn follow_move(&mut self, moved: &ProjectMove) {
        [&mut self.root]
            .into_iter()
            .chain(&mut self.git_dir)
            .chain(&mut self.exempt)
            .for_each(|path| moved.apply(path));
    }

    pub(super) fn scan(&self, limits: &Limits) -> ProjectScan {
        let (repositories, files, pending, followed) = Default::default();
        let mut walk =
            Scanner { scope: self, limits, repositories, files, pending, visited: followed, entries: 0, bytes: 0 };
        let truncated_by = walk.run().err();
        ProjectScan { files: walk.files, repositories: walk.repositories, truncated_by }
    }

    pub(super) fn contains(&self, path: &Path) -> bool {
        path.starts_with(&self.root) || self.git_dir.as_ref().is_some_and(|git| path.starts_with(git))
    }

    pub(super) fn is_exempt(&self, path: &Path) -> bool {
        self.exempt.iter().any(|lifted| path.starts_with(lifted))
    }
}

impl Timestamp {
    pub(super) fn ctime(metadata: &Metadata) -> Timestamp {
        Timestamp(metadata.ctime(), metadata.ctime_nsec())
    }

    /// A file that changed before now has an earlier time than this.
    pub(super) fn precise() -> Timestamp {
        let since = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        Timestamp(since.as_secs().cast_signed(), since.subsec_nanos().into())
    }

    /// A file that changes from now on has no earlier time than this, since files are stamped from this clock.
    pub(super) fn coarse() -> Timestamp {
        let now = rustix::time::clock_gettime(rustix::time::ClockId::RealtimeCoarse);
        Timestamp(now.tv_sec, now.tv_nsec)
    }
}

impl ChangeStamp {
    pub(super) fn of(metadata: &Metadata) -> ChangeStamp {
        ChangeStamp { inode: metadata.ino(), length: metadata.len(), changed: Timestamp::ctime(metadata) }
    }
}

impl ScannedFile {
    pub(super) fn is_link(&self) -> bool {
        self.mode & libc::S_IFMT == libc::S_IFLNK
    }

    pub(super) fn matches(&self, other: &ScannedFile) -> bool {
        let same_content = match (&self.text, &other.text) {
            (Some(ours), Some(theirs)) => ours == theirs,
            _ => self.stamp == other.stamp,
        };
        same_content && (self.kind, self.mode) == (other.kind, other.mode)
    }
}

impl Scanner<'_> {
    /// The repository's own directory comes first, and then what is nearest the top.
    fn run(&mut self) -> Result<(), Exceeded> {
        let scope = self.scope;
        scope.git_dir.iter().try_for_each(|git| self.scan_repository(git))?;
        self.queue(&scope.root, DirectoryRole::Tree)?;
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
        let (mut has_head, queued) = (false, self.pending.len());
        for entry in entries.flatten() {
            self.entries += 1;
            self.limits.check(REVIEW_ENTRIES, self.entries)?;
            let (name, Ok(kind)) = (entry.file_name(), entry.file_type()) else { continue };
            has_head |= name == "HEAD";
            match role {
                DirectoryRole::Whole(_) if directory.ends_with("hooks") && is_sample(&name) => {}
                DirectoryRole::Whole(_) if is_quarantined(&name) => {}
                DirectoryRole::Whole(kind) => self.scan_path(&entry.path(), kind)?,
                DirectoryRole::Repositories if kind.is_symlink() && name != "config" && !is_quarantined(&name) => {
                    self.repositories.insert(directory.into());
                    self.scan_path(&entry.path(), FileKind::Hook)?
                }
                DirectoryRole::Repositories | DirectoryRole::Repository if !kind.is_dir() => {}
                DirectoryRole::Repositories | DirectoryRole::Repository => {
                    self.queue(&entry.path(), DirectoryRole::Repositories)?
                }
                _ if name == ".git" && kind.is_dir() => self.scan_repository(&entry.path())?,
                _ if name == ".git" => self.scan_pointer(&entry.path())?,
                DirectoryRole::Tree => {
                    if let Some((_, parts)) = TOOL_CONFIGS.iter().find(|(own, _)| name == *own) {
                        match parts.is_empty() || kind.is_symlink() {
                            true => self.scan_path(&entry.path(), FileKind::ToolConfig)?,
                            false => parts
                                .iter()
                                .try_for_each(|p| self.scan_path(&entry.path().join(p), FileKind::ToolConfig))?,
                        }
                    }
                    if kind.is_dir() && !is_cache(&name) {
                        self.queue(&entry.path(), role)?;
                    }
                }
            }
        }
        if !has_head || !["objects", "commondir"].iter().any(|part| directory.join(part).exists()) {
            return Ok(());
        }
        match role {
            DirectoryRole::Repositories => {
                self.bytes -= self.pending.drain(queued..).map(|(path, _)| path.as_os_str().len()).sum::<usize>();
                self.scan_repository(directory)
            }
            DirectoryRole::Tree => self.scan_repository(directory),
            _ => Ok(()),
        }
    }

    fn scan_repository(&mut self, git: &Path) -> Result<(), Exceeded> {
        if !self.mark_visited(git, true)? {
            return Ok(());
        }
        self.repositories.insert(git.into());
        if fs::read_dir(git).is_err() {
            self.record_file(git, FileKind::Unlistable)?;
        }
        if !Directory::open(git).is_ok_and(|git| shelter::is_relocated(&git)) {
            self.record_file(&git.join("config"), FileKind::GitConfig)?;
        }
        self.scan_path(&git.join("config.worktree"), FileKind::GitConfig)?;
        self.scan_pointer(&git.join("commondir"))?;
        self.scan_path(&git.join("hooks"), FileKind::Hook)?;
        // An `exec` line there runs at the next `git rebase --continue`.
        self.scan_path(&git.join("rebase-merge/git-rebase-todo"), FileKind::ToolConfig)?;
        for more in ["worktrees", "modules"].map(|name| git.join(name)) {
            match more.symlink_metadata() {
                Ok(metadata) if metadata.is_dir() => self.queue(&more, DirectoryRole::Repositories)?,
                Ok(_) => self.scan_path(&more, FileKind::Hook)?,
                Err(_) => {}
            }
        }
        Ok(())
    }

    fn scan_pointer(&mut self, path: &Path) -> Result<(), Exceeded> {
        let (Ok(metadata), Some(parent)) = (path.symlink_metadata(), path.parent()) else { return Ok(()) };
        self.repositories.insert(parent.into());
        let text = read_no_follow(path, libc::PATH_MAX as usize).unwrap_or_default();
        let text = text.strip_suffix(b"\n").unwrap_or(&text);
        let target = match path.ends_with(".git") {
            true if metadata.is_symlink() => Some(path.to_owned()),
            true => text.strip_prefix(b"gitdir: ").map(|rest| parent.join(OsStr::from_bytes(rest))),
            false => (text == b"../.." && parent.parent().is_some_and(|above| above.ends_with("worktrees")))
                .then(|| parent.join("../..")),
        };
        // git drops a CR or what follows a NUL, and would then go somewhere else than we do.
        let target = target.filter(|_| !text.iter().any(u8::is_ascii_control)).and_then(|to| to.canonicalize().ok());
        match target.filter(|target| target.is_dir() && self.scope.contains(target)) {
            Some(target) => {
                self.record_file(path, FileKind::Pointer).and_then(|()| self.queue(&target, DirectoryRole::Repository))
            }
            None => self.record_file(path, FileKind::StrayPointer),
        }
    }

    /// Notes a file, all that is in a directory, or a link and what it leads to in the project.
    fn scan_path(&mut self, path: &Path, kind: FileKind) -> Result<(), Exceeded> {
        let Ok(metadata) = path.symlink_metadata() else { return Ok(()) };
        if metadata.is_dir() {
            return if kind == FileKind::GitConfig { Ok(()) } else { self.queue(path, DirectoryRole::Whole(kind)) };
        }
        self.record_file(path, kind)?;
        match metadata.is_symlink().then(|| path.canonicalize().ok()).flatten() {
            Some(target) if self.scope.contains(&target) && self.mark_visited(&target, false)? => {
                self.scan_path(&target, FileKind::ToolConfig)
            }
            _ => Ok(()),
        }
    }

    /// What git acts on is never noted as something less.
    fn record_file(&mut self, path: &Path, kind: FileKind) -> Result<(), Exceeded> {
        let Ok(metadata) = path.symlink_metadata() else { return Ok(()) };
        if self.files.get(path).is_some_and(|known| known.kind != FileKind::ToolConfig || kind == FileKind::ToolConfig)
        {
            return Ok(());
        }
        self.charge(path.as_os_str().len() + ENTRY_OVERHEAD)?;
        // Texts get half of the room, so that they cannot keep a name out.
        let remaining = (self.limits.size(REVIEW_BYTES) / 2).saturating_sub(self.bytes);
        let text = match metadata.is_symlink() {
            true => fs::read_link(path).ok().map(|target| target.into_os_string().into_vec()),
            false => read_no_follow(path, remaining),
        };
        self.charge(text.as_ref().map_or(0, Vec::len))?;
        // What happens inside a closed directory is not its own change.
        let text = if kind == FileKind::Unlistable { Some(Vec::new()) } else { text };
        self.files
            .insert(path.into(), ScannedFile { kind, text, mode: metadata.mode(), stamp: ChangeStamp::of(&metadata) });
        Ok(())
    }

    fn mark_visited(&mut self, path: &Path, as_repository: bool) -> Result<bool, Exceeded> {
        let is_new = self.visited.insert((path.into(), as_repository));
        self.charge(if is_new { path.as_os_str().len() + ENTRY_OVERHEAD } else { 0 }).map(|()| is_new)
    }

    fn queue(&mut self, directory: &Path, role: DirectoryRole) -> Result<(), Exceeded> {
        self.charge(directory.as_os_str().len())?;
        self.pending.push_back((directory.into(), role));
        Ok(())
    }

    fn charge(&mut self, bytes: usize) -> Result<(), Exceeded> {
        self.bytes += bytes;
        self.limits.check(REVIEW_BYTES, self.bytes)
    }
}

fn is_cache(name: &OsStr) -> bool {
    CACHES.iter().any(|cache| name == *cache)
}

fn is_sample(name: &OsStr) -> bool {
    name.as_bytes().ends_with(b".sample")
}

#[cfg(test)]
mod tests {
    use weir_limits::{Layer, Settings};

    use super::*;

    fn scan_with_limit(root: &Path, limit: weir_limits::Limit, value: usize) -> ProjectScan {
        let mut settings = Settings::default();
        settings.set_value(Layer::Operator, limit, value as u64).unwrap();
        GuardScope { root: root.into(), ..GuardScope::default() }.scan(&Limits::new(&settings))
    }

    #[test]
    fn scan_stops_at_its_limits_and_reports_which() {
        let scratch = tempfile::tempdir().unwrap();
        let root = scratch.path();
        fs::create_dir(root.join(".husky")).unwrap();
        (0..999).for_each(|n| fs::write(root.join(format!(".husky/{n}")), [0; 100]).unwrap());
        // That directory is listed twice: for its files, and for repositories.
        assert_eq!(scan_with_limit(root, REVIEW_ENTRIES, 1999).truncated_by, None);
        assert_eq!(scan_with_limit(root, REVIEW_ENTRIES, 1998).truncated_by.unwrap().limit(), REVIEW_ENTRIES);

        let complete = scan_with_limit(root, REVIEW_BYTES, 256 << 10);
        assert_eq!((complete.files.len(), complete.truncated_by), (999, None));
        assert!(complete.files.values().any(|metadata| metadata.text.is_none()));
        assert_eq!(scan_with_limit(root, REVIEW_BYTES, 64 << 10).truncated_by.unwrap().limit(), REVIEW_BYTES);
    }
}
