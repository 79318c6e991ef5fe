//! This module defines a parsed GraphQL query, as policy rules see it.

/// What a client asks a GraphQL server to run.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum GraphqlQuery {
    /// The request contains a document, and selects this operation from it.
    Inline(Operation),
    /// The request contains only this hash or id, of a document that the server has stored.
    Persisted(Box<str>),
}

/// One operation of a GraphQL document.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Operation {
    /// Whether the operation is a query, a mutation or a subscription.
    pub operation_type: OperationType,
    /// The operation's name, or `None` if it is anonymous.
    pub name: Option<Box<str>>,
    /// The names of the root fields, with aliases and fragments resolved.
    pub root_fields: Box<[Box<str>]>,
}

/// The type of a GraphQL operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "the variants are GraphQL's keywords")]
pub enum OperationType {
    Query,
    Mutation,
    Subscription,
}
