//! These modules start a sandbox and connect it to its supervisor. `weir run` and `weir sandbox` share them.

pub mod native;
pub mod vm;
