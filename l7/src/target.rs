//! This module parses request targets and URLs, and works out the ways in which a server may
//! interpret their path.

mod canonical;
mod error;
mod escape;
mod readings;
mod request_target;
#[cfg(test)]
mod tests;
mod url;

pub use self::canonical::CanonicalPath;
pub use self::error::TargetError;
pub use self::readings::PathReadings;
pub use self::request_target::Target;
pub use self::url::{Url, UrlError};
