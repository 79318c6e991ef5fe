//! Protocol parsers without I/O: bytes in, events out.

mod host;
pub mod http;
mod target;

pub use host::{Authority, Host, HostError};
pub use target::{CanonicalPath, Target, TargetError, Url, UrlError};
