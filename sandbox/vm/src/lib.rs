//! The VM backend runs a guest with its own kernel under QEMU, with no network device.
//!
//! [`Vm::start`] boots an [`Image`], or restores a snapshot (`qemu`, `snapshot`). The guest's init
//! is this same binary, which the host packs into an `initramfs` and which enters at
//! [`guest::enter_if_guest`]. All traffic between host and guest crosses one serial port, which
//! `channel` multiplexes into streams. The host opens a stream for each call that it makes
//! (`message`), and the guest opens one for each outbound connection ([`GuestConnection`]).
//!
//! No file system is shared. For `weir run`, a [`CopyPlan`] selects the host's directories,
//! [`CopyIn`] sends copies of them (`tree`), and a [`VmRun`] later applies the guest's changes to
//! the host as a transaction (`copy_back`).
//!
//! The host trusts nothing that the guest sends. `docs/vm.md` describes the guarantees.

mod account;
mod blocking;
mod boot;
mod channel;
mod connection;
mod copy_back;
mod copy_in;
mod copy_plan;
mod disk;
mod doctor;
mod error;
#[doc(hidden)]
pub mod fuzzing;
pub mod guest;
mod image;
mod initramfs;
mod message;
mod qemu;
mod run;
mod run_store;
mod snapshot;
mod tools;
mod tree;
mod vm;

pub use self::account::GuestAccount;
pub use self::channel::{ChannelStream, ProtocolError};
pub use self::connection::{GuestCaller, GuestConnection, GuestListener, GuestProcess};
pub use self::copy_back::{Conflict, ConflictReport};
pub use self::copy_in::CopyIn;
pub use self::copy_plan::CopyPlan;
pub use self::doctor::check_support;
pub use self::error::VmError;
pub use self::image::{Image, ImageSource, ImageStore, ImageSummary};
pub use self::run::VmRun;
pub use self::run_store::{RunStore, UnfinishedRun};
pub use self::vm::{Vm, VmOptions, VmStart, VmStorage};
