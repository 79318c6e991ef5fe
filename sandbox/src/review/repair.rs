//! Changing git's files on the host. A sandbox has had its way with the directories around them, so no link is
//! followed and nothing is written over.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, lchown, symlink};
use std::path::{Path, PathBuf};

use super::survey::{ASIDE, Found};

/// Renames a file to something that git ignores, and gives the new path.
pub(super) fn set_aside(path: &Path) -> io::Result<PathBuf> {
    let parent = path.parent().ok_or(io::ErrorKind::InvalidInput)?;
    let mode = parent.metadata()?.mode();
    if mode & 0o700 != 0o700 {
        fs::set_permissions(parent, Permissions::from_mode(mode | 0o700))?;
    }
    let mut aside = with_suffix(path, ASIDE);
    if aside.symlink_metadata().is_ok() {
        aside = with_suffix(&aside, &format!("-{:08x}", fastrand::u32(..)));
    }
    fs::rename(path, &aside).map(|()| aside)
}

/// Makes a file or a link like `model`, with this text, for the owner of its directory.
pub(super) fn create(path: &Path, model: &Found, text: &[u8]) -> io::Result<()> {
    if model.is_link() {
        symlink(OsStr::from_bytes(text), path)?;
    } else {
        let mut file = File::options().write(true).create_new(true).mode(0o600).open(path)?;
        file.write_all(text)?;
        file.set_permissions(Permissions::from_mode(model.mode & 0o777))?;
    }
    if rustix::process::geteuid().is_root() {
        let parent = path.parent().ok_or(io::ErrorKind::InvalidInput)?.metadata()?;
        lchown(path, Some(parent.uid()), Some(parent.gid()))?;
    }
    Ok(())
}

/// Edits a configuration file under git's own lock, which holds the new text until the file does.
///
/// It keeps its inode, as a rename would take away the mount that covers it in every other running sandbox.
pub(super) fn edit(path: &Path, change: impl FnOnce() -> io::Result<Vec<u8>>) -> io::Result<()> {
    let lock_path = with_suffix(path, ".lock");
    let lock = File::options().write(true).create_new(true).mode(0o600).open(&lock_path);
    let mut lock = lock.map_err(|error| io::Error::new(error.kind(), format!("{}: {error}", lock_path.display())))?;
    let edited = change().and_then(|text| {
        lock.write_all(&text)?;
        let mut file = File::options().write(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(path)?;
        file.write_all(&text)?;
        file.set_len(text.len() as u64)
    });
    edited.and(fs::remove_file(&lock_path))
}

fn with_suffix(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}
