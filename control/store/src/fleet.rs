//! This module stores a gateway's state: workspaces, tokens, templates, sandboxes, policy
//! revisions, proposals and logs.
//!
//! `store` defines [`FleetStore`] and its transactions, and each other submodule adds the queries
//! for one table. Every write first locks its workspace's row. A limit check and the insert that it
//! guards are therefore atomic across any number of gateways, and all writes take their locks in
//! the same order.
//!
//! Times are milliseconds since the Unix epoch. Where a field is "encoded", it is a message of
//! `gateway.proto`, which the store does not parse.

mod changes;
mod error;
mod logs;
mod proposals;
mod revision_id;
mod revisions;
mod sandbox_state;
mod sandboxes;
mod status;
mod store;
mod templates;
#[cfg(test)]
mod tests;
mod tokens;
mod workspaces;

pub use changes::Change;
pub use error::FleetError;
pub use logs::{EncodedLogBatch, LogPage, StoredLogBatch};
pub use proposals::{OfferedProposal, ProposalVerdict, StoredProposal};
pub use revision_id::RevisionId;
pub use revisions::{RevisionContent, Rollout, StoredRevision};
pub use sandboxes::{Enrollment, RevisionFailure, SandboxRecord};
pub use status::{MessageBody, RevisionOutcome, StatusReport, SupervisorMessage};
pub use store::FleetStore;
pub use templates::StoredTemplate;
pub use tokens::TokenRecord;
pub use workspaces::{ADMIN_WORKSPACE, DEFAULT_WORKSPACE, WHOLE_WORKSPACE};
