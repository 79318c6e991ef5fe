//! Where weir keeps its own files.

use std::path::PathBuf;

use crate::Failure;

/// `WEIR_STATE_DIR`, or else weir's folder in the XDG state directory.
pub(crate) fn state_dir() -> Result<PathBuf, Failure> {
    let named = std::env::var_os("WEIR_STATE_DIR").filter(|dir| !dir.is_empty()).map(PathBuf::from);
    let dir = named.or_else(|| xdg("XDG_STATE_HOME", ".local/state"));
    dir.ok_or_else(|| Failure::new("there is no state directory: set WEIR_STATE_DIR or HOME"))
}

pub(crate) fn xdg(variable: &str, under_home: &str) -> Option<PathBuf> {
    let absolute = |name| std::env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    Some(absolute(variable).or_else(|| Some(absolute("HOME")?.join(under_home)))?.join("weir"))
}
