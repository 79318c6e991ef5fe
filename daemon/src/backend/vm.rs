//! The VM backend, which runs a sandbox as a guest under QEMU. The VM itself is in `weir-vm`.
//!
//! A single `command` works on copies of the host's files, which are copied back when it exits. A
//! `long_lived` guest has its own disk, and is suspended to a snapshot. Both send their connections
//! to the supervisor through `network`.

mod command;
mod copy_back;
mod long_lived;
mod network;
mod recovery;

use weir_vm::ImageStore;

use self::command::PlannedCommand;
use self::long_lived::PlannedLongLived;
pub use self::network::guest_caller_lookup;
pub use self::recovery::{disk_kept_error, recovery_hint, report_conflicts};
use super::host::{HostOptions, HostStorage};
use super::interface::{Backend, PlannedSandbox};
use super::spec::LaunchSpec;
use crate::config::inputs::LoadedConfig;
use crate::error::DaemonError;

/// Starts a sandbox in a VM.
pub(super) struct VmBackend {
    host: HostOptions,
}

impl VmBackend {
    pub(super) fn new(host: HostOptions) -> Self {
        Self { host }
    }
}

impl Backend for VmBackend {
    fn plan(
        self: Box<Self>,
        spec: LaunchSpec,
        loaded: &LoadedConfig,
    ) -> Result<Box<dyn PlannedSandbox>, DaemonError> {
        let image_name = spec
            .image
            .clone()
            .unwrap_or_else(|| ImageStore::DEFAULT.into());
        match self.host.storage {
            HostStorage::LongLived(claim) => {
                Ok(Box::new(PlannedLongLived::new(claim, image_name, spec)?))
            }
            HostStorage::Workdir(_) => {
                let options = self.host.into_plan_options(spec, loaded)?;
                Ok(Box::new(PlannedCommand::new(options, image_name, loaded)?))
            }
        }
    }
}
