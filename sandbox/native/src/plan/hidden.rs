//! Keeping secrets and the audit log from a sandbox, even after their files have been replaced.

use std::path::{Path, PathBuf};

use super::layout::MountTable;
use super::paths::ResolvedPath;
use crate::error::Error;

/// Hides a secret's file, or refuses it if it cannot stay hidden.
///
/// A mount on the file would go as soon as a new secret is renamed over it. So a read-only directory is rebuilt in
/// memory without the file. That cannot be done to a directory that the sandbox writes.
pub(super) fn hide_secret(layout: &mut MountTable, file: &Path) -> Result<(), Error> {
    let resolved = ResolvedPath::new(file);
    if resolved.exists && !resolved.path.is_file() {
        layout.mask(&resolved.path, resolved.path.is_dir());
        return Ok(());
    }
    let hops: Vec<&PathBuf> = resolved.links.iter().map(|(link, _)| link).chain([&resolved.path]).collect();
    if let Some(directory) = hops.iter().find_map(|step| layout.writable_source(step)) {
        return Err(Error::ExposedSecret { file: file.into(), directory });
    }
    layout.hide_file(&resolved.path);
    // Kubernetes rotates a secret by making a new directory beside a link, and pointing the link there.
    for (link, _) in &resolved.links {
        layout.snapshot_entries(link.parent().unwrap_or(link));
    }
    Ok(())
}

/// Makes the audit log read-only. If the sandbox can write beside it, this returns the hidden directory that rotated
/// files are to go in, which must be made before the sandbox starts.
pub(super) fn protect_log(layout: &mut MountTable, log: &Path) -> Result<Option<PathBuf>, Error> {
    let resolved = ResolvedPath::new(log);
    let mut rotated = resolved.path.clone().into_os_string();
    rotated.push(".d");
    let rotated = ResolvedPath::new(Path::new(&rotated));
    // A cloned repository could aim such a link at a file of the user's.
    if let Some((link, _)) = resolved.links.iter().chain(&rotated.links).find(|(link, _)| layout.is_writable(link)) {
        return Err(Error::ReplaceableDirectory { link: link.clone(), file: log.into() });
    }
    if layout.writable_source(&resolved.path).is_none() || (resolved.exists && !resolved.path.is_file()) {
        return Ok(None);
    }
    layout.make_read_only(&resolved.path);
    layout.show_as_empty(&rotated.path);
    Ok(Some(rotated.path))
}
