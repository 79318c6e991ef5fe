//! This module describes one file that a project scan has recorded.

use crate::stamp::ChangeStamp;

/// The reason why a scanned file matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FileKind {
    /// A repository's `config` or `config.worktree`.
    GitConfig,
    /// A hook, or a link among git's own files.
    Hook,
    /// A `.git` file or link, or a `commondir`, that leads to a repository which has been scanned
    /// too.
    Pointer,
    /// A `.git` file or link, or a `commondir`, that leads anywhere else.
    StrayPointer,
    /// A file that a tool other than git runs or reads. It may be tracked, so its changes are only
    /// shown.
    ToolConfig,
    /// A directory that cannot be listed.
    Unlistable,
}

/// One file, as a scan found it.
#[derive(Debug)]
pub(crate) struct ScannedFile {
    pub(crate) kind: FileKind,
    /// The file's content or the link's target, or `None` if it did not fit in the scan's memory.
    pub(crate) text: Option<Vec<u8>>,
    pub(crate) mode: u32,
    pub(crate) stamp: ChangeStamp,
}

impl ScannedFile {
    /// Returns whether the file is a symbolic link.
    pub(crate) fn is_link(&self) -> bool {
        self.mode & libc::S_IFMT == libc::S_IFLNK
    }

    /// Returns whether the two are the same version of a file. It compares stamps if either text is
    /// missing.
    pub(crate) fn matches(&self, other: &ScannedFile) -> bool {
        let same_content = match (&self.text, &other.text) {
            (Some(ours), Some(theirs)) => ours == theirs,
            _ => self.stamp == other.stamp,
        };
        same_content && self.kind == other.kind && self.mode == other.mode
    }
}
