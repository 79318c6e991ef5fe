//! Finds and runs the external programs that the VM backend needs.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use weir_sys::path::resolve_path;

use crate::error::{ErrorContext, VmError};

/// An external program.
#[derive(Clone, Copy)]
pub(crate) struct Tool {
    pub(crate) program: &'static str,
    /// The Debian packages to suggest if the program is missing.
    package: &'static str,
}

pub(crate) const QEMU: Tool = Tool {
    program: "qemu-system-x86_64",
    package: "qemu-system-x86",
};
pub(crate) const MKE2FS: Tool = Tool {
    program: "mke2fs",
    package: "e2fsprogs",
};
pub(crate) const MMDEBSTRAP: Tool = Tool {
    program: "mmdebstrap",
    package: "mmdebstrap uidmap",
};
pub(crate) const FAKEROOT: Tool = Tool {
    program: "fakeroot",
    package: "fakeroot",
};
pub(crate) const GIT: Tool = Tool {
    program: "git",
    package: "git",
};
pub(crate) const TAR: Tool = Tool {
    program: "tar",
    package: "tar",
};

impl Tool {
    /// Finds the program on `PATH`, or in the `sbin` directories, which an ordinary user's `PATH`
    /// lacks.
    ///
    /// Directories inside the project are skipped, because a sandbox could have left a program of
    /// that name in one such as `.venv/bin`.
    pub(crate) fn find(self) -> Result<PathBuf, VmError> {
        if !cfg!(target_arch = "x86_64") {
            return Err(VmError::UnsupportedArchitecture);
        }
        let path = env::var_os("PATH").unwrap_or_default();
        env::split_paths(&path)
            .filter(|directory| directory.is_absolute() && !is_in_project(directory))
            .chain(["/usr/sbin".into(), "/sbin".into()])
            .map(|directory| directory.join(self.program))
            .find(|file| file.is_file())
            .ok_or(VmError::ToolMissing {
                program: self.program,
                package: self.package,
            })
    }

    /// Runs the program as `configure` sets it up, and fails unless it succeeds.
    pub(crate) fn run(
        self,
        configure: impl FnOnce(&mut Command) -> &mut Command,
    ) -> Result<(), VmError> {
        let program = self.find()?;
        let status = configure(&mut Command::new(&program))
            .status()
            .context_at("run", &program)?;
        if status.success() {
            Ok(())
        } else {
            Err(VmError::ToolFailed(self.program, status))
        }
    }
}

/// Returns whether `directory` is inside the working directory, or inside a repository that
/// contains the working directory.
fn is_in_project(directory: &Path) -> bool {
    let Ok(workdir) = env::current_dir() else {
        return false;
    };
    let home = env::home_dir()
        .map(|home| resolve_path(&home))
        .unwrap_or_default();

    // No sandbox is given `/`, or a directory that contains the home directory.
    let could_be_shared =
        |ancestor: &&Path| ancestor.parent().is_some() && !home.starts_with(ancestor);
    let is_project_root =
        |ancestor: &&Path| *ancestor == workdir || ancestor.join(".git").symlink_metadata().is_ok();
    let mut project_roots = workdir
        .ancestors()
        .take_while(could_be_shared)
        .filter(is_project_root);
    project_roots.any(|root| {
        directory
            .ancestors()
            .any(|ancestor| resolve_path(ancestor).starts_with(root))
    })
}
