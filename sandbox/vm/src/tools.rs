//! The other programs that a VM needs.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::error::{StepContext, VmError};
use weir_sys::path::resolve_path;

/// A program, and Debian's package for it.
#[derive(Clone, Copy)]
pub(super) struct Tool(pub(super) &'static str, &'static str);

pub(super) const QEMU: Tool = Tool("qemu-system-x86_64", "qemu-system-x86");
pub(super) const MKE2FS: Tool = Tool("mke2fs", "e2fsprogs");
pub(super) const MMDEBSTRAP: Tool = Tool("mmdebstrap", "mmdebstrap uidmap");
pub(super) const FAKEROOT: Tool = Tool("fakeroot", "fakeroot");
pub(super) const SHA256SUM: Tool = Tool("sha256sum", "coreutils");
pub(super) const GIT: Tool = Tool("git", "git");
pub(super) const TAR: Tool = Tool("tar", "tar");

impl Tool {
    /// Looks in the `sbin` directories too, which are not on an ordinary user's `PATH`. It does not look in the project,
    /// where a sandbox could have left a program of that name in a directory such as `.venv/bin`.
    pub(super) fn find(self) -> Result<PathBuf, VmError> {
        if !cfg!(target_arch = "x86_64") {
            return Err(VmError::UnsupportedArchitecture);
        }
        let path = env::var_os("PATH").unwrap_or_default();
        let directories =
            env::split_paths(&path).filter(|directory| directory.is_absolute() && !is_in_project(directory));
        let mut files = directories.chain(["/usr/sbin".into(), "/sbin".into()]).map(|directory| directory.join(self.0));
        files.find(|file| file.is_file()).ok_or(VmError::ToolMissing { program: self.0, package: self.1 })
    }

    pub(super) fn run(self, arrange: impl FnOnce(&mut Command) -> &mut Command) -> Result<(), VmError> {
        let program = self.find()?;
        let status = arrange(&mut Command::new(&program)).status().step_at("run", &program)?;
        if status.success() { Ok(()) } else { Err(VmError::ToolFailed(self.0, status)) }
    }
}

/// Whether `directory` is in the repository around the working directory, or else in the working directory itself.
fn is_in_project(directory: &Path) -> bool {
    let Ok(workdir) = env::current_dir() else { return false };
    let home = env::home_dir().map(|home| resolve_path(&home)).unwrap_or_default();
    // No sandbox is given `/`, or a directory that holds the home.
    let candidates = workdir.ancestors().take_while(|above| above.parent().is_some() && !home.starts_with(above));
    let mut projects = candidates.filter(|above| *above == workdir || above.join(".git").symlink_metadata().is_ok());
    projects.any(|project| directory.ancestors().any(|above| resolve_path(above).starts_with(project)))
}
