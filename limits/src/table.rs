//! The table: one row for every size, count and wait, in a module for each area.

use crate::unit::{Quantity, Unit};

/// Declares an area's rows, and a [`Limit`] constant for each. `$first` is where the previous area ends.
macro_rules! rows {
    (after $first:expr; $($name:ident = $id:literal {
        $resource:literal,
        owner: $owner:literal, $kind:ident, $scope:ident,
        range: ($floor:expr, $default:expr, $ceiling:expr), $set_by:ident,
        on_exceeded: $on_exceeded:literal,
        test: $test:literal $(,)?
    })*) => {
        #[allow(non_camel_case_types, clippy::upper_case_acronyms)]
        enum RowIndex { $($name,)* Count }

        pub(super) const END: usize = $first + RowIndex::Count as usize;
        pub(super) const ALL: &[$crate::Limit] = &[$($name),*];

        $(#[doc = $resource]
        pub const $name: $crate::Limit = $crate::Limit {
            index: $first + RowIndex::$name as usize,
            row: &$crate::LimitRow {
                id: $id,
                resource: $resource,
                owner: $owner,
                kind: $crate::LimitKind::$kind,
                scope: $crate::LimitScope::$scope,
                floor: $floor,
                default: $default,
                ceiling: $ceiling,
                set_by: $crate::SetBy::$set_by,
                on_exceeded: $on_exceeded,
                test: $test,
            },
        };)*
    };
}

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
pub(crate) const ROWS: usize = gateway::END;

pub(crate) const KIB: u64 = 1024;
pub(crate) const MIB: u64 = 1024 * KIB;
pub(crate) const SECOND: u64 = 1000;
pub(crate) const MINUTE: u64 = 60 * SECOND;
pub(crate) const HOUR: u64 = 60 * MINUTE;

/// One bound. Its fields answer the questions that a review asks of any new buffer, queue, cache or wait.
#[derive(Debug)]
pub struct LimitRow {
    /// The name in files, refusals and metrics.
    pub id: &'static str,
    /// What can grow or wait.
    pub resource: &'static str,
    /// The folder of the component that enforces it.
    pub owner: &'static str,
    /// How it is enforced, which also gives its unit.
    pub kind: LimitKind,
    /// What one figure applies to.
    pub scope: LimitScope,
    /// The least that may be set.
    pub floor: u64,
    /// The figure when nobody sets one.
    pub default: u64,
    /// The most that may be set.
    pub ceiling: u64,
    /// Who may set it.
    pub set_by: SetBy,
    /// What happens past it.
    pub on_exceeded: &'static str,
    /// The test that tries it at the bound and past it.
    pub test: &'static str,
}

/// How a bound is enforced.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LimitKind {
    /// The most bytes in one thing.
    Size,
    /// The most items in one thing.
    Count,
    /// The longest wait, in milliseconds.
    Time,
    /// Permits that are taken and given back.
    Budget,
    /// Bytes that are borrowed and given back.
    Pool,
    /// The part of `memory.bodies` that one kind of traffic may hold, which is never more than half.
    Share,
}

/// What one figure applies to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LimitScope {
    /// One request, reply or message.
    Message,
    /// One connection.
    Connection,
    /// One host.
    Destination,
    /// One sandbox, which is one supervisor process.
    Sandbox,
    /// One file that weir reads.
    File,
    /// One task that is handed to a sub-agent.
    Delegation,
    /// One conversation.
    Conversation,
    /// One of a gateway's workspaces.
    Workspace,
    /// One process that is not a supervisor.
    Process,
}

/// The lowest layer that may set a bound.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SetBy {
    /// Nobody: it is fixed in the code.
    Platform,
    /// The operator, between floor and ceiling.
    Operator,
    /// The operator, and then a policy, which can only lower it.
    Policy,
}

/// A row of the table.
#[derive(Clone, Copy)]
pub struct Limit {
    pub(crate) index: usize,
    row: &'static LimitRow,
}

impl Limit {
    /// Every row, in the table's order.
    pub fn all() -> impl Iterator<Item = Self> {
        AREAS.iter().flat_map(|area| area.iter().copied())
    }

    /// The row with this id.
    pub fn find(id: &str) -> Option<Self> {
        Self::all().find(|limit| limit.id() == id)
    }

    /// The name in files, refusals and metrics.
    pub const fn id(self) -> &'static str {
        self.row.id
    }

    /// The whole row.
    pub const fn row(self) -> &'static LimitRow {
        self.row
    }

    /// The key with which an endpoint of a policy gives its own figure, for the rows that have one.
    pub fn endpoint_key(self) -> Option<&'static str> {
        let keys = [
            (policy::GRAPHQL_BODY_BYTES, "graphql_max_body_bytes"),
            (policy::JSON_RPC_BODY_BYTES, "json_rpc.max_body_bytes"),
            (policy::MCP_BODY_BYTES, "mcp.max_body_bytes"),
        ];
        keys.into_iter().find_map(|(row, key)| (row == self).then_some(key))
    }

    /// `value` in this row's unit, for people.
    pub fn quantity(self, value: u64) -> Quantity {
        Quantity { value, unit: self.row.kind.unit() }
    }
}

impl PartialEq for Limit {
    fn eq(&self, other: &Self) -> bool {
        self.index == other.index
    }
}

impl Eq for Limit {}

impl std::fmt::Debug for Limit {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.id())
    }
}

impl LimitKind {
    /// What figures of this kind are measured in.
    pub fn unit(self) -> Unit {
        match self {
            Self::Size | Self::Pool | Self::Share => Unit::Bytes,
            Self::Count | Self::Budget => Unit::Count,
            Self::Time => Unit::Milliseconds,
        }
    }

    /// The word for it in `weir limits` and the manual.
    pub fn name(self) -> &'static str {
        match self {
            Self::Size => "size",
            Self::Count => "count",
            Self::Time => "time",
            Self::Budget => "budget",
            Self::Pool => "pool",
            Self::Share => "share",
        }
    }
}

impl LimitScope {
    /// The word for it in `weir limits` and the manual.
    pub fn name(self) -> &'static str {
        match self {
            Self::Message => "message",
            Self::Connection => "connection",
            Self::Destination => "destination",
            Self::Sandbox => "sandbox",
            Self::File => "file",
            Self::Delegation => "delegation",
            Self::Conversation => "thread",
            Self::Workspace => "workspace",
            Self::Process => "process",
        }
    }
}

impl SetBy {
    /// The word for it in `weir limits` and the manual.
    pub fn name(self) -> &'static str {
        match self {
            Self::Platform => "platform",
            Self::Operator => "operator",
            Self::Policy => "policy",
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rows_are_numbered_in_order_with_distinct_ids() {
        for (place, limit) in Limit::all().enumerate() {
            assert_eq!(limit.index, place, "{limit:?}");
            assert_eq!(Limit::find(limit.id()), Some(limit));
        }
        assert_eq!(Limit::all().count(), ROWS);
    }

    #[test]
    fn every_default_lies_between_floor_and_ceiling() {
        for row in Limit::all().map(Limit::row) {
            assert!(row.floor <= row.default && row.default <= row.ceiling, "{}", row.id);
            assert_eq!(row.set_by == SetBy::Platform, row.floor == row.ceiling, "{}", row.id);
        }
    }
}
