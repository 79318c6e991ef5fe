//! Policy files compiled into a matcher: facts in, a decision and its source line out.
//!
//! [`Policy::parse`] reads a file. [`Policy::connect`] judges a destination and its caller, and gives the [`Grant`]
//! that judges each request on that connection, by its head and then, under an [`BodyInspection`], by its body.
//! Nothing here does I/O or reads a clock.

mod eval;
mod load;
mod matcher;
mod model;
mod syntax;
#[cfg(test)]
mod tests;

pub use eval::body::{BodyDecision, BodyInspection};
pub use eval::connection::hosts_overlap;
pub use eval::credentials::{CredentialBinding, CredentialRules, SigningRules, mask_keys};
pub use eval::decision::{Decision, Denial, DenyReason, RuleSource, Verdict};
pub use eval::grant::{ConnectionMode, Grant};
pub use eval::host_coverage::HostCoverage;
pub use eval::push::PushRules;
pub use eval::websocket::MessageRules;
pub use load::{FilesystemSection, MiddlewareConfig};
pub use matcher::allow_flag::{AllowFlag, AllowFlagError};
pub use matcher::binaries::Caller;
pub use matcher::endpoint::SigningMode;
pub use matcher::glob::escape_glob;
pub use matcher::host_pattern::HostPatternError;
pub use matcher::rule::WEBSOCKET_TEXT;
pub use model::policy::Policy;
pub use model::profile::{
    AgentSpec, AuthStyle, Binding, CredentialSpec, PROVIDER_ENTRY_PREFIX, Profile, RefreshSpec, TokenAudience,
    TokenGrant,
};
pub use syntax::diagnostic::Diagnostic;
pub use syntax::encoding::decode_text;
pub use syntax::schema::{limits_schema, policy_schema};
pub use syntax::yaml;
