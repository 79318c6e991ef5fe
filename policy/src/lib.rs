//! Policy files compiled into a matcher: facts in, a decision and its source line out.
//!
//! [`Policy::parse`] reads a file. [`Policy::connect`] judges a destination and its caller, and gives the [`Grant`]
//! that judges each request on that connection, by its head and then, under an [`Inspection`], by its body.
//! Nothing here does I/O or reads a clock.

mod allow;
mod ambiguity;
mod binaries;
mod bundle;
mod decision;
mod diagnostic;
mod encoding;
mod endpoint;
mod glob;
mod grant;
mod hosts;
mod index;
mod inspection;
mod keys;
mod listing;
mod load;
mod messages;
mod opening;
mod path_index;
mod policy;
mod profile;
mod push;
mod rule;
mod schema;
mod secrets;
mod steps;
#[cfg(test)]
mod tests;
mod value;
mod websocket;
mod yaml;

pub use allow::{Allow, AllowError};
pub use binaries::Caller;
pub use decision::{Decision, Denial, Reason, Source, Verdict};
pub use diagnostic::Diagnostic;
pub use encoding::decode;
pub use endpoint::Signing;
pub use glob::escape;
pub use grant::{Grant, Transport};
pub use hosts::PatternError;
pub use inspection::{Inspection, Ruling};
pub use listing::Listing;
pub use load::{Filesystem, MiddlewareConfig};
pub use opening::hosts_overlap;
pub use policy::Policy;
pub use profile::{Agent, Audience, AuthStyle, Binding, CredentialSpec, PROVIDER_ENTRY, Profile, Refresh, TokenGrant};
pub use push::PushRules;
pub use rule::WEBSOCKET_TEXT;
pub use schema::{limits_schema, schema};
pub use secrets::{SecretRules, SigningRules, mask_keys};
pub use websocket::MessageRules;
