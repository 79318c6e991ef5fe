//! This module defines the entries of a mount table, which describes a sandbox's file tree. Init,
//! the sandbox's first process, creates the mounts.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

/// What the sandbox may do with a host path.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Access {
    /// The sandbox may only read it.
    Read,
    /// The sandbox may read and write it.
    Write,
}

/// What appears at a path inside the sandbox.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum MountSource {
    /// A file or directory tree of the host.
    Host {
        /// The path on the host.
        #[serde(with = "weir_sys::serde_path")]
        path: PathBuf,
        /// What the sandbox may do with it.
        access: Access,
        /// Whether a sandbox that root starts has the rights of the path's owner there.
        as_owner: bool,
    },
    /// An empty directory in memory.
    Tmpfs {
        /// Whether the sandbox may write to it.
        writable: bool,
    },
    /// A read-only file with this content.
    File(#[serde(with = "weir_sys::serde_path")] Vec<u8>),
    /// An unreadable file or directory that hides what the host has at the path.
    Mask {
        /// Whether the hidden path is a directory.
        directory: bool,
    },
    /// A symbolic link with this target.
    Symlink(#[serde(with = "weir_sys::serde_path")] PathBuf),
    /// A symbolic link with this target, mounted over a file of the host.
    SymlinkOverlay(#[serde(with = "weir_sys::serde_path")] PathBuf),
    /// The sandbox's bundle of trusted certificates.
    TrustBundle,
    /// The sandbox's own `/proc`.
    Proc,
    /// The sandbox's own `/dev/pts`.
    Devpts,
}

impl MountSource {
    /// Returns a [`MountSource::Host`].
    pub(crate) fn host(path: &Path, access: Access, as_owner: bool) -> MountSource {
        MountSource::Host {
            path: path.into(),
            access,
            as_owner,
        }
    }

    /// Returns a host path that the sandbox may write to, with its owner's rights.
    pub(crate) fn writable_as_owner(path: &Path) -> MountSource {
        MountSource::Host {
            path: path.into(),
            access: Access::Write,
            as_owner: true,
        }
    }
}

/// One entry of the mount table, as init gets it.
#[derive(Serialize, Deserialize)]
pub struct Mount {
    /// The path inside the sandbox.
    #[serde(with = "weir_sys::serde_path")]
    pub target: PathBuf,
    /// What appears there.
    pub source: MountSource,
    /// Whether init creates the mount point. It never does so in one of the user's own directories.
    pub(crate) create: bool,
    /// Whether the supervisor opens the tree and sends it to init, as it does for an idmapped
    /// mount.
    pub(crate) is_sent_by_supervisor: bool,
}
