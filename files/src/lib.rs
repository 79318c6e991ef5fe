//! Reading a file within a bound, and replacing one atomically.
//!
//! A path that weir is given may name anything, such as `/dev/zero` or a pipe that nobody writes to. [`read`] and
//! [`open`] come back from all of these with an error that names the cause. [`replace`] never leaves a file half
//! written, even on a full disk or after SIGKILL.

mod read;
mod replace;

pub use read::{open, read, read_to_string};
pub use replace::replace;
