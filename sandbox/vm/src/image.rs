//! The images that guests start from. No file of one changes once it has its name.
//!
//! ```text
//! STATE/images/NAME/
//!     image.json      the version of this layout, and the digest of the other three
//!     root.ext4       the root file system
//!     kernel
//!     modules.cpio    the kernel's part of the initramfs
//! ```

mod make;

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Mode, OFlags};
use serde::{Deserialize, Serialize};
use weir_limits::vm::MESSAGE_BYTES;

pub use self::make::ImageSource;
use super::error::{StepContext, VmError};

const FORMAT: u32 = 1;
const RECORD: &str = "image.json";
const ROOT: &str = "root.ext4";
const KERNEL: &str = "kernel";
const MODULES: &str = "modules.cpio";

/// The images of one state directory.
pub struct ImageStore(PathBuf);

/// An image, open, so that it does not matter what becomes of its name.
pub struct Image {
    directory: File,
    pub(super) digest: String,
    pub(super) root: File,
    pub(super) kernel: File,
    pub(super) modules: File,
}

/// How an image is kept where no hard link to it can be made, as on another file system.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Fallback {
    Copy,
    /// For a guest that is too short-lived to be worth a copy.
    SymbolicLink,
}

/// One line of `weir image ls`.
pub struct ImageSummary {
    /// The image's name.
    pub name: String,
    /// The SHA-256 of its files, in hex.
    pub digest: String,
    /// What its root file system takes on disk.
    pub bytes: u64,
}

#[derive(Serialize, Deserialize)]
struct Record {
    format: u32,
    digest: String,
}

impl ImageStore {
    /// The name of the image that is used when none is given.
    pub const DEFAULT: &str = "default";

    /// Looks at nothing yet.
    pub fn new(state: &Path) -> ImageStore {
        ImageStore(state.join("images"))
    }

    /// The image with this name.
    pub fn open(&self, name: &str) -> Result<Image, VmError> {
        Image::open(&self.path(name)?)?.ok_or_else(|| VmError::UnknownImage(name.into()))
    }

    /// Every image that can be used, by name.
    pub fn list(&self) -> Vec<ImageSummary> {
        let names =
            fs::read_dir(&self.0).into_iter().flatten().flatten().flat_map(|entry| entry.file_name().into_string());
        let mut found: Vec<_> = names.filter_map(|name| Some(self.open(&name).ok()?.summary(name))).collect();
        found.sort_by(|one, other| one.name.cmp(&other.name));
        found
    }

    /// Sandboxes that were made from it keep their own links to its files.
    pub fn remove(&self, name: &str) -> Result<(), VmError> {
        let path = self.path(name)?;
        match fs::remove_dir_all(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Err(VmError::UnknownImage(name.into())),
            other => other.step_at("remove", &path),
        }
    }

    fn path(&self, name: &str) -> Result<PathBuf, VmError> {
        let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte));
        let is_name = is_plain && name.len() <= 64 && name.starts_with(|first: char| first.is_ascii_alphabetic());
        if is_name { Ok(self.0.join(name)) } else { Err(VmError::InvalidImageName(name.into())) }
    }
}

impl Image {
    pub(super) fn open(path: &Path) -> Result<Option<Image>, VmError> {
        let directory = match open_directory(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            other => other.step_at("open the image", path)?,
        };
        let file = |name| member(&directory, name).map_err(|_| VmError::ImageFormat(path.into()));
        let (root, kernel, modules) = (file(ROOT)?, file(KERNEL)?, file(MODULES)?);
        match serde_json::from_reader(file(RECORD)?.take(MESSAGE_BYTES.row().default)) {
            Ok(Record { format: FORMAT, digest }) => Ok(Some(Image { directory, digest, root, kernel, modules })),
            _ => Err(VmError::ImageFormat(path.into())),
        }
    }

    /// Gives the image a second name at `path`. An overlay is only good over the very files that it was made over.
    pub(super) fn keep_at(&self, path: &Path, fallback: Fallback) -> io::Result<()> {
        let draft = path.with_extension("new");
        let _ = fs::remove_dir_all(&draft);
        fs::create_dir(&draft)?;
        [RECORD, ROOT, KERNEL, MODULES].into_iter().try_for_each(|name| self.lend(name, &draft, fallback))?;
        File::open(&draft)?.sync_all()?;
        fs::rename(&draft, path)
    }

    /// Links one of its files into `directory`, by a hard link if it can.
    fn lend(&self, name: &str, directory: &Path, fallback: Fallback) -> io::Result<()> {
        if rustix::fs::linkat(&self.directory, name, CWD, directory.join(name), AtFlags::empty()).is_ok() {
            return Ok(());
        }
        if fallback == Fallback::SymbolicLink {
            let image = fs::read_link(format!("/proc/self/fd/{}", self.directory.as_raw_fd()))?;
            return std::os::unix::fs::symlink(image.join(name), directory.join(name));
        }
        let mut copy = File::create(directory.join(name))?;
        io::copy(&mut member(&self.directory, name)?, &mut copy)?;
        copy.sync_all()
    }

    fn summary(self, name: String) -> ImageSummary {
        let blocks = rustix::fs::fstat(&self.root).map_or(0, |found| found.st_blocks.cast_unsigned());
        ImageSummary { name, digest: self.digest, bytes: blocks * 512 }
    }
}

fn open_directory(path: &Path) -> io::Result<File> {
    Ok(rustix::fs::open(path, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?.into())
}

fn member(directory: &File, name: &str) -> io::Result<File> {
    let file = File::from(rustix::fs::openat(directory, name, OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty())?);
    if file.metadata()?.is_file() { Ok(file) } else { Err(io::ErrorKind::InvalidInput.into()) }
}
