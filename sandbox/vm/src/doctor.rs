//! The VM backend's line in `weir doctor`.

use weir_native::{CheckStatus, DoctorCheck};

use crate::error::VmError;
use crate::image::ImageStore;
use crate::qemu::kvm_unavailable_reason;
use crate::tools::{MKE2FS, QEMU};

const LIMITS_NOTE: &str = "with exact ceilings on memory, processors, processes and disk";

/// Checks whether a VM can start on this machine, and whether it would use KVM.
pub fn check_support(images: &ImageStore) -> DoctorCheck {
    let (status, detail) = if let Err(error) = check_prerequisites(images) {
        (
            CheckStatus::Limited,
            format!("`--backend vm` cannot be used yet: {error}"),
        )
    } else if let Some(reason) = kvm_unavailable_reason() {
        (
            CheckStatus::Limited,
            format!("QEMU would run in slow software emulation ({reason}), {LIMITS_NOTE}"),
        )
    } else {
        (
            CheckStatus::Passed,
            format!("QEMU would use KVM, {LIMITS_NOTE}"),
        )
    };
    DoctorCheck {
        name: "vm",
        status,
        detail,
    }
}

fn check_prerequisites(images: &ImageStore) -> Result<(), VmError> {
    QEMU.find()?;
    MKE2FS.find()?;
    images.open(ImageStore::DEFAULT)?;
    Ok(())
}
