//! A suspended guest's memory: a line of JSON, then what QEMU wrote.
//!
//! Old memory over a newer disk corrupts the disk, so a snapshot is good for one start. It is removed before the
//! guest runs, and it names the disk's generation, which every start raises, so that a copy is no good either.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use weir_limits::backend::FILE_BYTES;
use weir_limits::vm::MESSAGE_BYTES;

use super::disk::sync_directory_of;
use super::message;
use super::qemu::Hardware;

const FORMAT: u32 = 1;

/// Everything that saved memory takes for granted.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Binding {
    /// The guest's init is the weir that booted it.
    weir: String,
    generation: u64,
    image: String,
    hardware: Hardware,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Header {
    format: u32,
    binding: Binding,
    /// QEMU's versioned name for the machine, which a newer QEMU still knows.
    pub(super) machine: String,
    /// What the supervisor asked to have kept.
    pub(super) memo: String,
}

/// The place for one disk's snapshot.
pub(super) struct Slot {
    path: PathBuf,
    generation_file: PathBuf,
    binding: Binding,
}

/// A snapshot that is being written, and is gone unless it is published.
pub(super) struct Draft {
    pub(super) file: File,
    path: PathBuf,
}

impl Slot {
    pub(super) fn new(path: &Path, image: &str, hardware: Hardware) -> io::Result<Slot> {
        let generation_file = path.with_file_name("generation");
        let generation = match weir_files::read_to_string(&generation_file, MESSAGE_BYTES.row().default) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => 0,
            text => text?.trim().parse().map_err(io::Error::other)?,
        };
        let weir = format!("{} {}", env!("CARGO_PKG_VERSION"), message::VERSION);
        let _ = fs::remove_file(path.with_extension("new"));
        Ok(Slot {
            path: path.into(),
            generation_file,
            binding: Binding { weir, generation, image: image.into(), hardware },
        })
    }

    /// The snapshot, at the start of QEMU's part, or why it cannot be used.
    pub(super) fn open(&self) -> Option<Result<(Header, File), &'static str>> {
        let mut file = BufReader::new(match weir_files::open(&self.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return None,
            Err(_) => return Some(Err("its snapshot cannot be read")),
            Ok(file) => file,
        });
        let mut line = Vec::new();
        let found = (&mut file).take(FILE_BYTES.row().default).read_until(b'\n', &mut line).ok().and_then(|length| {
            let mut file = file.into_inner();
            file.seek(SeekFrom::Start(length as u64)).ok()?;
            Some((serde_json::from_slice::<Header>(&line).ok()?, file))
        });
        let Some((header, file)) = found else { return Some(Err("its snapshot is damaged")) };
        let (then, now) = (&header.binding, &self.binding);
        Some(match () {
            () if header.format != FORMAT || then.weir != now.weir => Err("another version of weir suspended it"),
            () if then.generation != now.generation => Err("its disk has been used since the snapshot was taken"),
            () if then.image != now.image => Err("its image is not the one that it was suspended with"),
            () if then != now => Err("its memory, its processors or the use of KVM has changed"),
            () => Ok((header, file)),
        })
    }

    /// Must return before the guest runs.
    pub(super) fn spend(&mut self) -> io::Result<()> {
        match fs::remove_file(&self.path) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
            _ => self.binding.generation += 1,
        }
        weir_files::replace(&self.generation_file, format!("{}\n", self.binding.generation), 0o600)
    }

    pub(super) fn draft(&self, machine: String, memo: String) -> io::Result<Draft> {
        let path = self.path.with_extension("new");
        let file = File::options().write(true).create_new(true).mode(0o600).open(&path)?;
        let mut draft = Draft { file, path };
        let mut line = serde_json::to_vec(&Header { format: FORMAT, binding: self.binding.clone(), machine, memo })?;
        line.push(b'\n');
        draft.file.write_all(&line).map(|()| draft)
    }

    /// Only once the draft and the disk are synced, and QEMU has gone.
    pub(super) fn publish(&self, draft: Draft) -> io::Result<()> {
        fs::rename(&draft.path, &self.path)?;
        sync_directory_of(&self.path)
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_snapshot_is_valid_once_and_only_for_the_same_disk_image_and_hardware() {
        let scratch = tempfile::tempdir().unwrap();
        let path = scratch.path().join("snapshot");
        let hardware = Hardware { mebibytes: 512, cpus: 1, kvm: false };
        let refusal = |image, hardware| Slot::new(&path, image, hardware).unwrap().open().unwrap().err();
        let mut slot = Slot::new(&path, "a", hardware).unwrap();
        slot.spend().unwrap();
        let mut draft = slot.draft("pc".into(), "two\nlines".into()).unwrap();
        draft.file.write_all(b"memory").unwrap();
        assert!(slot.open().is_none());
        slot.publish(draft).unwrap();

        let (header, file) = slot.open().unwrap().unwrap();
        assert_eq!((&*header.memo, &*io::read_to_string(file).unwrap()), ("two\nlines", "memory"));
        assert_eq!(refusal("a", hardware), None);
        assert!(refusal("b", hardware).unwrap().contains("image"));
        assert!(refusal("a", Hardware { cpus: 2, ..hardware }).unwrap().contains("processors"));

        let copy = fs::read(&path).unwrap();
        slot.spend().unwrap();
        assert!(slot.open().is_none());
        fs::write(&path, &copy).unwrap();
        assert!(refusal("a", hardware).unwrap().contains("disk has been used"));
        fs::write(&path, &copy[..20]).unwrap();
        assert!(refusal("a", hardware).unwrap().contains("damaged"));
    }
}
