//! The table of every bound, and the budgets, pools and deadlines that enforce it.
//!
//! A [`Limit`] names a row of the table. [`Settings`] holds each row's figure once the operator and the policy have
//! had their say. [`Limits`] is the running form of that, shared by a whole process, and counts what happens at each
//! bound. Whatever passes a bound is refused with an [`Exceeded`].

mod budget;
mod buffers;
mod deadline;
mod memory;
mod meter;
mod page;
mod pools;
mod settings;
mod table;
mod unit;
mod workers;

pub use budget::{Budget, Permit};
pub use buffers::{Buffer, BufferPool};
pub use deadline::{Deadline, IdleTimer};
pub use memory::{MemoryTerm, TcpBuffers};
pub use meter::{Exceeded, Limits, MeterReading};
pub use page::manual_page;
pub use pools::{BodyPools, InlinePermit, Reservation};
pub use settings::{Layer, SettingError, Settings, nearest_limit_id};
pub use table::{
    Limit, LimitKind, LimitRow, LimitScope, SetBy, advisor, backend, bodies, credentials, delegate, egress, gateway,
    http, http2, middleware, policy, process, reload, rpc, sandbox, vm, websocket,
};
pub use unit::{Quantity, Unit};
pub use workers::Workers;

/// A panic in one connection must not stop the others, and no state behind a lock is left half-changed by one.
pub fn lock<T: ?Sized>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
