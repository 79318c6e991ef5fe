//! The other programs that a VM needs.

use std::env;
use std::path::PathBuf;
use std::process::Command;

use super::error::{Doing, Error};

/// A program, and Debian's package for it.
#[derive(Clone, Copy)]
pub(super) struct Tool(pub(super) &'static str, &'static str);

pub(super) const QEMU: Tool = Tool("qemu-system-x86_64", "qemu-system-x86");
pub(super) const MKE2FS: Tool = Tool("mke2fs", "e2fsprogs");
pub(super) const MMDEBSTRAP: Tool = Tool("mmdebstrap", "mmdebstrap uidmap");
pub(super) const FAKEROOT: Tool = Tool("fakeroot", "fakeroot");
pub(super) const SHA256SUM: Tool = Tool("sha256sum", "coreutils");
pub(super) const TAR: Tool = Tool("tar", "tar");

impl Tool {
    /// Looks in the `sbin` directories too, which are not on an ordinary user's `PATH`.
    pub(super) fn find(self) -> Result<PathBuf, Error> {
        if !cfg!(target_arch = "x86_64") {
            return Err(Error::Architecture);
        }
        let path = env::var_os("PATH").unwrap_or_default();
        let directories = env::split_paths(&path).filter(|directory| directory.is_absolute());
        let mut files = directories.chain(["/usr/sbin".into(), "/sbin".into()]).map(|directory| directory.join(self.0));
        files.find(|file| file.is_file()).ok_or(Error::Missing { program: self.0, package: self.1 })
    }

    pub(super) fn run(self, arrange: impl FnOnce(&mut Command) -> &mut Command) -> Result<(), Error> {
        let program = self.find()?;
        let status = arrange(&mut Command::new(&program)).status().doing_at("run", &program)?;
        if status.success() { Ok(()) } else { Err(Error::Tool(self.0, status)) }
    }
}
