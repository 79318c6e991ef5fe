//! The errors that arise in the backends' own code. Callers receive them inside a [`DaemonError`].

use crate::error::{BoxError, DaemonError};

/// A failure to start or finish a sandbox. The `Display` text is written for the user.
#[derive(Debug, thiserror::Error)]
pub(super) enum BackendError {
    /// An image was given for a native `weir run`.
    #[error("--image needs --backend vm")]
    ImageForNativeRun,
    /// An image was given for a long-lived native sandbox.
    #[error("a native sandbox has the host's programs, and no image; use --backend vm")]
    ImageForNativeSandbox,
    /// A VM run failed, and its changes can still be recovered from its disk.
    #[error("{source}\nweir: the VM's disk is kept. {hint}")]
    DiskKept { source: BoxError, hint: String },
    /// The thread that copies a VM's changes back to the host panicked.
    #[error("the copy back ended without a result")]
    CopyBackPanicked,
    #[error("{0} of the sandbox's changes could not be written")]
    ChangesNotWritten(u64),
}

impl From<BackendError> for DaemonError {
    fn from(error: BackendError) -> Self {
        Self::other(error)
    }
}
