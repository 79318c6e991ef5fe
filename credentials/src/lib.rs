//! Secrets that the sandbox uses and never holds.
//!
//! [`Credentials`] is everything that was read at one moment: the providers, their secrets and the routes of
//! inference.local. It never changes. For each request it gives a [`CredentialScope`], which swaps placeholders for the secrets
//! that are bound there, signs, and knows what a [`Redactor`] must take out of the reply. [`TokenCache`] fetches and keeps
//! what expires, and lives as long as the process.

mod credentials;
mod error;
mod escape;
mod inference;
mod inject;
mod placeholder;
mod provider;
mod redact;
mod secret;
mod sigv4;
mod source;
#[cfg(test)]
mod tests;
mod token;

pub use credentials::{CredentialInputs, CredentialReload, Credentials};
pub use error::{CredentialError, SetupError};
pub use inference::{INFERENCE_HOST, InferenceCall, InferenceConfig, InferenceError, is_inference};
pub use inject::CredentialScope;
pub use placeholder::is_marked as holds_placeholder;
pub use provider::ProviderConfig;
pub use redact::{FrameRedactor, Redactor};
pub use sigv4::{Signer, SigningError};
pub use source::{CommandOutputs, FileCheck, read_secret_file};
pub use token::{TokenCache, TokenError};
use weir_limits::lock;
