//! Letting pip install into a long-lived sandbox's home when its Python is a virtual environment of the host's.
//!
//! Such an environment is read-only inside. Python and pip use the home in its place only if the environment is set
//! to see packages outside itself, so the sandbox gets a `pyvenv.cfg` that says so.

use std::env;
use std::path::{Path, PathBuf};

use weir_limits::backend::FRAME_BYTES;

const SETTING: &str = "include-system-site-packages";

/// The `pyvenv.cfg` of each virtual environment on `PATH`, with the text that the sandbox is to see.
pub(super) fn with_user_packages() -> Vec<(PathBuf, String)> {
    let path = env::var_os("PATH").unwrap_or_default();
    env::split_paths(&path).filter(|bin| bin.is_absolute()).filter_map(|bin| configuration(&bin)).collect()
}

fn configuration(bin: &Path) -> Option<(PathBuf, String)> {
    let file = bin.canonicalize().ok()?.parent()?.join("pyvenv.cfg");
    // A link could be one that a sandbox left, and lead to any file of the user's.
    if !file.symlink_metadata().ok()?.is_file() {
        return None;
    }
    let text = weir_files::read_to_string(&file, FRAME_BYTES.row().default).ok()?;
    let others = text.lines().filter(|line| !line.trim_start().starts_with(SETTING));
    Some((file, others.map(|line| format!("{line}\n")).chain([format!("{SETTING} = true\n")]).collect()))
}
