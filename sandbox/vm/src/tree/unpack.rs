//! Creates, in a guest, the copy of one of the host's directory trees, from a stream of its
//! entries.
//!
//! The sender is the host, and none of the user's programs is running yet, so this code need not
//! guard against symbolic links as the host's code does.

use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::{PermissionsExt, lchown, symlink};
use std::path::Path;

use weir_limits::Limits;

use super::paths::{join_relative, with_path};
use super::stream::{Change, TreeEntry, TreeReader};
use crate::account::Owner;

/// Creates the tree at `root` for `owner`, replacing whatever the image has at the same paths.
pub(crate) fn unpack(
    root: &Path,
    stream: impl Read,
    owner: Owner,
    limits: &Limits,
) -> io::Result<()> {
    let original_entries = 0;
    let mut reader = TreeReader::new(stream, original_entries, limits);
    let mut directory_modes = Vec::new();
    while let Some(TreeEntry { path, change }) = reader.next_entry()? {
        let path = join_relative(root, path.as_ref());
        create_entry(&path, &change, &mut reader, owner).map_err(with_path(&path))?;
        if let Change::Directory { mode } = change {
            directory_modes.push((path, mode));
        }
    }

    // Directories get their modes last, innermost first, because a mode may forbid filling the
    // directory.
    for (path, mode) in directory_modes.into_iter().rev() {
        fs::set_permissions(path, Permissions::from_mode(mode))?;
    }
    Ok(())
}

fn create_entry(
    path: &Path,
    change: &Change,
    reader: &mut TreeReader<'_, impl Read>,
    owner: Owner,
) -> io::Result<()> {
    match path.symlink_metadata() {
        Ok(existing) if existing.is_dir() && matches!(change, Change::Directory { .. }) => {}
        Ok(existing) if existing.is_dir() => fs::remove_dir_all(path)?,
        Ok(_) => fs::remove_file(path)?,
        Err(_) => {}
    }
    match change {
        Change::Removed => return Ok(()),
        Change::Directory { .. } => fs::create_dir_all(path)?,
        Change::Link { target } => symlink(target, path)?,
        Change::File { mode, .. } => {
            let file = File::create_new(path)?;
            reader.read_file(change, &file)?;
            file.set_permissions(Permissions::from_mode(*mode))?;
        }
    }
    lchown(path, Some(owner.uid), Some(owner.gid))
}
