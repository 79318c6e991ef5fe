//! Where a secret comes from: a variable, a file or a command.
//!
//! Every secret that the operator file names is a [`SecretSource`], whether it is a provider's, a route's, a model's or a
//! tool server's. Reading one is bounded in size and time, gives text that is wiped when it is dropped, and fails with
//! an error that never holds what was read.

mod command;
mod read;
mod source;

pub use command::HostCommand;
pub use read::{SecretReadError, SecretText, read_command_output, read_file, read_variable};
pub use source::SecretSource;
