//! Reading a file or standard input within a limit, with an error that names the limit.

use std::io::{self, ErrorKind, Read};
use std::path::Path;

use weir_limits::Limit;

use crate::Failure;

/// At most one byte more than `most`, which is enough to refuse it.
pub(crate) fn start_of(stream: impl Read, most: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    stream.take(most + 1).read_to_end(&mut bytes).map(|_| bytes)
}

/// A file that is no larger than the limit's ceiling.
pub(crate) fn read(path: &Path, limit: Limit) -> Result<Vec<u8>, Failure> {
    read_within(path, limit, limit.row().ceiling).map_err(Failure::to(format!("read {}", path.display())))
}

/// A file that is no larger than `most`, which is the limit's figure.
pub(crate) fn read_within(path: &Path, limit: Limit, most: u64) -> io::Result<Vec<u8>> {
    match weir_files::read(path, most) {
        Err(error) if error.kind() == ErrorKind::FileTooLarge => Err(too_large(limit, most)),
        outcome => outcome,
    }
}

pub(crate) fn too_large(limit: Limit, most: u64) -> io::Error {
    io::Error::new(ErrorKind::FileTooLarge, format!("it is larger than {} ({})", limit.id(), limit.figure(most)))
}
