//! Starts a sandbox and connects it to its supervisor. `weir run` and `weir sandbox` both take this
//! path, for every backend.
//!
//! 1. [`select`] creates the [`Backend`]. Everything that is specific to this machine, such as its
//!    paths, is given to it there.
//! 2. [`Backend::plan`] turns a [`LaunchSpec`], which mentions nothing on the host, into a
//!    [`PlannedSandbox`]. Nothing has changed yet, so `--dry-run` stops here.
//! 3. [`launch`] starts the sandbox, runs the supervisor, and hands the caller a [`ReadySandbox`]
//!    to run.
//!
//! A new backend implements the traits in `interface`, and is added to [`select`].
//!
//! The crate `weir-backend` (`sandbox/api`) is a different thing: it has the API and the control
//! socket through which clients use a long-lived sandbox that this module has started.

mod error;
mod host;
mod interface;
mod launch;
mod native;
mod published;
mod roots;
mod spec;
pub mod vm;

use weir_backend::BackendKind;

pub use self::host::{HostOptions, HostStorage, SharedPaths};
pub use self::interface::{Backend, PlannedSandbox, ReadySandbox, SandboxNetwork, StartedSandbox};
pub use self::launch::launch;
pub use self::published::PublishedPorts;
pub use self::roots::root_certificates_pem;
pub use self::spec::LaunchSpec;

/// Creates the backend of the given kind, for one sandbox on this machine.
pub fn select(kind: BackendKind, host: HostOptions) -> Box<dyn Backend> {
    match kind {
        BackendKind::Native => Box::new(native::NativeBackend::new(host)),
        BackendKind::Vm => Box::new(vm::VmBackend::new(host)),
    }
}
