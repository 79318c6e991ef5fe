//! This module opens the user's long-lived sandboxes, for the commands that manage them or run a
//! conversation in one.

use weir_backend::LocalSandboxes;
use weir_daemon::paths::{gateway_file, state_dir};

use crate::error::CliError;
use crate::output::note;

/// Returns the sandboxes in the state directory. Each one is supervised by another process of this
/// same binary.
pub(crate) fn local_sandboxes() -> Result<LocalSandboxes, CliError> {
    let weir = std::env::current_exe().map_err(CliError::cannot("find weir's own binary"))?;
    let sandboxes = LocalSandboxes::new(weir, &state_dir()?);
    Ok(sandboxes
        .with_warnings(|warning| note(warning))
        .with_gateway(gateway_file()))
}
