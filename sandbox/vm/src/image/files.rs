//! Opens the files of one VM image, links them into a guest's directory, and finalizes newly built
//! ones.

use std::fs::{self, File, Permissions};
use std::io::{self, BufRead, BufReader, Read};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use aws_lc_rs::digest::{self, SHA256};
use rustix::fs::{AtFlags, CWD, Mode, OFlags};
use serde::{Deserialize, Serialize};
use weir_limits::vm::MESSAGE_BYTES;

use crate::error::{ErrorContext, VmError};

const IMAGE_FORMAT: u32 = 1;
const RECORD_FILE: &str = "image.json";
pub(super) const ROOT_FILE: &str = "root.ext4";
pub(super) const KERNEL_FILE: &str = "kernel";
pub(super) const MODULES_FILE: &str = "modules.cpio";
/// The files that the digest covers, in the order in which it covers them.
const CONTENT_FILES: [&str; 3] = [ROOT_FILE, KERNEL_FILE, MODULES_FILE];

const HASH_BUFFER_BYTES: usize = 256 * 1024;

/// An image whose files are open, so that it stays usable if its name is removed or reused.
pub struct Image {
    directory: File,
    pub(crate) digest: String,
    pub(crate) root: File,
    pub(crate) kernel: File,
    pub(crate) modules: File,
}

/// Selects what to do when an image's file cannot be hard-linked, for example across file systems.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum LinkFallback {
    Copy,
    /// Creates a symbolic link, for a guest that is too short-lived to be worth a copy.
    SymbolicLink,
}

/// The contents of `image.json`.
#[derive(Serialize, Deserialize)]
struct ImageRecord {
    format: u32,
    digest: String,
}

impl Image {
    /// Opens the image in the directory `path`, or returns `None` if there is no such directory.
    pub(crate) fn open(path: &Path) -> Result<Option<Image>, VmError> {
        let directory =
            match rustix::fs::open(path, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty()) {
                Err(rustix::io::Errno::NOENT) => return Ok(None),
                opened => File::from(opened.context_at("open the image", path)?),
            };

        let open_file = |name| {
            open_regular_file(&directory, name).map_err(|_| VmError::ImageFormat(path.into()))
        };
        let root = open_file(ROOT_FILE)?;
        let kernel = open_file(KERNEL_FILE)?;
        let modules = open_file(MODULES_FILE)?;
        match serde_json::from_reader(open_file(RECORD_FILE)?.take(MESSAGE_BYTES.row().default)) {
            Ok(ImageRecord {
                format: IMAGE_FORMAT,
                digest,
            }) => Ok(Some(Image {
                directory,
                digest,
                root,
                kernel,
                modules,
            })),
            _ => Err(VmError::ImageFormat(path.into())),
        }
    }

    /// Creates a directory at `path` with links to the image's files, so that rebuilding or
    /// removing the image does not affect it.
    ///
    /// A guest needs this because an overlay is valid only over the very files that it was created
    /// over.
    pub(crate) fn link_files_at(&self, path: &Path, fallback: LinkFallback) -> io::Result<()> {
        let temporary = path.with_extension("new");
        let _ = fs::remove_dir_all(&temporary);
        fs::create_dir(&temporary)?;
        for name in [RECORD_FILE, ROOT_FILE, KERNEL_FILE, MODULES_FILE] {
            self.link_file(name, &temporary, fallback)?;
        }
        File::open(&temporary)?.sync_all()?;
        fs::rename(&temporary, path)
    }

    /// Hard-links the image's file `name` into `directory`, or uses `fallback` if that fails.
    pub(super) fn link_file(
        &self,
        name: &str,
        directory: &Path,
        fallback: LinkFallback,
    ) -> io::Result<()> {
        let destination = directory.join(name);
        if rustix::fs::linkat(&self.directory, name, CWD, &destination, AtFlags::empty()).is_ok() {
            return Ok(());
        }
        match fallback {
            LinkFallback::SymbolicLink => {
                let image_path =
                    fs::read_link(format!("/proc/self/fd/{}", self.directory.as_raw_fd()))?;
                symlink(image_path.join(name), destination)
            }
            LinkFallback::Copy => {
                let mut copy = File::create(destination)?;
                io::copy(&mut open_regular_file(&self.directory, name)?, &mut copy)?;
                copy.sync_all()
            }
        }
    }
}

/// Completes a newly built image in `directory`: makes its files read-only, writes its record, and
/// syncs everything.
pub(super) fn finalize(directory: &Path) -> io::Result<()> {
    let digest = compute_digest(directory)?;
    for name in CONTENT_FILES {
        let file = File::open(directory.join(name))?;
        file.set_permissions(Permissions::from_mode(0o444))?;
        file.sync_all()?;
    }
    let record = File::create(directory.join(RECORD_FILE))?;
    serde_json::to_writer(
        &record,
        &ImageRecord {
            format: IMAGE_FORMAT,
            digest,
        },
    )?;
    record.sync_all()?;
    File::open(directory)?.sync_all()
}

/// Computes an image's digest, which is what `sha256sum root.ext4 kernel modules.cpio | sha256sum`
/// prints.
fn compute_digest(directory: &Path) -> io::Result<String> {
    let mut checksums = String::new();
    for name in CONTENT_FILES {
        checksums += &format!("{}  {name}\n", hash_file(&directory.join(name))?);
    }
    Ok(weir_text::hex(digest::digest(
        &SHA256,
        checksums.as_bytes(),
    )))
}

fn hash_file(path: &Path) -> io::Result<String> {
    let mut reader = BufReader::with_capacity(HASH_BUFFER_BYTES, File::open(path)?);
    let mut context = digest::Context::new(&SHA256);
    loop {
        let block = reader.fill_buf()?;
        if block.is_empty() {
            return Ok(weir_text::hex(context.finish()));
        }
        context.update(block);
        let length = block.len();
        reader.consume(length);
    }
}

/// Opens a file in `directory`. Anything but a regular file is rejected, and a FIFO does not block
/// the call.
fn open_regular_file(directory: &File, name: &str) -> io::Result<File> {
    let file = File::from(rustix::fs::openat(
        directory,
        name,
        OFlags::NONBLOCK | OFlags::CLOEXEC,
        Mode::empty(),
    )?);
    if file.metadata()?.is_file() {
        Ok(file)
    } else {
        Err(io::ErrorKind::InvalidInput.into())
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    #[test]
    fn the_digest_is_the_one_that_sha256sum_computes() {
        let scratch = tempfile::tempdir().unwrap();
        for name in CONTENT_FILES {
            // Each file is longer than the buffer, since each name has more than four bytes.
            fs::write(
                scratch.path().join(name),
                name.repeat(HASH_BUFFER_BYTES / 4),
            )
            .unwrap();
        }
        let script = "sha256sum root.ext4 kernel modules.cpio | sha256sum";
        let output = Command::new("sh")
            .args(["-c", script])
            .current_dir(scratch.path())
            .output()
            .unwrap();
        let expected = format!("{}  -\n", compute_digest(scratch.path()).unwrap());
        assert_eq!(String::from_utf8(output.stdout).unwrap(), expected);
    }
}
