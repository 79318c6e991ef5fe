//! Credential injection: secrets that the sandbox can use but never sees.
//!
//! The sandbox is given placeholders. The supervisor replaces them with secrets on the way to the
//! hosts that each secret is bound to, and redacts the secrets from the responses.
//!
//! - [`Credentials`] is an immutable snapshot of the providers, their secrets and the routes of
//!   inference.local.
//! - [`CredentialScope`] is the view of that snapshot for one request. It injects secrets, and
//!   creates the request's [`Signer`] (AWS SigV4) and [`Redactor`].
//! - [`TokenCache`] fetches and caches OAuth tokens, and lives as long as the process.
//! - [`InferenceCall`] rewrites a request to inference.local for the model that serves it.

mod config;
mod credentials;
mod error;
mod escape;
mod host_header;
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

pub use config::{CredentialInputs, FileCheck, InferenceConfig, ProviderConfig};
pub use credentials::{CredentialReload, Credentials};
pub use error::{
    CredentialError, InferenceError, SetupError, SigningError, SourceError, TokenError,
};
pub use inference::{INFERENCE_HOST, InferenceCall, is_inference};
pub use inject::CredentialScope;
pub use placeholder::contains_placeholder;
pub use redact::Redactor;
pub use redact::frames::FrameRedactor;
pub use sigv4::Signer;
pub use source::{CommandOutputs, read_secret_file};
pub use token::TokenCache;
