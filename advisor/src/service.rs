//! These modules implement the [`Advisor`] that runs inside each supervisor.
//!
//! `advisor` defines its state. Each of `questions`, `proposals`, `policy_local` and `status` adds
//! the methods of one feature.

mod advisor;
mod local_response;
mod policy_local;
mod proposals;
mod questions;
mod status;

pub use self::advisor::POLICY_LOCAL_HOST;
pub use self::advisor::{Advisor, AdvisorMode};
pub use self::local_response::LocalResponse;
pub use self::policy_local::denial_guidance;
