//! This module parses GraphQL requests, and reduces each to what a policy rule can match: the type,
//! the name and the root fields of its operation, or the id of a persisted query.

mod document;
mod query;
mod request;
#[cfg(test)]
mod tests;

pub use self::query::{GraphqlQuery, Operation, OperationType};
pub use self::request::{parse_object, parse_request, scratch_bytes};
