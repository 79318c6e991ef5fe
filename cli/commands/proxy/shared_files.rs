//! This module writes the files that `weir proxy` shares with its workload: `ca.pem`,
//! `ca-bundle.pem` and `env`.

use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use weir_daemon::environment::shell_assignment;

use crate::error::CliError;

/// Writes a shared file atomically, so that a workload that is waiting for it never sees half of
/// it.
pub(super) fn write_shared_file(file: &Path, text: &str) -> Result<(), CliError> {
    let write = || {
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(file.parent().unwrap_or(Path::new(".")))?;
        // The file is world-readable, because the workload runs as another user and the file
        // contains no secret.
        weir_files::replace(file, text, 0o644)
    };
    write().map_err(CliError::cannot(format!("write {}", file.display())))
}

/// Writes a bundle of the system's root CAs and `added_roots`, and returns the lines for `env` that
/// point clients at it.
pub(super) fn write_ca_bundle(share_dir: &Path, added_roots: &str) -> Result<String, CliError> {
    let file = std::path::absolute(share_dir.join("ca-bundle.pem"))
        .map_err(CliError::cannot("find the working directory"))?;
    let system_roots = weir_native::system_roots();
    write_shared_file(
        &file,
        &format!("{}\n{added_roots}", String::from_utf8_lossy(&system_roots)),
    )?;

    let path = file.display().to_string();
    Ok(weir_native::TRUST_VARIABLES
        .map(|name| shell_assignment(name, &path))
        .concat())
}
