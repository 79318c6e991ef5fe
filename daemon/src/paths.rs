//! Where weir keeps its own files and sandboxes, and finds its gateway.

use std::path::PathBuf;

use weir_backend::LocalSandboxes;

use crate::{CliError, note};

/// `WEIR_STATE_DIR`, or else weir's folder in the XDG state directory.
pub(crate) fn state_dir() -> Result<PathBuf, CliError> {
    let named = std::env::var_os("WEIR_STATE_DIR").filter(|dir| !dir.is_empty()).map(PathBuf::from);
    let dir = named.or_else(|| xdg_dir("XDG_STATE_HOME", ".local/state"));
    dir.ok_or_else(|| CliError::new("there is no state directory: set WEIR_STATE_DIR or HOME"))
}

pub(crate) fn xdg_dir(variable: &str, under_home: &str) -> Option<PathBuf> {
    let absolute = |name| std::env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    Some(absolute(variable).or_else(|| Some(absolute("HOME")?.join(under_home)))?.join("weir"))
}

/// The file that `WEIR_GATEWAY` names.
pub(crate) fn gateway_file() -> Option<PathBuf> {
    std::env::var_os("WEIR_GATEWAY").filter(|path| !path.is_empty()).map(PathBuf::from)
}

/// This user's sandboxes, supervised by this binary.
pub(crate) fn local_sandboxes() -> Result<LocalSandboxes, CliError> {
    let weir = std::env::current_exe().map_err(CliError::cannot("find weir's own binary"))?;
    Ok(LocalSandboxes::new(weir, &state_dir()?).with_warnings(|warning| note(warning)).with_gateway(gateway_file()))
}
