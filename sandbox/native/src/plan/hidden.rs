//! Keeping secrets and the audit log from a sandbox, even after their files have been replaced.

use std::path::{Path, PathBuf};

use super::layout::Layout;
use super::paths::Resolved;
use crate::error::Error;

/// Hides a secret's file, or refuses it if it cannot stay hidden.
///
/// A mount on the file would go as soon as a new secret is renamed over it. So a read-only directory is rebuilt in
/// memory without the file. That cannot be done to a directory that the sandbox writes.
pub(super) fn hide_secret(layout: &mut Layout, file: &Path) -> Result<(), Error> {
    let found = Resolved::new(file);
    if found.exists && !found.path.is_file() {
        layout.mask(&found.path, found.path.is_dir());
        return Ok(());
    }
    let way: Vec<&PathBuf> = found.links.iter().map(|(link, _)| link).chain([&found.path]).collect();
    if let Some(directory) = way.iter().find_map(|step| layout.writable_holder(step)) {
        return Err(Error::ExposedSecret { file: file.into(), directory });
    }
    layout.leave_out(&found.path);
    // Kubernetes rotates a secret by making a new directory beside a link, and pointing the link there.
    for (link, _) in &found.links {
        layout.fix_entries(link.parent().unwrap_or(link));
    }
    Ok(())
}

/// Makes the audit log read-only. If the sandbox can write beside it, this returns the hidden directory that rotated
/// files are to go in, which must be made before the sandbox starts.
pub(super) fn protect_log(layout: &mut Layout, log: &Path) -> Result<Option<PathBuf>, Error> {
    let found = Resolved::new(log);
    let mut rotated = found.path.clone().into_os_string();
    rotated.push(".d");
    let rotated = Resolved::new(Path::new(&rotated));
    // A cloned repository could aim such a link at a file of the user's.
    if let Some((link, _)) = found.links.iter().chain(&rotated.links).find(|(link, _)| layout.is_writable(link)) {
        return Err(Error::SwappableDirectory { link: link.clone(), file: log.into() });
    }
    if layout.writable_holder(&found.path).is_none() || (found.exists && !found.path.is_file()) {
        return Ok(None);
    }
    layout.freeze(&found.path);
    layout.empty(&rotated.path);
    Ok(Some(rotated.path))
}
