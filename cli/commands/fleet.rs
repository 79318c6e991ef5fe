//! These modules implement the commands that call a gateway, which is the control plane of a fleet
//! of supervisors.

pub(crate) mod accounts;
mod connection;
pub(crate) mod logs;
pub(crate) mod proposals;
pub(crate) mod revisions;
pub(crate) mod sandboxes;
mod table;
pub(crate) mod templates;

pub(crate) use self::connection::{GatewayConnection, WorkspaceArg, run};
