//! Reading a file or standard input within a limit, with an error that names the limit.

use std::io::{self, ErrorKind, Read};
use std::path::Path;

use weir_limits::Limit;

use crate::CliError;

/// At most one byte more than `most`, which is enough to refuse it.
pub(crate) fn read_bounded(stream: impl Read, max_bytes: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    stream.take(max_bytes + 1).read_to_end(&mut bytes).map(|_| bytes)
}

/// A file that is no larger than the limit's ceiling.
pub(crate) fn read(path: &Path, limit: Limit) -> Result<Vec<u8>, CliError> {
    read_within(path, limit, limit.row().ceiling).map_err(CliError::cannot(format!("read {}", path.display())))
}

/// A file that is no larger than `most`, which is the limit's figure.
pub(crate) fn read_within(path: &Path, limit: Limit, max_bytes: u64) -> io::Result<Vec<u8>> {
    match weir_files::read(path, max_bytes) {
        Err(error) if error.kind() == ErrorKind::FileTooLarge => Err(too_large(limit, max_bytes)),
        outcome => outcome,
    }
}

pub(crate) fn too_large(limit: Limit, max_bytes: u64) -> io::Error {
    io::Error::new(ErrorKind::FileTooLarge, format!("it is larger than {} ({})", limit.id(), limit.quantity(max_bytes)))
}
