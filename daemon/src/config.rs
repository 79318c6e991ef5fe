//! These modules read the operator file and the policy, and connect the two.
//!
//! The operator file is the TOML file in which the person who runs weir sets limits, network
//! options, credential providers and middleware services. A policy can refer to those providers and
//! services by name.

mod document;
mod file;
pub(crate) mod inputs;
pub mod middleware;
pub(crate) mod operator;
pub mod policy;
mod providers;
mod temporal;
mod upstream_proxy;

pub use self::document::schema;
pub(crate) use self::file::OperatorFile;
pub use self::providers::Providers;
pub use self::temporal::TemporalConfig;
