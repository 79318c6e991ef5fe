//! This stage makes each decision visible: in the audit log, in the metrics, in the summary that is
//! printed at exit, and in the error response that the client gets.

pub(crate) mod context;
pub(crate) mod counters;
pub(crate) mod error_response;
mod hint;
pub(crate) mod metrics;
pub(crate) mod reporter;
