//! The types that describe one row of the table of limits, and the macro that declares rows.

use crate::unit::{Quantity, Unit};

/// The definition of one limit: what it bounds, its range, and what happens when it is exceeded.
#[derive(Debug)]
pub struct LimitRow {
    /// The id that configuration files, error responses and metrics use.
    pub id: &'static str,
    /// A description of the thing that the limit bounds.
    pub resource: &'static str,
    /// The folder of the component that enforces the limit.
    pub owner: &'static str,
    /// How the limit is enforced, which also determines its unit.
    pub kind: LimitKind,
    /// What the value applies to, such as each message or each connection.
    pub scope: LimitScope,
    /// The lowest value that may be set.
    pub floor: u64,
    /// The value when no file sets one.
    pub default: u64,
    /// The highest value that may be set.
    pub ceiling: u64,
    /// Who may set the value.
    pub set_by: SetBy,
    /// A description of what happens when the limit is exceeded.
    pub on_exceeded: &'static str,
    /// The name of the test that exercises the limit at its value and beyond it.
    pub test: &'static str,
}

/// How a limit is enforced.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LimitKind {
    /// A maximum size in bytes.
    Size,
    /// A maximum number of items.
    Count,
    /// A timeout or an interval, in milliseconds.
    Time,
    /// A number of permits that are acquired and released.
    Budget,
    /// A number of bytes that are reserved and released.
    Pool,
    /// The part of `memory.bodies` that one kind of traffic may reserve, which is never more than
    /// half.
    Share,
}

/// What a limit's value applies to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LimitScope {
    /// One request, response or message.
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
    /// One workspace of a gateway.
    Workspace,
    /// One process that is not a supervisor.
    Process,
}

/// The lowest configuration layer that may set a limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SetBy {
    /// Nobody may set the limit, which is fixed in the code.
    Platform,
    /// The operator may set the limit between its floor and its ceiling.
    Operator,
    /// The operator may set the limit, and a policy may then lower it.
    Policy,
}

/// A cheap handle to one row of the table. Each area has a constant for each of its rows.
#[derive(Clone, Copy)]
pub struct Limit {
    /// The row's position in the table, which also indexes the arrays of values and meters.
    pub(crate) index: usize,
    pub(super) row: &'static LimitRow,
}

impl Limit {
    /// Returns the id that configuration files, error responses and metrics use.
    pub const fn id(self) -> &'static str {
        self.row.id
    }

    /// Returns the limit's definition.
    pub const fn row(self) -> &'static LimitRow {
        self.row
    }

    /// Pairs `value` with this limit's unit, for display.
    pub fn quantity(self, value: u64) -> Quantity {
        Quantity {
            value,
            unit: self.row.kind.unit(),
        }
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
    /// Returns the unit in which limits of this kind are measured.
    pub fn unit(self) -> Unit {
        match self {
            Self::Size | Self::Pool | Self::Share => Unit::Bytes,
            Self::Count | Self::Budget => Unit::Count,
            Self::Time => Unit::Milliseconds,
        }
    }

    /// Returns the kind's name in `weir limits` and the manual.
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
    /// Returns the scope's name in `weir limits` and the manual.
    pub fn name(self) -> &'static str {
        match self {
            Self::Message => "message",
            Self::Connection => "connection",
            Self::Destination => "destination",
            Self::Sandbox => "sandbox",
            Self::File => "file",
            Self::Delegation => "delegation",
            // `weir limits --json` was released with this name.
            Self::Conversation => "thread",
            Self::Workspace => "workspace",
            Self::Process => "process",
        }
    }
}

impl SetBy {
    /// Returns the layer's name in `weir limits` and the manual.
    pub fn name(self) -> &'static str {
        match self {
            Self::Platform => "platform",
            Self::Operator => "operator",
            Self::Policy => "policy",
        }
    }
}

/// Declares an area's rows, and a [`Limit`] constant for each.
///
/// `$first` is the index of the area's first row, which is the previous area's `END`. A row gives
/// its constant, its id, and then the fields of [`LimitRow`]. `range` is the floor, the default and
/// the ceiling.
macro_rules! rows {
    (after $first:expr; $($name:ident = $id:literal {
        $resource:literal,
        owner: $owner:literal, $kind:ident, $scope:ident,
        range: ($floor:expr, $default:expr, $ceiling:expr), $set_by:ident,
        on_exceeded: $on_exceeded:literal,
        test: $test:literal $(,)?
    })*) => {
        // The enum exists only to number the rows.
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
pub(super) use rows;
