//! This module keeps secrets and the audit log away from a sandbox, even after their files have
//! been replaced.

use std::path::{Path, PathBuf};

use weir_sys::path::ResolvedPath;

use crate::error::Error;
use crate::mount_table::{MountSource, MountTable};

/// Hides a secret's file, or fails if the file cannot stay hidden.
///
/// A mount on the file would vanish as soon as a new secret is renamed over it. So its directory is
/// rebuilt in memory without the file. That cannot be done to a directory that the sandbox writes
/// to.
pub(super) fn hide_secret(layout: &mut MountTable, file: &Path) -> Result<(), Error> {
    let resolved = ResolvedPath::new(file);
    if resolved.exists && !resolved.path.is_file() {
        layout.mask(
            &resolved.path,
            &MountSource::Mask {
                directory: resolved.path.is_dir(),
            },
        );
        return Ok(());
    }
    if let Some(directory) = resolved.hops().find_map(|hop| layout.writable_source(hop)) {
        return Err(Error::ExposedSecret {
            file: file.into(),
            directory,
        });
    }

    layout.hide_file(&resolved.path);
    // Kubernetes rotates a secret by creating a new directory next to a link, and pointing the link
    // there.
    for link in resolved.link_paths() {
        layout.snapshot_entries(link.parent().unwrap_or(link));
    }
    Ok(())
}

/// Makes the audit log read-only.
///
/// If the sandbox can write next to the log, this returns the hidden directory for rotated files,
/// which must be created before the sandbox starts.
pub(super) fn protect_log(layout: &mut MountTable, log: &Path) -> Result<Option<PathBuf>, Error> {
    let resolved = ResolvedPath::new(log);
    let mut rotated = resolved.path.clone().into_os_string();
    rotated.push(".d");
    let rotated = ResolvedPath::new(Path::new(&rotated));
    // A cloned repository could aim such a link at a file of the user's.
    if let Some(link) = resolved
        .link_paths()
        .chain(rotated.link_paths())
        .find(|link| layout.is_writable(link))
    {
        return Err(Error::ReplaceableDirectory {
            link: link.clone(),
            file: log.into(),
        });
    }

    if layout.writable_source(&resolved.path).is_none()
        || (resolved.exists && !resolved.path.is_file())
    {
        return Ok(None);
    }
    layout.make_read_only(&resolved.path);
    layout.show_as_empty(&rotated.path);
    Ok(Some(rotated.path))
}
