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

use super::directory::{Directory, is_aside, read};
use super::shelter;

/// What shells, agents, editors and hook managers run or obey, in any directory. A directory counts whole.
const WATCHED: [(&str, &[&str]); 16] = [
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
const OVERHEAD: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    GitConfig,
    /// A hook, or a link among git's own files.
    Hook,
    /// A `.git` file or link, or a `commondir`, which leads to a repository that has been surveyed too.
    Pointer,
    /// One that leads anywhere else.
    StrayPointer,
    /// A file of the work tree, which may be tracked, and so is only ever shown.
    Project,
    /// A directory that cannot be listed.
    Closed,
}

#[derive(Debug)]
pub(super) struct Found {
    pub(super) kind: Kind,
    /// A file's content or a link's target, if there was room for it.
    pub(super) text: Option<Vec<u8>>,
    pub(super) mode: u32,
    pub(super) stamp: Stamp,
}

/// What differs after any change to a file, since no program can set it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Stamp {
    inode: u64,
    length: u64,
    pub(super) changed: Time,
}

/// Seconds and nanoseconds since 1970.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Time(i64, i64);

/// Where to look.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Scope {
    pub(super) root: PathBuf,
    pub(super) git: Option<PathBuf>,
    /// What `--rw` names among git's files. The user has asked that the command may change these.
    pub(super) lifted: Vec<PathBuf>,
    /// weir's state directory, which has the sandbox's home in it.
    pub(super) state: PathBuf,
}

#[derive(Debug, Default)]
pub(super) struct Survey {
    pub(super) files: BTreeMap<PathBuf, Found>,
    /// The git directories, and the directories with a `.git` file or with a link where a git directory should be.
    pub(super) repositories: BTreeSet<PathBuf>,
    pub(super) cut_short: Option<Exceeded>,
}

/// What a directory is to the walk.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Place {
    Tree,
    /// Under `modules` or `worktrees`.
    Repositories,
    Repository,
    /// Everything in it is of this kind.
    Whole(Kind),
}

struct Walk<'a> {
    scope: &'a Scope,
    limits: &'a Limits,
    repositories: BTreeSet<PathBuf>,
    files: BTreeMap<PathBuf, Found>,
    pending: VecDeque<(PathBuf, Place)>,
    /// Where pointers and links have led, so that none is followed twice.
    followed: BTreeSet<(PathBuf, bool)>,
    entries: usize,
    bytes: usize,
}

/// A project that the user has moved during a run.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Move {
    pub(super) from: PathBuf,
    pub(super) to: PathBuf,
}

impl Move {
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

impl Scope {
    pub(super) fn follow(&mut self, moved: &Move) {
        [&mut self.root].into_iter().chain(&mut self.git).chain(&mut self.lifted).for_each(|path| moved.apply(path));
    }

    pub(super) fn survey(&self, limits: &Limits) -> Survey {
        let (repositories, files, pending, followed) = Default::default();
        let mut walk = Walk { scope: self, limits, repositories, files, pending, followed, entries: 0, bytes: 0 };
        let cut_short = walk.run().err();
        Survey { files: walk.files, repositories: walk.repositories, cut_short }
    }

    pub(super) fn holds(&self, path: &Path) -> bool {
        path.starts_with(&self.root) || self.git.as_ref().is_some_and(|git| path.starts_with(git))
    }

    pub(super) fn is_lifted(&self, path: &Path) -> bool {
        self.lifted.iter().any(|lifted| path.starts_with(lifted))
    }
}

impl Time {
    pub(super) fn changed(found: &Metadata) -> Time {
        Time(found.ctime(), found.ctime_nsec())
    }

    /// A file that changed before now has an earlier time than this.
    pub(super) fn precise() -> Time {
        let since = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        Time(since.as_secs().cast_signed(), since.subsec_nanos().into())
    }

    /// A file that changes from now on has no earlier time than this, since files are stamped from this clock.
    pub(super) fn coarse() -> Time {
        let now = rustix::time::clock_gettime(rustix::time::ClockId::RealtimeCoarse);
        Time(now.tv_sec, now.tv_nsec)
    }
}

impl Stamp {
    pub(super) fn of(found: &Metadata) -> Stamp {
        Stamp { inode: found.ino(), length: found.len(), changed: Time::changed(found) }
    }
}

impl Found {
    pub(super) fn is_link(&self) -> bool {
        self.mode & libc::S_IFMT == libc::S_IFLNK
    }

    pub(super) fn is_same(&self, other: &Found) -> bool {
        let same_content = match (&self.text, &other.text) {
            (Some(ours), Some(theirs)) => ours == theirs,
            _ => self.stamp == other.stamp,
        };
        same_content && (self.kind, self.mode) == (other.kind, other.mode)
    }
}

impl Walk<'_> {
    /// The repository's own directory comes first, and then what is nearest the top.
    fn run(&mut self) -> Result<(), Exceeded> {
        let scope = self.scope;
        scope.git.iter().try_for_each(|git| self.repository(git))?;
        self.queue(&scope.root, Place::Tree)?;
        while let Some((directory, place)) = self.pending.pop_front() {
            self.bytes -= directory.as_os_str().len();
            match place {
                Place::Repository => self.repository(&directory)?,
                _ => self.list(&directory, place)?,
            }
        }
        Ok(())
    }

    fn list(&mut self, directory: &Path, place: Place) -> Result<(), Exceeded> {
        let entries = match fs::read_dir(directory) {
            Ok(entries) => entries,
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
            Err(_) => return self.note(directory, Kind::Closed),
        };
        let (mut has_head, queued) = (false, self.pending.len());
        for entry in entries.flatten() {
            self.entries += 1;
            self.limits.check(REVIEW_ENTRIES, self.entries)?;
            let (name, Ok(kind)) = (entry.file_name(), entry.file_type()) else { continue };
            has_head |= name == "HEAD";
            match place {
                Place::Whole(_) if directory.ends_with("hooks") && is_sample(&name) => {}
                Place::Whole(_) if is_aside(&name) => {}
                Place::Whole(kind) => self.watch(&entry.path(), kind)?,
                Place::Repositories if kind.is_symlink() && name != "config" && !is_aside(&name) => {
                    self.repositories.insert(directory.into());
                    self.watch(&entry.path(), Kind::Hook)?
                }
                Place::Repositories | Place::Repository if !kind.is_dir() => {}
                Place::Repositories | Place::Repository => self.queue(&entry.path(), Place::Repositories)?,
                _ if name == ".git" && kind.is_dir() => self.repository(&entry.path())?,
                _ if name == ".git" => self.pointer(&entry.path())?,
                Place::Tree => {
                    if let Some((_, parts)) = WATCHED.iter().find(|(own, _)| name == *own) {
                        match parts.is_empty() || kind.is_symlink() {
                            true => self.watch(&entry.path(), Kind::Project)?,
                            false => parts.iter().try_for_each(|p| self.watch(&entry.path().join(p), Kind::Project))?,
                        }
                    }
                    if kind.is_dir() && !is_cache(&name) {
                        self.queue(&entry.path(), place)?;
                    }
                }
            }
        }
        if !has_head || !["objects", "commondir"].iter().any(|part| directory.join(part).exists()) {
            return Ok(());
        }
        match place {
            Place::Repositories => {
                self.bytes -= self.pending.drain(queued..).map(|(path, _)| path.as_os_str().len()).sum::<usize>();
                self.repository(directory)
            }
            Place::Tree => self.repository(directory),
            _ => Ok(()),
        }
    }

    fn repository(&mut self, git: &Path) -> Result<(), Exceeded> {
        if !self.follow(git, true)? {
            return Ok(());
        }
        self.repositories.insert(git.into());
        if fs::read_dir(git).is_err() {
            self.note(git, Kind::Closed)?;
        }
        if !Directory::open(git).is_ok_and(|git| shelter::is_linked(&git)) {
            self.note(&git.join("config"), Kind::GitConfig)?;
        }
        self.watch(&git.join("config.worktree"), Kind::GitConfig)?;
        self.pointer(&git.join("commondir"))?;
        self.watch(&git.join("hooks"), Kind::Hook)?;
        // An `exec` line there runs at the next `git rebase --continue`.
        self.watch(&git.join("rebase-merge/git-rebase-todo"), Kind::Project)?;
        for more in ["worktrees", "modules"].map(|name| git.join(name)) {
            match more.symlink_metadata() {
                Ok(found) if found.is_dir() => self.queue(&more, Place::Repositories)?,
                Ok(_) => self.watch(&more, Kind::Hook)?,
                Err(_) => {}
            }
        }
        Ok(())
    }

    fn pointer(&mut self, path: &Path) -> Result<(), Exceeded> {
        let (Ok(found), Some(parent)) = (path.symlink_metadata(), path.parent()) else { return Ok(()) };
        self.repositories.insert(parent.into());
        let text = read(path, libc::PATH_MAX as usize).unwrap_or_default();
        let text = text.strip_suffix(b"\n").unwrap_or(&text);
        let target = match path.ends_with(".git") {
            true if found.is_symlink() => Some(path.to_owned()),
            true => text.strip_prefix(b"gitdir: ").map(|rest| parent.join(OsStr::from_bytes(rest))),
            false => (text == b"../.." && parent.parent().is_some_and(|above| above.ends_with("worktrees")))
                .then(|| parent.join("../..")),
        };
        // git drops a CR or what follows a NUL, and would then go somewhere else than we do.
        let target = target.filter(|_| !text.iter().any(u8::is_ascii_control)).and_then(|to| to.canonicalize().ok());
        match target.filter(|target| target.is_dir() && self.scope.holds(target)) {
            Some(target) => self.note(path, Kind::Pointer).and_then(|()| self.queue(&target, Place::Repository)),
            None => self.note(path, Kind::StrayPointer),
        }
    }

    /// Notes a file, all that is in a directory, or a link and what it leads to in the project.
    fn watch(&mut self, path: &Path, kind: Kind) -> Result<(), Exceeded> {
        let Ok(found) = path.symlink_metadata() else { return Ok(()) };
        if found.is_dir() {
            return if kind == Kind::GitConfig { Ok(()) } else { self.queue(path, Place::Whole(kind)) };
        }
        self.note(path, kind)?;
        match found.is_symlink().then(|| path.canonicalize().ok()).flatten() {
            Some(target) if self.scope.holds(&target) && self.follow(&target, false)? => {
                self.watch(&target, Kind::Project)
            }
            _ => Ok(()),
        }
    }

    /// What git acts on is never noted as something less.
    fn note(&mut self, path: &Path, kind: Kind) -> Result<(), Exceeded> {
        let Ok(found) = path.symlink_metadata() else { return Ok(()) };
        if self.files.get(path).is_some_and(|known| known.kind != Kind::Project || kind == Kind::Project) {
            return Ok(());
        }
        self.charge(path.as_os_str().len() + OVERHEAD)?;
        // Texts get half of the room, so that they cannot keep a name out.
        let room = (self.limits.size(REVIEW_BYTES) / 2).saturating_sub(self.bytes);
        let text = match found.is_symlink() {
            true => fs::read_link(path).ok().map(|target| target.into_os_string().into_vec()),
            false => read(path, room),
        };
        self.charge(text.as_ref().map_or(0, Vec::len))?;
        // What happens inside a closed directory is not its own change.
        let text = if kind == Kind::Closed { Some(Vec::new()) } else { text };
        self.files.insert(path.into(), Found { kind, text, mode: found.mode(), stamp: Stamp::of(&found) });
        Ok(())
    }

    fn follow(&mut self, path: &Path, as_repository: bool) -> Result<bool, Exceeded> {
        let is_new = self.followed.insert((path.into(), as_repository));
        self.charge(if is_new { path.as_os_str().len() + OVERHEAD } else { 0 }).map(|()| is_new)
    }

    fn queue(&mut self, directory: &Path, place: Place) -> Result<(), Exceeded> {
        self.charge(directory.as_os_str().len())?;
        self.pending.push_back((directory.into(), place));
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

    fn survey(root: &Path, limit: weir_limits::Limit, figure: usize) -> Survey {
        let mut settings = Settings::default();
        settings.set_value(Layer::Operator, limit, figure as u64).unwrap();
        Scope { root: root.into(), ..Scope::default() }.survey(&Limits::new(&settings))
    }

    #[test]
    fn a_survey_stops_at_its_bounds_and_says_which() {
        let scratch = tempfile::tempdir().unwrap();
        let root = scratch.path();
        fs::create_dir(root.join(".husky")).unwrap();
        (0..999).for_each(|n| fs::write(root.join(format!(".husky/{n}")), [0; 100]).unwrap());
        // That directory is listed twice: for its files, and for repositories.
        assert_eq!(survey(root, REVIEW_ENTRIES, 1999).cut_short, None);
        assert_eq!(survey(root, REVIEW_ENTRIES, 1998).cut_short.unwrap().limit(), REVIEW_ENTRIES);

        let roomy = survey(root, REVIEW_BYTES, 256 << 10);
        assert_eq!((roomy.files.len(), roomy.cut_short), (999, None));
        assert!(roomy.files.values().any(|found| found.text.is_none()));
        assert_eq!(survey(root, REVIEW_BYTES, 64 << 10).cut_short.unwrap().limit(), REVIEW_BYTES);
    }
}
