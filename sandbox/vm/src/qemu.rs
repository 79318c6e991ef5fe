//! These modules run QEMU: its virtual `hardware`, its `command` line, the `jail` that confines it,
//! the running `process`, and `qmp`, the protocol that controls it.

mod command;
mod hardware;
mod jail;
mod process;
mod qmp;

pub(crate) use self::command::{InitialMemory, QemuCommand, SpawnedQemu};
pub(crate) use self::hardware::{Hardware, MEBIBYTE, kvm_unavailable_reason};
pub(crate) use self::process::QemuProcess;
pub(crate) use self::qmp::Monitor;
