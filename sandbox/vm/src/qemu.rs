//! Running QEMU: its virtual `hardware`, its `command` line, the `jail` that confines it, the running `process`, and its `qmp` monitor.

mod command;
mod hardware;
mod jail;
mod process;
mod qmp;

pub(crate) use self::command::{InitialMemory, QemuCommand, SpawnedQemu};
pub(crate) use self::hardware::{Hardware, kvm_unavailable_reason};
pub(crate) use self::process::QemuProcess;
pub(crate) use self::qmp::Monitor;
