//! A guest's virtual hardware, and the check for whether KVM is usable.

use std::env;
use std::fs::{self, File};

use serde::{Deserialize, Serialize};
use weir_limits::Limits;
use weir_limits::backend::{CPUS, MEMORY};

use crate::error::VmError;

pub(super) const KVM_DEVICE: &str = "/dev/kvm";

pub(crate) const MEBIBYTE: u64 = 1 << 20;

/// The memory needed for the kernel, for two copies of the initramfs while it is unpacked, and for
/// an interpreter.
const MIN_MEBIBYTES: u64 = 256;

/// The size of a VM and its accelerator. It is stored in a snapshot's header.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct Hardware {
    pub(crate) mebibytes: u64,
    pub(crate) cpus: u64,
    pub(crate) kvm: bool,
}

impl Hardware {
    /// Sizes a VM by `resources.memory` and `resources.cpus`.
    pub(crate) fn new(limits: &Limits) -> Result<Hardware, VmError> {
        let mebibytes = limits.get(MEMORY) / MEBIBYTE;
        if mebibytes < MIN_MEBIBYTES {
            return Err(VmError::TooLittleMemory(MIN_MEBIBYTES));
        }
        Ok(Hardware {
            mebibytes,
            cpus: limits.get(CPUS),
            kvm: kvm_unavailable_reason().is_none(),
        })
    }
}

/// Returns why KVM cannot be used, or `None` if it can.
pub(crate) fn kvm_unavailable_reason() -> Option<String> {
    if env::var_os("WEIR_NO_KVM").is_some_and(|value| !value.is_empty()) {
        return Some("WEIR_NO_KVM is set".into());
    }
    if let Err(error) = File::options().read(true).write(true).open(KVM_DEVICE) {
        return Some(format!("{KVM_DEVICE}: {error}"));
    }
    // A KVM without hardware virtualization opens like any other, and then hangs an ordinary guest
    // kernel.
    let cpuinfo = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    if !cpuinfo
        .split_whitespace()
        .any(|flag| flag == "vmx" || flag == "svm")
    {
        return Some("the processor offers neither VT-x nor AMD-V".into());
    }
    None
}
