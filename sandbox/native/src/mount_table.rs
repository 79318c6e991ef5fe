//! The mount table describes a sandbox's file tree: what appears at each path.
//!
//! The planner fills it in, and the sandbox's first process creates its mounts. Every change to the
//! table is made without writing to the host.
//!
//! `table` has the basic operations, `restrict` makes paths read-only or hides them, and
//! `git_guard` lets the git guard add its own mounts.

mod entry;
mod git_guard;
mod restrict;
mod table;
#[cfg(test)]
mod tests;

pub use self::entry::{Access, Mount, MountSource};
pub use self::table::MountTable;
