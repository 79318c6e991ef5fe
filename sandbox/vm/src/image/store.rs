//! Opens, lists and removes the named VM images in a state directory.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use super::files::Image;
use crate::error::{ErrorContext, VmError};
use crate::tree::STAT_BLOCK_BYTES;

const MAX_NAME_BYTES: usize = 64;

/// The images in one state directory.
pub struct ImageStore {
    pub(super) directory: PathBuf,
}

/// One line of `weir image ls`.
pub struct ImageSummary {
    /// The image's name.
    pub name: String,
    /// The SHA-256 digest of the image's files, in hex.
    pub digest: String,
    /// The disk space that the image's root file system takes up.
    pub bytes: u64,
}

impl ImageStore {
    /// The name of the image that is used when none is given.
    pub const DEFAULT: &str = "default";

    /// Returns the store in `state_dir`, without touching the disk.
    pub fn new(state_dir: &Path) -> ImageStore {
        ImageStore {
            directory: state_dir.join("images"),
        }
    }

    /// Opens the image with this name.
    pub fn open(&self, name: &str) -> Result<Image, VmError> {
        Image::open(&self.image_path(name)?)?.ok_or_else(|| VmError::UnknownImage(name.into()))
    }

    /// Lists the usable images, sorted by name.
    pub fn list(&self) -> Vec<ImageSummary> {
        let Ok(entries) = fs::read_dir(&self.directory) else {
            return Vec::new();
        };
        let mut summaries = Vec::new();
        for name in entries
            .flatten()
            .filter_map(|entry| entry.file_name().into_string().ok())
        {
            let Ok(image) = self.open(&name) else {
                continue;
            };
            let bytes = image
                .root
                .metadata()
                .map_or(0, |metadata| metadata.blocks() * STAT_BLOCK_BYTES);
            summaries.push(ImageSummary {
                name,
                digest: image.digest,
                bytes,
            });
        }
        summaries.sort_by(|a, b| a.name.cmp(&b.name));
        summaries
    }

    /// Removes an image. Sandboxes that were created from it keep their own links to its files.
    pub fn remove(&self, name: &str) -> Result<(), VmError> {
        let path = self.image_path(name)?;
        match fs::remove_dir_all(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                Err(VmError::UnknownImage(name.into()))
            }
            removed => removed.context_at("remove", &path),
        }
    }

    /// Validates an image's name, and returns the path of its directory.
    pub(super) fn image_path(&self, name: &str) -> Result<PathBuf, VmError> {
        let is_valid = name.len() <= MAX_NAME_BYTES
            && name.starts_with(|first: char| first.is_ascii_alphabetic())
            && name
                .bytes()
                .all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte));
        if is_valid {
            Ok(self.directory.join(name))
        } else {
            Err(VmError::InvalidImageName(name.into()))
        }
    }
}
