//! The inputs of one attempt at copying a guest's changes back to the host. An attempt that fails
//! is finished by a later one.

use std::io::{self, Read};
use std::path::{Path, PathBuf};

use weir_limits::Limits;

/// A guest whose command has exited, as a source of changes. A tree is one of the host's
/// directories that was copied into it. Nothing that the guest sends is trusted.
pub(crate) trait ChangeSource {
    /// Returns a stream of the entries that have changed in the tree at the guest's path `tree`.
    fn changes(&self, tree: &Path) -> io::Result<Box<dyn Read>>;

    /// Returns a stream of all the entries at and under `directory`, which is relative to `tree`.
    fn directory(&self, tree: &Path, directory: &Path) -> io::Result<Box<dyn Read>>;
}

/// The phase of the transaction that a step belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Phase {
    /// The guest's changes are being read.
    Stage,
    /// The changes are being compared with the host's files, none of which has been changed yet.
    Check,
    /// The host's files are being changed.
    Apply,
}

/// One attempt at copying a run's changes back.
pub(crate) struct Attempt<'a> {
    /// The run's id, which names its staging directories and the refs that hold its commits.
    pub(crate) run_id: &'a str,
    pub(crate) source: &'a dyn ChangeSource,
    /// This is called before each small unit of work, such as changing one path. An error stops the
    /// transaction there.
    pub(crate) checkpoint: &'a dyn Fn(Phase) -> io::Result<()>,
    /// Whether an earlier attempt had begun to change the host's files.
    pub(crate) is_resumed: bool,
    /// The directory in which the guest's version of each rejected change is saved.
    pub(crate) conflicts_dir: PathBuf,
    /// The directory in which to back up the host's files that are replaced or removed, if they are
    /// to be backed up.
    pub(crate) backup_dir: Option<PathBuf>,
    /// A private directory for temporary files, and for staging the changes to a tree that cannot
    /// hold its own staging directory.
    pub(crate) scratch_dir: &'a Path,
    pub(crate) limits: &'a Limits,
}
