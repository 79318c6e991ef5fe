//! This crate compiles policy files, and evaluates traffic against them. It does no I/O and reads
//! no clock.
//!
//! [`Policy::parse`] loads a file. [`Policy::evaluate_connection`] decides on a destination and a
//! caller, and returns a [`Grant`]. The grant evaluates each request on that connection: first its
//! head, and then its body if the [`Decision`] has a [`BodyInspection`]. Every decision names the
//! policy line that made it.
//!
//! The modules form layers, and each uses only those that are listed before it:
//!
//! - `syntax` reads YAML and reports errors with their locations.
//! - `matcher` defines compiled patterns, rules and endpoints, and their indexes.
//! - `model` defines a loaded [`Policy`] and a loaded provider [`Profile`].
//! - `load` builds the model from YAML, and `eval` makes decisions with it.

mod eval;
mod load;
mod matcher;
mod model;
mod syntax;
#[cfg(test)]
mod tests;

pub use eval::body::BodyDecision;
pub use eval::credentials::{CredentialBinding, CredentialRules, SigningRules};
pub use eval::decision::{Decision, Denial, Verdict};
pub use eval::grant::{ConnectionMode, Grant};
pub use eval::host_coverage::HostCoverage;
pub use eval::inspection::BodyInspection;
pub use eval::push::PushRules;
pub use eval::reason::DenyReason;
pub use eval::websocket::MessageRules;
pub use matcher::allow_flag::{AllowFlag, AllowFlagError};
pub use matcher::binaries::Caller;
pub use matcher::endpoint::SigningMode;
pub use matcher::glob::escape_glob;
pub use matcher::host_pattern::{HostPatternError, hosts_overlap};
pub use matcher::rule::WEBSOCKET_TEXT;
pub use matcher::source::{PROVIDER_ENTRY_PREFIX, RuleSource};
pub use model::binding::Binding;
pub use model::filesystem::FilesystemSection;
pub use model::middleware::MiddlewareConfig;
pub use model::policy::Policy;
pub use model::profile::{
    AgentSpec, AuthStyle, CredentialSpec, Profile, RefreshSpec, TokenAudience, TokenGrant,
};
pub use syntax::diagnostic::Diagnostic;
pub use syntax::encoding::decode_text;
pub use syntax::mask::mask_keys;
pub use syntax::schema::{limits_schema, policy_schema};
pub use syntax::yaml;
