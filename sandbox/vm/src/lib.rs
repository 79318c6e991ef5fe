//! The VM backend: a guest with its own kernel under QEMU, and no network device.
//!
//! [`Vm::start`] boots an [`Image`] or restores a snapshot. The guest's first process is this same binary, carried in
//! the `initramfs` and entered at [`guest::enter_if_guest`]. Everything between the two crosses the `channel`:
//! calls from the host, and the guest's connections, each as an [`GuestConnection`]. `docs/vm.md` says what holds.

mod channel;
mod confine;
mod copy_back;
mod disk;
mod error;
#[doc(hidden)]
pub mod fuzzing;
pub mod guest;
mod image;
mod initramfs;
mod machine;
mod message;
mod patient;
mod qemu;
mod qmp;
mod runs;
mod share;
mod snapshot;
mod tools;
mod tree;

use weir_limits::lock;

pub use self::channel::{ChannelStream, ProtocolError};
pub use self::copy_back::{Conflict, ConflictReport};
pub use self::error::VmError;
pub use self::image::{Image, ImageSource, ImageStore, ImageSummary};
pub use self::machine::{Vm, VmStart, VmStorage};
pub use self::message::{GuestAccount, GuestCaller, GuestConnection, GuestListener, GuestProcess};
pub use self::qemu::check_support;
pub use self::runs::{RunStore, UnfinishedRun, VmRun};
pub use self::share::{CopyIn, CopyPlan};
