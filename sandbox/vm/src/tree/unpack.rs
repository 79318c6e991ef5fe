//! The guest's end of the copy in. The sender is the host, and nothing of the user's runs yet.

use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::{PermissionsExt, lchown, symlink};
use std::path::Path;

use weir_limits::Limits;

use super::{Change, TreeEntry, TreeReader, join_relative};

/// Makes the tree at `root`, over whatever the image has there, for the user and group in `owner`.
pub(crate) fn unpack(root: &Path, from: impl Read, owner: (u32, u32), limits: &Limits) -> io::Result<()> {
    let mut reader = TreeReader::new(from, 0, limits);
    let mut directories = Vec::new();
    while let Some(TreeEntry { path, change }) = reader.next_entry()? {
        let path = join_relative(root, path.as_ref());
        let mut make = || {
            let is_directory = matches!(change, Change::Directory { .. });
            match path.symlink_metadata() {
                Ok(found) if found.is_dir() && is_directory => {}
                Ok(found) if found.is_dir() => fs::remove_dir_all(&path)?,
                Ok(_) => fs::remove_file(&path)?,
                Err(_) => {}
            }
            match &change {
                Change::Removed => return Ok(()),
                Change::Directory { mode } => {
                    fs::create_dir_all(&path)?;
                    directories.push((path.clone(), *mode));
                }
                Change::Link { target } => symlink(target, &path)?,
                Change::File { mode, .. } => {
                    let file = File::create_new(&path)?;
                    reader.read_file(&change, &file)?;
                    file.set_permissions(Permissions::from_mode(*mode))?;
                }
            }
            lchown(&path, Some(owner.0), Some(owner.1))
        };
        make().map_err(|error| io::Error::new(error.kind(), format!("{path:?}: {error}")))?;
    }
    // This comes last, since a directory's mode may forbid filling it.
    directories.into_iter().rev().try_for_each(|(path, mode)| fs::set_permissions(path, Permissions::from_mode(mode)))
}
