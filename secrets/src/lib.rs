//! Reads a secret from its source: an environment variable, a file or a command.
//!
//! Every secret that the operator file (weir's TOML configuration) names is a [`SecretSource`],
//! whether it belongs to a provider, an inference route, a model or a tool server. Reading one is
//! bounded in size and time. The result is a [`SecretString`], which is trimmed, is never empty and
//! is wiped when it is dropped. An error never contains what was read.

mod command;
mod read;
mod source;

pub use command::HostCommand;
pub use read::{SecretReadError, read_command_output, read_file, read_variable};
pub use secrecy::{ExposeSecret, SecretString};
pub use source::SecretSource;
