//! Long-lived sandboxes: the five operations, their lifecycle, and both ends of the control socket.
//!
//! A caller holds a [`Backend`] for one sandbox, and [`Sandboxes`] for all else. A supervisor drives a [`Machine`].

mod error;
mod lifecycle;
mod machine;
mod operations;

pub use async_trait::async_trait;
pub use error::Error;
pub use lifecycle::{Connected, Kind, Sandboxes, Spec, Start, State, Summary};
pub use machine::{Kept, Machine};
pub use operations::{Backend, Bash, Content, Ending, Entry, EntryKind, HOME, Listing, Python, Text};
