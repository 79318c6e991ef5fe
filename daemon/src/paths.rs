//! This module finds weir's own directories, and the file that says how to reach a fleet's gateway,
//! from environment variables.

use std::env;
use std::path::{Path, PathBuf};

use crate::error::DaemonError;

/// The directory, under the state directory, that has one subdirectory for each running supervisor.
pub(crate) const SUPERVISORS_DIR: &str = "supervisors";

/// Returns the state directory: `WEIR_STATE_DIR`, or else `weir` in the XDG state directory.
pub fn state_dir() -> Result<PathBuf, DaemonError> {
    path_variable("WEIR_STATE_DIR")
        .or_else(|| xdg_dir("XDG_STATE_HOME", ".local/state"))
        .ok_or(DaemonError::NoStateDir)
}

/// Returns `explicit` if it is given, and otherwise the default [`state_dir`].
pub fn state_dir_or(explicit: Option<&Path>) -> Result<PathBuf, DaemonError> {
    match explicit {
        Some(dir) => Ok(dir.to_owned()),
        None => state_dir(),
    }
}

/// Returns the file that `WEIR_GATEWAY` names, which contains a gateway's address and a token.
pub fn gateway_file() -> Option<PathBuf> {
    path_variable("WEIR_GATEWAY")
}

/// Returns the user's own operator file (weir's TOML configuration), if it exists.
pub(crate) fn default_operator_file() -> Option<PathBuf> {
    let file = xdg_dir("XDG_CONFIG_HOME", ".config")?.join("config.toml");
    file.exists().then_some(file)
}

/// Returns weir's subdirectory of the XDG base directory in `variable`, which defaults to
/// `$HOME/under_home`.
fn xdg_dir(variable: &str, under_home: &str) -> Option<PathBuf> {
    // The XDG specification says to ignore relative paths.
    let absolute = |name| path_variable(name).filter(|path| path.is_absolute());
    let base = match absolute(variable) {
        Some(dir) => dir,
        None => absolute("HOME")?.join(under_home),
    };
    Some(base.join("weir"))
}

/// Returns the path in an environment variable, or `None` if the variable is unset or empty.
fn path_variable(name: &str) -> Option<PathBuf> {
    env::var_os(name)
        .filter(|value| !value.is_empty())
        .map(PathBuf::from)
}
