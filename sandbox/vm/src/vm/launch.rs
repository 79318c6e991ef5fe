//! Brings a guest to the point where it is loaded and paused, by booting it or by restoring its
//! snapshot.

use std::os::unix::net::UnixStream;

use weir_limits::Limits;
use weir_limits::backend::PROCESSES;

use crate::account::GuestAccount;
use crate::error::{ErrorContext, VmError};
use crate::initramfs::Initramfs;
use crate::qemu::{InitialMemory, MEBIBYTE, Monitor, QemuCommand, QemuProcess, SpawnedQemu};
use crate::snapshot::{Snapshot, SnapshotStore};

/// The messages with which QEMU blames the snapshot itself, as opposed to a lack of memory or a
/// signal.
const SNAPSHOT_REJECTIONS: [&str; 2] = ["load of migration failed", "unsupported machine type"];

/// The memory that the guest's kernel needs before it unpacks the initramfs.
const KERNEL_MEBIBYTES: u64 = 96;

/// Tells whether a guest started with its memory.
#[derive(Debug)]
pub enum VmStart {
    /// The guest was restored from its snapshot.
    Resumed {
        /// The state that was given to [`Vm::suspend`](crate::Vm::suspend) to store with the
        /// guest's memory.
        supervisor_state: String,
    },
    /// The guest booted, and has only its files.
    Cold {
        /// Why the guest's snapshot could not be used, if it had one.
        snapshot_problem: Option<String>,
    },
}

/// A guest that is loaded into QEMU and has not run yet.
pub(super) struct PausedGuest {
    pub(super) qemu: QemuProcess,
    pub(super) monitor: Monitor,
    pub(super) port: UnixStream,
    pub(super) start: VmStart,
}

/// Restores the guest if `snapshots` has a valid snapshot, and boots it otherwise.
pub(super) fn restore_or_boot(
    command: &QemuCommand<'_>,
    snapshots: Option<&SnapshotStore>,
    account: &GuestAccount,
    limits: &Limits,
) -> Result<PausedGuest, VmError> {
    let snapshot_problem = match snapshots.map_or(Ok(None), SnapshotStore::open) {
        Ok(None) => None,
        Ok(Some(snapshot)) => match restore(command, snapshot, limits) {
            Ok(guest) => return Ok(guest),
            Err(error) if is_snapshot_rejection(&error) => Some(error.to_string()),
            // Any other failure may be temporary, so the snapshot is kept for another try.
            Err(error) => return Err(error),
        },
        Err(unusable) => Some(unusable.to_string()),
    };

    // A guest that cannot be suspended is that of a `weir run`, whose files `weir recover` may
    // need.
    let is_recoverable = snapshots.is_none();
    let max_processes = limits.get(PROCESSES);
    let initramfs = Initramfs::build(
        &command.image.modules,
        account,
        max_processes,
        is_recoverable,
    )
    .context("make the initramfs")?;
    check_initramfs_fits(&initramfs, command.hardware.mebibytes)?;

    let SpawnedQemu {
        process: qemu,
        monitor_socket,
        port,
    } = command.spawn(InitialMemory::Boot(&initramfs), limits)?;
    let monitor = Monitor::connect(monitor_socket, limits)
        .context("start QEMU")
        .map_err(|error| qemu.kill_and_diagnose(error))?;
    Ok(PausedGuest {
        qemu,
        monitor,
        port,
        start: VmStart::Cold { snapshot_problem },
    })
}

/// Checks that the guest has the memory to unpack its initramfs, which is large in a debug build.
fn check_initramfs_fits(initramfs: &Initramfs, guest_mebibytes: u64) -> Result<(), VmError> {
    let archive_mebibytes = initramfs
        .file
        .metadata()
        .context("make the initramfs")?
        .len()
        / MEBIBYTE;
    // The archive counts three times: once for itself, and twice because the kernel unpacks it into
    // only half of the memory that remains.
    let needed_mebibytes = KERNEL_MEBIBYTES + 3 * archive_mebibytes;
    if guest_mebibytes < needed_mebibytes {
        return Err(VmError::TooLittleMemory(needed_mebibytes));
    }
    Ok(())
}

fn restore(
    command: &QemuCommand<'_>,
    snapshot: Snapshot,
    limits: &Limits,
) -> Result<PausedGuest, VmError> {
    let Snapshot { header, memory } = snapshot;
    let initial_memory = InitialMemory::Restore {
        machine_type: &header.machine_type,
    };
    let SpawnedQemu {
        process: qemu,
        monitor_socket,
        port,
    } = command.spawn(initial_memory, limits)?;

    let loaded = Monitor::connect(monitor_socket, limits).and_then(|mut monitor| {
        monitor.load_memory(memory)?;
        Ok(monitor)
    });
    let monitor = loaded
        .context("load the snapshot")
        .map_err(|error| qemu.kill_and_diagnose(error))?;
    Ok(PausedGuest {
        qemu,
        monitor,
        port,
        start: VmStart::Resumed {
            supervisor_state: header.supervisor_state,
        },
    })
}

/// Returns whether the error shows that QEMU will never accept the snapshot.
fn is_snapshot_rejection(error: &VmError) -> bool {
    let VmError::Console { console, .. } = error else {
        return false;
    };
    SNAPSHOT_REJECTIONS
        .iter()
        .any(|message| console.contains(message))
}
