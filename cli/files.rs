//! Reading a file that may be endless.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use weir_limits::Limit;

use crate::Failure;

/// At most one byte more than `most`, which is enough to refuse it.
pub(crate) fn start_of(file: impl Read, most: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.take(most + 1).read_to_end(&mut bytes).map(|_| bytes)
}

/// A file that is no larger than the limit's ceiling.
pub(crate) fn read(path: &Path, limit: Limit) -> Result<Vec<u8>, Failure> {
    let (most, name) = (limit.row().ceiling, path.display());
    let bytes = File::open(path).and_then(|file| start_of(file, most)).map_err(Failure::to(format!("read {name}")))?;
    if bytes.len() as u64 > most {
        return Err(Failure::new(format_args!("{name} is larger than {} ({})", limit.id(), limit.figure(most))));
    }
    Ok(bytes)
}
