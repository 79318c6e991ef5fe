//! `weir run --learn`: saying what it does, and writing the policy at the end.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use rustix::fs::{Access, AtFlags, Mode, OFlags};
use weir_advisor::{Advisor, LearnedPolicy, counted};
use weir_daemon::trusted;

use crate::error::CliError;
use crate::output::note;

/// Where the policy will go. The folder is opened before the sandbox starts, which may be able to move it or to
/// leave a link in the file's place.
pub(crate) struct LearnOutput {
    path: PathBuf,
    folder: File,
    name: OsString,
}

impl LearnOutput {
    pub(crate) fn prepare(path: &Path) -> Result<Self, CliError> {
        let opened = || {
            let is_other = path.symlink_metadata().is_ok_and(|metadata| !metadata.is_file());
            let name =
                path.file_name().filter(|_| !is_other).ok_or_else(|| io::Error::other("it is not a plain file"))?;
            let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
            rustix::fs::access(folder.join("."), Access::WRITE_OK)?;
            Ok::<_, io::Error>(Self { path: path.into(), folder: File::open(folder)?, name: name.into() })
        };
        let output = opened().map_err(CliError::cannot(format!("write a policy to {}", path.display())))?;
        note("--learn lets through what no rule allows, so the command can reach any host; run only what you trust");
        Ok(output)
    }

    pub(crate) fn finish(&self, advisor: &Advisor) -> Result<(), CliError> {
        let shown = self.path.display();
        let LearnedPolicy { text, requests_allowed: passed, rules_added: rules, warnings } =
            advisor.learned_policy().map_err(CliError::new)?;
        if let Err(error) = self.write(&text) {
            crate::output::print(io::stderr(), &text);
            return Err(CliError::new(format_args!("cannot write the policy above to {shown}: {error}")));
        }
        // It may be the run's own policy, which would otherwise look as if the sandbox had replaced it.
        let confirmed = trusted::confirm(&self.path, text.as_bytes());
        confirmed.map_err(CliError::cannot(format!("note that weir wrote {shown}")))?;
        note(format_args!(
            "let through {} that had no rule, and wrote {} to {shown}",
            counted(passed, "request"),
            counted(rules, "new rule")
        ));
        warnings.iter().for_each(|warning| note(format_args!("take care: {warning}")));
        note(format_args!("read it, and then run with --policy {shown}"));
        Ok(())
    }

    fn write(&self, text: &str) -> io::Result<()> {
        let temp_name = format!(".weir-{:016x}.tmp", fastrand::u64(..));
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let mut file = File::from(rustix::fs::openat(&self.folder, &temp_name, flags, Mode::from_raw_mode(0o644))?);
        let rename = || Ok(rustix::fs::renameat(&self.folder, &temp_name, &self.folder, &self.name)?);
        let written = file.write_all(text.as_bytes()).and_then(|()| file.sync_all()).and_then(|()| rename());
        written.inspect_err(|_| {
            let _ = rustix::fs::unlinkat(&self.folder, &temp_name, AtFlags::empty());
        })
    }
}
