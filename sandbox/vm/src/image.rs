//! The images that guests boot from. An image's files never change once it has been published under
//! a name.
//!
//! ```text
//! STATE/images/NAME/
//!     image.json      the version of this layout, and the digest of the other three files
//!     root.ext4       the root file system
//!     kernel          the guest's kernel
//!     modules.cpio    the kernel modules, which are the first part of the initramfs
//! ```
//!
//! `files` opens one image, `store` finds images by name, and `build` creates them.

mod build;
mod files;
mod store;

pub use self::build::ImageSource;
pub use self::files::Image;
pub(crate) use self::files::LinkFallback;
pub use self::store::{ImageStore, ImageSummary};
