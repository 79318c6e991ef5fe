//! Secrets that the sandbox uses and never holds.
//!
//! [`Credentials`] is everything that was read at one moment: the providers, their secrets and the routes of
//! inference.local. It never changes. For each request it gives a [`Loan`], which swaps placeholders for the secrets
//! that are bound there, signs, and knows what a [`Scrub`] must take out of the reply. [`Tokens`] fetches and keeps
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

pub use fault::{Fault, SetupError};
pub use inference::{Call, INFERENCE_HOST, InferenceConfig, InferenceError, is_inference};
pub use loan::Loan;
pub use placeholder::is_marked as holds_placeholder;
pub use provider::ProviderConfig;
pub use scrub::{FrameScrub, Scrub};
pub use set::{Credentials, Reload, Setup};
pub use sigv4::{Signer, SigningError};
pub use source::{CommandOutputs, FileCheck, read_secret_file};
pub use tokens::{TokenError, Tokens};
use weir_limits::lock;
