//! This crate is weir's database layer, on SQLite or PostgreSQL.
//!
//! A [`Store`] holds delegation's conversations and their ledgers. A [`fleet::FleetStore`] holds a
//! gateway's state in the same database.
//!
//! Every query is written once, in SQL that both databases accept, and runs under a deadline. Only
//! the migrations differ. Any rule that must hold under concurrency is a condition of the write
//! itself, and never a separate read before it.

mod conversations;
mod error;
pub mod fleet;
mod host_id;
mod ledger;
mod migrations;
mod open;
mod sql;
mod store;
#[cfg(test)]
mod tests;

pub use conversations::{ConversationKey, ConversationRecord, Placement};
pub use error::StoreError;
pub use host_id::host_id;
pub use ledger::{LedgerEntry, LedgerKind};
pub use store::Store;
