//! Secrets that the sandbox uses and never holds.
//!
//! [`Credentials`] is everything that was read at one moment: the providers, their secrets and the routes of
//! inference.local. It never changes. For each request it gives a [`CredentialScope`], which swaps placeholders for the secrets
//! that are bound there, signs, and knows what a [`Redactor`] must take out of the reply. [`TokenCache`] fetches and keeps
//! what expires, and lives as long as the process.

mod base_url;
mod escape;
mod fault;
mod inference;
mod loan;
mod placeholder;
mod profiles;
mod provider;
mod scrub;
mod secret;
mod selection;
mod set;
mod sigv4;
mod source;
mod swap;
#[cfg(test)]
mod tests;
mod tokens;

pub use fault::{CredentialError, SetupError};
pub use inference::{INFERENCE_HOST, InferenceCall, InferenceConfig, InferenceError, is_inference};
pub use loan::CredentialScope;
pub use placeholder::is_marked as holds_placeholder;
pub use provider::ProviderConfig;
pub use scrub::{FrameRedactor, Redactor};
pub use set::{CredentialInputs, CredentialReload, Credentials};
pub use sigv4::{Signer, SigningError};
pub use source::{CommandOutputs, FileCheck, read_secret_file};
pub use tokens::{TokenCache, TokenError};
use weir_limits::lock;
