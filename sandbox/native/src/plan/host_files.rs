//! This module reads the host's configuration files, of which the sandbox gets edited copies.

use std::io;
use std::path::Path;

use weir_limits::sandbox::HOST_FILE_BYTES;

/// Reads a regular file of at most `sandbox.host_file_bytes`.
pub(super) fn read_host_file(path: &Path) -> io::Result<Vec<u8>> {
    // `read` would also accept a pipe, and wait for its writer. `open` is called only for its
    // error, as it rejects anything but a regular file.
    weir_files::open(path)?;
    weir_files::read(path, HOST_FILE_BYTES.row().default)
}
