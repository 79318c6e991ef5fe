//! Policy files compiled into a matcher: facts in, a decision and its source line out.
//!
//! [`Policy::parse`] reads a file. [`Policy::connect`] judges a destination and its caller, and gives the [`Grant`]
//! that judges each request on that connection, by its head and then, under an [`BodyInspection`], by its body.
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

pub use allow::{AllowFlag, AllowFlagError};
pub use binaries::Caller;
pub use decision::{Decision, Denial, DenyReason, RuleSource, Verdict};
pub use diagnostic::Diagnostic;
pub use encoding::decode_text;
pub use endpoint::SigningMode;
pub use glob::escape_glob;
pub use grant::{ConnectionMode, Grant};
pub use hosts::HostPatternError;
pub use inspection::{BodyDecision, BodyInspection};
pub use listing::HostCoverage;
pub use load::{FilesystemSection, MiddlewareConfig};
pub use opening::hosts_overlap;
pub use policy::Policy;
pub use profile::{
    AgentSpec, AuthStyle, Binding, CredentialSpec, PROVIDER_ENTRY_PREFIX, Profile, RefreshSpec, TokenAudience,
    TokenGrant,
};
pub use push::PushRules;
pub use rule::WEBSOCKET_TEXT;
pub use schema::{limits_schema, policy_schema};
pub use secrets::{CredentialRules, SigningRules, mask_keys};
pub use websocket::MessageRules;
