//! This module gives each state directory a random id, which the store uses to record where a
//! sandbox is.

use std::fs;
use std::io::{self, Write};
use std::path::Path;

use crate::error::StoreError;
use crate::open::create_private;

/// The most that is read from the id's file. An id has only sixteen digits.
const MAX_FILE_BYTES: u64 = 4096;

/// Returns the host id of `state_dir`, and generates it on first use.
///
/// The machine's host name would not do: it can change, and two state directories on one machine
/// cannot reach each other's sandboxes.
pub fn host_id(state_dir: &Path) -> Result<String, StoreError> {
    let path = state_dir.join("host");
    let result = if path.exists() {
        read_id(&path)
    } else {
        generate_id(&path)
    };
    result.map_err(|cause| StoreError::File { path, cause })
}

fn read_id(path: &Path) -> io::Result<String> {
    let text = weir_files::read_to_string(path, MAX_FILE_BYTES)?;
    Ok(text.trim().to_owned())
}

/// Writes a new id to `path` unless another process does so first, and returns the id that ends up
/// there.
fn generate_id(path: &Path) -> io::Result<String> {
    let id = format!("{:016x}", fastrand::u64(..));
    let temporary = path.with_extension(&id);
    let mut file = create_private(&temporary)?;
    writeln!(file, "{id}")?;
    file.sync_all()?;

    // Unlike a rename, a link never replaces a file, so processes that race here all read the
    // winner's id.
    let link_result = fs::hard_link(&temporary, path);
    fs::remove_file(&temporary)?;
    read_id(path).map_err(|read_error| link_result.err().unwrap_or(read_error))
}
