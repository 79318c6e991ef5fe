//! This module reads the host's configuration files, of which the sandbox gets edited copies.

use std::io;
use std::path::Path;

use weir_limits::sandbox::HOST_FILE_BYTES;

/// Reads a regular file of at most `sandbox.host_file_bytes`.
pub(super) fn read_host_file(path: &Path) -> io::Result<Vec<u8>> {
    // Opening it first rejects anything but a regular file. No such file is ever a pipe, so there is no reason to wait for one.
    weir_files::open(path)?;
    weir_files::read(path, HOST_FILE_BYTES.row().default)
}
