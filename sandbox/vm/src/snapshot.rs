//! The snapshot file of a suspended guest: one line of JSON, followed by QEMU's migration stream.
//!
//! Restoring old memory over a newer disk corrupts the disk, so a snapshot is valid for only one
//! start. It is deleted before the guest runs. It also records the disk's generation, which every
//! start increments, so that a copy of the file is rejected too.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use weir_limits::backend::FILE_BYTES;
use weir_limits::vm::MESSAGE_BYTES;

use crate::disk::rename_durably;
use crate::message::PROTOCOL_VERSION;
use crate::qemu::Hardware;

const SNAPSHOT_FORMAT: u32 = 1;

// weir writes both of these itself, so the bounds only guard against a damaged file. Each borrows a
// limit that is ample.
const MAX_GENERATION_FILE_BYTES: u64 = MESSAGE_BYTES.row().default;
const MAX_HEADER_BYTES: u64 = FILE_BYTES.row().default;

/// Everything that must be unchanged for saved memory to be valid.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Preconditions {
    /// The versions of weir and of the protocol between host and guest. The guest's init is the
    /// weir that booted it.
    #[serde(rename = "weir")]
    weir_version: String,
    /// The number of times that a guest has started on this disk.
    #[serde(rename = "generation")]
    disk_generation: u64,
    #[serde(rename = "image")]
    image_digest: String,
    hardware: Hardware,
}

/// The first line of a snapshot file.
#[derive(Serialize, Deserialize)]
pub(crate) struct SnapshotHeader {
    format: u32,
    #[serde(rename = "binding")]
    preconditions: Preconditions,
    /// QEMU's versioned machine type, which a newer QEMU can still emulate.
    #[serde(rename = "machine")]
    pub(crate) machine_type: String,
    /// Opaque state that the supervisor stored with the guest's memory.
    #[serde(rename = "memo")]
    pub(crate) supervisor_state: String,
}

/// A valid snapshot that is open for restoring.
pub(crate) struct Snapshot {
    pub(crate) header: SnapshotHeader,
    /// The file, positioned at the start of QEMU's migration stream.
    pub(crate) memory: File,
}

/// The reason that an existing snapshot cannot be restored.
#[derive(Debug, PartialEq, thiserror::Error)]
pub(crate) enum UnusableSnapshot {
    #[error("its snapshot cannot be read")]
    Unreadable,
    #[error("its snapshot is damaged")]
    Damaged,
    #[error("another version of weir suspended it")]
    OtherVersion,
    #[error("its disk has been used since the snapshot was taken")]
    DiskChanged,
    #[error("its image is not the one that it was suspended with")]
    ImageChanged,
    #[error("its memory, its processors or the use of KVM has changed")]
    HardwareChanged,
}

/// Manages the one snapshot that a disk can have, and the disk's generation.
pub(crate) struct SnapshotStore {
    path: PathBuf,
    generation_path: PathBuf,
    preconditions: Preconditions,
}

/// A snapshot that is being written under a temporary name. It is deleted on drop, unless it has
/// been committed.
pub(crate) struct PendingSnapshot {
    pub(crate) file: File,
    temporary_path: PathBuf,
}

impl SnapshotStore {
    /// Reads the disk's generation from the file beside `path`, and deletes any half-written
    /// snapshot.
    pub(crate) fn new(
        path: &Path,
        image_digest: &str,
        hardware: Hardware,
    ) -> io::Result<SnapshotStore> {
        let generation_path = path.with_file_name("generation");
        let disk_generation =
            match weir_files::read_to_string(&generation_path, MAX_GENERATION_FILE_BYTES) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => 0,
                text => text?.trim().parse().map_err(io::Error::other)?,
            };
        let _ = fs::remove_file(path.with_extension("new"));

        let weir_version = format!("{} {PROTOCOL_VERSION}", env!("CARGO_PKG_VERSION"));
        let preconditions = Preconditions {
            weir_version,
            disk_generation,
            image_digest: image_digest.into(),
            hardware,
        };
        Ok(SnapshotStore {
            path: path.into(),
            generation_path,
            preconditions,
        })
    }

    /// Opens the snapshot and checks that it is still valid. Returns `None` if there is no
    /// snapshot.
    pub(crate) fn open(&self) -> Result<Option<Snapshot>, UnusableSnapshot> {
        let file = match weir_files::open(&self.path) {
            Ok(file) => file,
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            Err(_) => return Err(UnusableSnapshot::Unreadable),
        };
        let snapshot = read_header(file).map_err(|_| UnusableSnapshot::Damaged)?;

        let saved = &snapshot.header.preconditions;
        let current = &self.preconditions;
        if snapshot.header.format != SNAPSHOT_FORMAT || saved.weir_version != current.weir_version {
            Err(UnusableSnapshot::OtherVersion)
        } else if saved.disk_generation != current.disk_generation {
            Err(UnusableSnapshot::DiskChanged)
        } else if saved.image_digest != current.image_digest {
            Err(UnusableSnapshot::ImageChanged)
        } else if saved != current {
            Err(UnusableSnapshot::HardwareChanged)
        } else {
            Ok(Some(snapshot))
        }
    }

    /// Deletes the snapshot and increments the disk's generation. This must succeed before the
    /// guest runs.
    pub(crate) fn invalidate(&mut self) -> io::Result<()> {
        if let Err(error) = fs::remove_file(&self.path)
            && error.kind() != io::ErrorKind::NotFound
        {
            return Err(error);
        }
        self.preconditions.disk_generation += 1;
        weir_files::replace(
            &self.generation_path,
            format!("{}\n", self.preconditions.disk_generation),
            0o600,
        )
    }

    /// Starts a new snapshot and writes its header. The guest's memory is to be appended to it.
    pub(crate) fn begin(
        &self,
        machine_type: String,
        supervisor_state: String,
    ) -> io::Result<PendingSnapshot> {
        let temporary_path = self.path.with_extension("new");
        let file = File::options()
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(&temporary_path)?;
        let mut pending = PendingSnapshot {
            file,
            temporary_path,
        };

        let preconditions = self.preconditions.clone();
        let header = SnapshotHeader {
            format: SNAPSHOT_FORMAT,
            preconditions,
            machine_type,
            supervisor_state,
        };
        let mut line = serde_json::to_vec(&header)?;
        line.push(b'\n');
        pending.file.write_all(&line)?;
        Ok(pending)
    }

    /// Gives a finished snapshot its real name. The snapshot and the disk must be synced, and QEMU
    /// must have exited.
    pub(crate) fn commit(&self, pending: PendingSnapshot) -> io::Result<()> {
        rename_durably(&pending.temporary_path, &self.path)
    }
}

impl Drop for PendingSnapshot {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.temporary_path);
    }
}

fn read_header(mut file: File) -> io::Result<Snapshot> {
    let mut line = Vec::new();
    let length = BufReader::new(&file)
        .take(MAX_HEADER_BYTES)
        .read_until(b'\n', &mut line)?;
    // The buffered reader has read past the line.
    file.seek(SeekFrom::Start(length as u64))?;
    Ok(Snapshot {
        header: serde_json::from_slice(&line)?,
        memory: file,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_snapshot_is_valid_once_and_only_for_the_same_disk_image_and_hardware() {
        let scratch = tempfile::tempdir().unwrap();
        let path = scratch.path().join("snapshot");
        let hardware = Hardware {
            mebibytes: 512,
            cpus: 1,
            kvm: false,
        };
        let rejection = |image, hardware| {
            let opened = SnapshotStore::new(&path, image, hardware).unwrap().open();
            opened
                .map(|snapshot| snapshot.expect("the file exists"))
                .err()
        };

        let mut store = SnapshotStore::new(&path, "a", hardware).unwrap();
        store.invalidate().unwrap();
        let mut pending = store.begin("pc".into(), "two\nlines".into()).unwrap();
        pending.file.write_all(b"memory").unwrap();
        assert!(store.open().unwrap().is_none());
        store.commit(pending).unwrap();

        let snapshot = store.open().unwrap().unwrap();
        assert_eq!(snapshot.header.supervisor_state, "two\nlines");
        assert_eq!(io::read_to_string(snapshot.memory).unwrap(), "memory");
        assert_eq!(rejection("a", hardware), None);
        assert_eq!(
            rejection("b", hardware),
            Some(UnusableSnapshot::ImageChanged)
        );
        assert_eq!(
            rejection(
                "a",
                Hardware {
                    cpus: 2,
                    ..hardware
                }
            ),
            Some(UnusableSnapshot::HardwareChanged)
        );

        let copy = fs::read(&path).unwrap();
        store.invalidate().unwrap();
        assert!(store.open().unwrap().is_none());
        fs::write(&path, &copy).unwrap();
        assert_eq!(
            rejection("a", hardware),
            Some(UnusableSnapshot::DiskChanged)
        );
        let part_of_the_header = &copy[..20];
        fs::write(&path, part_of_the_header).unwrap();
        assert_eq!(rejection("a", hardware), Some(UnusableSnapshot::Damaged));
    }
}
