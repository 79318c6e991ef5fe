//! The table of limits, with one row for every size, count and timeout, and one module for each
//! area.
//!
//! Each area declares its rows with the `rows!` macro. This module joins the areas into one list,
//! and looks rows up in it.
//!
//! A timeout is a row of the kind `Time`. Its id may end in `timeout`, `idle`, `total` or `wait`,
//! or name the step that it bounds.

mod row;

pub mod advisor;
pub mod backend;
pub mod bodies;
pub mod credentials;
pub mod delegate;
pub mod egress;
pub mod gateway;
pub mod http;
pub mod http2;
pub mod middleware;
pub mod policy;
pub mod process;
pub mod reload;
pub mod rpc;
pub mod sandbox;
pub mod vm;
pub mod websocket;

pub use row::{Limit, LimitKind, LimitRow, LimitScope, SetBy};

pub(crate) use crate::unit::{KIB, MIB};

/// Every area's rows. The order must match the `after` clauses, which number the rows.
const AREAS: &[&[Limit]] = &[
    egress::ALL,
    http::ALL,
    process::ALL,
    reload::ALL,
    policy::ALL,
    sandbox::ALL,
    bodies::ALL,
    rpc::ALL,
    websocket::ALL,
    http2::ALL,
    middleware::ALL,
    credentials::ALL,
    backend::ALL,
    vm::ALL,
    delegate::ALL,
    advisor::ALL,
    gateway::ALL,
];
/// The number of rows in the table.
pub(crate) const ROWS: usize = gateway::END;

impl Limit {
    /// Returns every limit, in the table's order.
    pub fn all() -> impl Iterator<Item = Self> {
        AREAS.iter().flat_map(|area| area.iter().copied())
    }

    /// Returns the limit with this id, if there is one.
    pub fn find(id: &str) -> Option<Self> {
        Self::all().find(|limit| limit.id() == id)
    }

    /// Returns the key with which a policy's endpoint can set its own value for this limit, if
    /// there is such a key.
    pub fn endpoint_key(self) -> Option<&'static str> {
        let keys = [
            (policy::GRAPHQL_BODY_BYTES, "graphql_max_body_bytes"),
            (policy::JSON_RPC_BODY_BYTES, "json_rpc.max_body_bytes"),
            (policy::MCP_BODY_BYTES, "mcp.max_body_bytes"),
        ];
        keys.into_iter()
            .find(|(limit, _)| *limit == self)
            .map(|(_, key)| key)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rows_are_numbered_in_order_with_distinct_ids() {
        for (index, limit) in Limit::all().enumerate() {
            assert_eq!(limit.index, index, "{limit:?}");
            assert_eq!(Limit::find(limit.id()), Some(limit));
        }
        assert_eq!(Limit::all().count(), ROWS);
    }

    #[test]
    fn every_default_lies_between_floor_and_ceiling() {
        for row in Limit::all().map(Limit::row) {
            assert!(
                row.floor <= row.default && row.default <= row.ceiling,
                "{}",
                row.id
            );
            assert_eq!(
                row.set_by == SetBy::Platform,
                row.floor == row.ceiling,
                "{}",
                row.id
            );
        }
    }

    #[test]
    fn every_value_in_the_table_round_trips() {
        for limit in Limit::all() {
            let row = limit.row();
            for value in [row.floor, row.default, row.ceiling] {
                let text = limit.quantity(value).to_string();
                assert_eq!(row.kind.unit().parse(&text), Some(value), "{limit:?}");
            }
        }
    }
}
