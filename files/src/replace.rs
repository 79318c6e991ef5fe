//! Replaces a file atomically, so that a reader sees either the old content or the new.

use std::fs::{File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

/// Replaces the file at `path` with one that has `content` and exactly `mode`. If this fails before
/// the rename, the old file is unchanged.
///
/// The content is written to a new file in the same directory, synced, and renamed over `path`. A
/// symbolic link at `path` is itself replaced, so a caller that wants to replace the link's target
/// must resolve the path first.
pub fn replace(path: impl AsRef<Path>, content: impl AsRef<[u8]>, mode: u32) -> io::Result<()> {
    let path = path.as_ref();
    let directory = match path.parent() {
        Some(parent) if !parent.as_os_str().is_empty() => parent,
        _ => Path::new("."),
    };

    let mut temporary = tempfile::Builder::new()
        .prefix(".weir-")
        .tempfile_in(directory)?;
    temporary.as_file_mut().write_all(content.as_ref())?;
    temporary
        .as_file()
        .set_permissions(Permissions::from_mode(mode))?;
    temporary.as_file().sync_all()?;

    temporary.persist(path)?;
    // The rename survives a crash only once the directory has been synced.
    File::open(directory)?.sync_all()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn replacement_is_atomic_and_leaves_no_temporary_file() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("file");
        replace(&path, "old", 0o644).unwrap();
        let old = File::open(&path).unwrap();
        replace(&path, "new", 0o600).unwrap();
        assert_eq!(io::read_to_string(old).unwrap(), "old");
        assert_eq!(std::fs::read(&path).unwrap(), b"new");
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);

        let occupied = directory.path().join("directory");
        std::fs::create_dir(&occupied).unwrap();
        assert!(replace(&occupied, "content", 0o600).is_err());
        assert_eq!(std::fs::read_dir(&directory).unwrap().count(), 2);
    }
}
