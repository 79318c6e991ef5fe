//! What the host and the guest's init must agree on to boot: the layout of the initramfs, and the
//! settings in it.

use std::{fs, io};

use serde::{Deserialize, Serialize};

use crate::account::GuestAccount;

/// The first argument that makes the `weir` binary act as a guest's init.
pub(crate) const INIT_ARGUMENT: &str = "weir-guest-init";

/// The initramfs directory that holds weir's binary and its libraries. It stays at this path once
/// the image is mounted.
pub(crate) const WEIR_DIRECTORY: &str = "/.weir";

/// The file in the initramfs that holds the [`BootConfig`].
pub(crate) const BOOT_CONFIG_FILE: &str = "/.weir/boot.json";

/// The drivers that Debian's cloud kernel does not have built in, in the order in which they must
/// be loaded.
pub(crate) const KERNEL_MODULES: [&str; 10] = [
    "virtio_ring",
    "virtio",
    "virtio_pci_legacy_dev",
    "virtio_pci_modern_dev",
    "virtio_pci",
    "virtio_blk",
    "virtio_console",
    "overlay",
    "inet_diag",
    "tcp_diag",
];

/// The settings that the host passes to the guest's init.
#[derive(Serialize, Deserialize)]
pub(crate) struct BootConfig {
    pub(crate) account: GuestAccount,
    /// The user's limit on processes and threads.
    pub(crate) max_processes: u64,
    /// Whether the host will want the guest's files even if the guest is killed.
    pub(crate) is_recoverable: bool,
    /// The command that runs weir's binary in the guest. For a dynamically linked binary, it starts
    /// with the loader.
    pub(crate) weir_command: Vec<String>,
}

impl BootConfig {
    /// Reads the settings from the initramfs. It works only inside a guest.
    pub(crate) fn read() -> io::Result<BootConfig> {
        Ok(serde_json::from_slice(&fs::read(BOOT_CONFIG_FILE)?)?)
    }
}
