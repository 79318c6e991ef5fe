//! What a guest boots into: this binary with its own loader and libraries, so that any image will do.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::FileExt;

use rustix::fs::MemfdFlags;
use weir_sys::loader::{Library, loaded_libraries};

use super::guest::{BOOT_FILE, OWN_FILES};
use super::message::{Boot, GuestAccount};

/// A cpio archive in the kernel's `newc` form, which needs no trailer and can follow another.
pub(super) struct Archive(pub(super) File);

/// The archive, in memory, and the words that run the binary in it.
pub(super) fn build(
    mut modules: &File,
    account: &GuestAccount,
    processes: u64,
    is_recoverable: bool,
) -> io::Result<(File, Vec<String>)> {
    let mut archive = Archive(rustix::fs::memfd_create("initramfs", MemfdFlags::CLOEXEC)?.into());
    io::copy(&mut modules, &mut archive.0)?;
    archive.header(OWN_FILES, libc::S_IFDIR | 0o755, 0)?;
    let mut program = vec![format!("{OWN_FILES}/weir")];
    archive.program(&program[0], &File::open("/proc/self/exe")?)?;
    for Library { path, is_loader } in loaded_libraries() {
        let name = format!("{OWN_FILES}/{}", path.file_name().unwrap_or_default().display());
        archive.program(&name, &File::open(&path)?)?;
        if is_loader {
            program.splice(..0, [name, "--library-path".into(), OWN_FILES.into()]);
        }
    }
    let boot = Boot { account: account.clone(), processes, is_recoverable, program };
    archive.file(BOOT_FILE, &serde_json::to_vec(&boot)?)?;
    Ok((archive.0, boot.program))
}

impl Archive {
    pub(super) fn file(&mut self, name: &str, contents: &[u8]) -> io::Result<()> {
        self.header(name, libc::S_IFREG | 0o644, contents.len() as u64)?;
        self.0.write_all(contents)?;
        self.pad(contents.len() as u64)
    }

    /// Leaves out symbols and debugging sections, which the guest would copy at boot and hold in every snapshot.
    fn program(&mut self, name: &str, file: &File) -> io::Result<()> {
        let size = loaded_size(file)?;
        self.header(name, libc::S_IFREG | 0o755, size)?;
        if io::copy(&mut file.take(size), &mut self.0)? < size {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        self.pad(size)
    }

    fn header(&mut self, name: &str, mode: u32, size: u64) -> io::Result<()> {
        let name = name.trim_start_matches('/');
        let fields = [0, mode.into(), 0, 0, 1, 0, size, 0, 0, 0, 0, name.len() as u64 + 1, 0];
        let header = format!("070701{}{name}\0", fields.map(|field| format!("{field:08x}")).concat());
        self.0.write_all(header.as_bytes())?;
        self.pad(header.len() as u64)
    }

    fn pad(&mut self, length: u64) -> io::Result<()> {
        self.0.write_all(&[0; 3][..(length.wrapping_neg() % 4) as usize])
    }
}

/// Where the last segment of a 64-bit ELF file ends.
fn loaded_size(file: &File) -> io::Result<u64> {
    let field = |at: u64, width: usize| {
        let mut bytes = [0; 8];
        file.read_exact_at(&mut bytes[..width], at).map(|()| u64::from_le_bytes(bytes))
    };
    let (table, entry_size, entries) = (field(32, 8)?, field(54, 2)?, field(56, 2)?);
    let mut ends = (0..entries).map(|n| table + n * entry_size).map(|at| Ok(field(at + 8, 8)? + field(at + 32, 8)?));
    ends.try_fold(0, |size, end: io::Result<u64>| Ok(end?.max(size)))
}
