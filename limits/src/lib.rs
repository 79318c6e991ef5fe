//! The table of every limit, and the budgets, buffer pools, timeouts and worker threads that
//! enforce them.
//!
//! A [`Limit`] names a row of the table. [`Settings`] holds each limit's value after the operator
//! file and the policy have been applied. [`Limits`] shares those values with a whole process, and
//! keeps each limit's metrics. Anything that exceeds a limit fails with an [`Exceeded`].

mod body_pools;
mod budget;
mod buffers;
mod coverage;
mod deadline;
mod manual_page;
mod memory;
mod meter;
mod settings;
mod sync;
mod table;
mod unit;
mod workers;

pub use body_pools::{BodyPools, InlinePermit, Reservation};
pub use budget::{Budget, Permit};
pub use buffers::{Buffer, BufferPool};
pub use deadline::{Deadline, IdleTimer};
pub use manual_page::manual_page;
pub use memory::{MemoryTerm, TcpBuffers};
pub use meter::{Exceeded, Limits, MeterReading};
pub use settings::{Layer, SettingError, Settings, nearest_limit_id};
pub use sync::lock;
pub use table::{
    Limit, LimitKind, LimitRow, LimitScope, SetBy, advisor, backend, bodies, credentials, delegate,
    egress, gateway, http, http2, middleware, policy, process, reload, rpc, sandbox, vm, websocket,
};
pub use unit::{Quantity, Unit};
pub use workers::Workers;
