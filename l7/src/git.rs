//! This module parses git's smart HTTP protocol, as far as a policy needs it: the commands that
//! start a push.

mod push;

pub use self::push::{PushRequest, PushScanner, RefUpdate};
