//! Request targets and URLs, and the ways in which a server may interpret their path.

mod readings;
mod request_target;

pub use self::readings::PathReadings;
pub use self::request_target::{CanonicalPath, Target, TargetError, Url, UrlError};
