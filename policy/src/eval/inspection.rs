//! When the rules of an endpoint match on bodies, evaluating a request's head yields a
//! [`BodyInspection`]. It tells the proxy how much to buffer before the body can be evaluated.

use std::sync::Arc;

use weir_l7::http::Request;
use weir_l7::{PathReadings, graphql, jsonrpc};
use weir_limits::{Limit, Limits, policy};

use crate::matcher::endpoint::{Endpoint, Protocol};

/// Describes how to evaluate the body of a request whose head has been allowed.
#[derive(Clone, Debug)]
pub struct BodyInspection {
    /// Holds the endpoint whose protocol and settings apply to the body.
    pub(super) handler: Arc<Endpoint>,
    pub(super) path: PathReadings<'static>,
}

impl BodyInspection {
    /// Returns the limit on the body's size, and the value that the endpoint gives it.
    pub fn body_limit(&self) -> (Limit, u64) {
        let limit = match self.handler.handling.protocol {
            Some(Protocol::GraphQl) => policy::GRAPHQL_BODY_BYTES,
            Some(Protocol::Mcp) => policy::MCP_BODY_BYTES,
            _ => policy::JSON_RPC_BODY_BYTES,
        };
        (
            limit,
            self.handler.handling.max_body_bytes.unwrap_or_default(),
        )
    }

    /// Returns the most memory that evaluating this request needs, in addition to the body itself.
    pub fn scratch_bytes(&self, request: &Request, body: &[u8], limits: &Limits) -> usize {
        if self.is_graphql() {
            // A GraphQL document may also be in the query string.
            graphql::scratch_bytes(body.len() + request.target.as_str().len(), limits)
        } else {
            jsonrpc::scratch_bytes(body.len(), limits)
        }
    }

    /// Returns whether the body is parsed as GraphQL.
    pub fn is_graphql(&self) -> bool {
        self.handler.handling.protocol == Some(Protocol::GraphQl)
    }

    /// Returns whether the body is parsed as MCP.
    pub fn is_mcp(&self) -> bool {
        self.handler.handling.protocol == Some(Protocol::Mcp)
    }

    /// Returns the name that the audit log gives to this check.
    pub fn engine(&self) -> &'static str {
        match self.handler.handling.protocol {
            Some(Protocol::GraphQl) => "l7-graphql",
            Some(Protocol::Mcp) => "l7-mcp",
            _ => "l7-jsonrpc",
        }
    }
}
