//! Lets pip install into a long-lived sandbox's home directory when the sandbox's Python is one of
//! the host's virtual environments.
//!
//! Such an environment is read-only inside the sandbox. Python and pip fall back to the home
//! directory only if the environment is set to see packages outside itself, so the sandbox gets a
//! `pyvenv.cfg` that sets that.

use std::env;
use std::path::{Path, PathBuf};

use weir_limits::backend::FRAME_BYTES;

const SETTING: &str = "include-system-site-packages";

/// Returns the path of the `pyvenv.cfg` of each virtual environment on `PATH`, with the text that
/// the sandbox should see there.
pub(super) fn configs_with_user_packages() -> Vec<(PathBuf, String)> {
    let path = env::var_os("PATH").unwrap_or_default();
    env::split_paths(&path)
        .filter(|bin_dir| bin_dir.is_absolute())
        .filter_map(|bin_dir| rewritten_config(&bin_dir))
        .collect()
}

/// Returns the path and the new text of the `pyvenv.cfg` above `bin_dir`, or `None` if that is not
/// in a virtual environment.
fn rewritten_config(bin_dir: &Path) -> Option<(PathBuf, String)> {
    let config_path = bin_dir.canonicalize().ok()?.parent()?.join("pyvenv.cfg");
    // A symbolic link could have been left by a sandbox, and could lead to any file of the user's.
    if !config_path.symlink_metadata().ok()?.is_file() {
        return None;
    }
    let original = weir_files::read_to_string(&config_path, FRAME_BYTES.row().default).ok()?;

    let other_lines = original
        .lines()
        .filter(|line| !line.trim_start().starts_with(SETTING));
    let mut text: String = other_lines.flat_map(|line| [line, "\n"]).collect();
    text += &format!("{SETTING} = true\n");
    Some((config_path, text))
}
