//! This module reads a file or a stream within a size limit, with an error that names the limit.

use std::io::{self, ErrorKind, Read};
use std::path::Path;

use weir_limits::Limit;

use crate::error::DaemonError;

/// Reads up to `max_bytes + 1` bytes of `stream`. The extra byte lets the caller detect a stream
/// that is too long.
pub fn read_bounded(stream: impl Read, max_bytes: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    stream.take(max_bytes + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// Reads a file that is no larger than the ceiling of `limit`.
pub fn read(path: &Path, limit: Limit) -> Result<Vec<u8>, DaemonError> {
    read_within(path, limit, limit.row().ceiling)
        .map_err(DaemonError::cannot(format!("read {}", path.display())))
}

/// Reads a file that is no larger than `max_bytes`, which is the value of `limit`.
pub(crate) fn read_within(path: &Path, limit: Limit, max_bytes: u64) -> io::Result<Vec<u8>> {
    match weir_files::read(path, max_bytes) {
        Err(error) if error.kind() == ErrorKind::FileTooLarge => Err(too_large(limit, max_bytes)),
        result => result,
    }
}

/// Returns the error for a file that is larger than `max_bytes`, which is the value of `limit`.
pub(crate) fn too_large(limit: Limit, max_bytes: u64) -> io::Error {
    let message = format!(
        "it is larger than {} ({})",
        limit.id(),
        limit.quantity(max_bytes)
    );
    io::Error::new(ErrorKind::FileTooLarge, message)
}
