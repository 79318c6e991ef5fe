//! Atomic replacement of a file.

use std::fs::{File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

/// Gives `path` this content and exactly this mode, or leaves it as it was.
///
/// The content is written to a new file in the same directory, synced, and renamed over `path`. A symbolic link at
/// `path` is itself replaced, so a caller that means the link's target resolves the path first.
pub fn replace(path: impl AsRef<Path>, content: impl AsRef<[u8]>, mode: u32) -> io::Result<()> {
    let path = path.as_ref();
    let directory = path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let mut staged = tempfile::Builder::new().prefix(".weir-").tempfile_in(directory)?;
    staged.as_file_mut().write_all(content.as_ref())?;
    staged.as_file().set_permissions(Permissions::from_mode(mode))?;
    staged.as_file().sync_all()?;
    staged.persist(path)?;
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
