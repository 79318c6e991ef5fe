//! File access on the host: bounded reads, atomic replacement and change detection.
//!
//! A path that weir is given may name anything, such as `/dev/zero` or a pipe that nobody writes
//! to. [`read`] and [`open`] never hang on such a path, and return an error that names the cause.
//! [`replace`] never leaves a file half written, even on a full disk or after SIGKILL. A
//! [`FileStamp`] tells whether a file has changed.

mod read;
mod replace;
mod stamp;

pub use read::{open, read, read_to_string};
pub use replace::replace;
pub use stamp::FileStamp;
