//! This module implements the output of `weir run --learn`: a policy that allows all the traffic
//! that the run made.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use rustix::fs::{Access, AtFlags, Mode, OFlags};
use weir_advisor::{Advisor, LearnedPolicy, counted};
use weir_daemon::trusted;

use crate::error::CliError;
use crate::output::{note, print};

/// The file to which the learned policy will be written.
///
/// Its directory is opened before the sandbox starts, because the sandbox may be able to move the
/// directory or to leave a symbolic link in the file's place.
pub(crate) struct LearnOutput {
    path: PathBuf,
    dir: File,
    file_name: OsString,
}

impl LearnOutput {
    /// Checks that `path` can be written, and warns the user that the run is unrestricted.
    pub(crate) fn prepare(path: &Path) -> Result<Self, CliError> {
        let output = Self::open(path).map_err(CliError::cannot(format!(
            "write a policy to {}",
            path.display()
        )))?;
        note(
            "--learn lets through what no rule allows, so the command can reach any host; \
             run only what you trust",
        );
        Ok(output)
    }

    fn open(path: &Path) -> io::Result<Self> {
        let is_special = path
            .symlink_metadata()
            .is_ok_and(|metadata| !metadata.is_file());
        let file_name = match path.file_name() {
            Some(name) if !is_special => name.into(),
            _ => return Err(io::Error::other("it is not a plain file")),
        };
        let dir = path
            .parent()
            .filter(|dir| !dir.as_os_str().is_empty())
            .unwrap_or(Path::new("."));
        // The trailing `.` makes the check fail if `dir` is not a directory.
        rustix::fs::access(dir.join("."), Access::WRITE_OK)?;
        Ok(Self {
            path: path.into(),
            dir: File::open(dir)?,
            file_name,
        })
    }

    /// Writes the learned policy and prints a summary. If the write fails, the policy is printed so
    /// that it is not lost.
    pub(crate) fn finish(&self, advisor: &Advisor) -> Result<(), CliError> {
        let path = self.path.display();
        let LearnedPolicy {
            text,
            requests_allowed,
            rules_added,
            warnings,
        } = advisor.learned_policy().map_err(CliError::new)?;
        if let Err(error) = self.write(&text) {
            print(io::stderr(), &text);
            return Err(CliError::new(format_args!(
                "cannot write the policy above to {path}: {error}"
            )));
        }
        // The file may be this run's own policy, which would otherwise look as if the sandbox had
        // replaced it.
        trusted::confirm(&self.path, text.as_bytes())
            .map_err(CliError::cannot(format!("note that weir wrote {path}")))?;

        let requests = counted(requests_allowed, "request");
        let rules = counted(rules_added, "new rule");
        note(format_args!(
            "let through {requests} that had no rule, and wrote {rules} to {path}"
        ));
        for warning in warnings {
            note(format_args!("take care: {warning}"));
        }
        note(format_args!("read it, and then run with --policy {path}"));
        Ok(())
    }

    /// Replaces the file atomically, through the directory that was opened at the start.
    fn write(&self, text: &str) -> io::Result<()> {
        let temp_name = format!(".weir-{:016x}.tmp", fastrand::u64(..));
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let mut file = File::from(rustix::fs::openat(
            &self.dir,
            &temp_name,
            flags,
            Mode::from_raw_mode(0o644),
        )?);
        let rename = || {
            Ok(rustix::fs::renameat(
                &self.dir,
                &temp_name,
                &self.dir,
                &self.file_name,
            )?)
        };
        let written = file
            .write_all(text.as_bytes())
            .and_then(|()| file.sync_all())
            .and_then(|()| rename());
        written.inspect_err(|_| {
            let _ = rustix::fs::unlinkat(&self.dir, &temp_name, AtFlags::empty());
        })
    }
}
