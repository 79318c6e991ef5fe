//! Builds the initramfs that a guest boots from.
//!
//! It holds the kernel modules and this very binary, which becomes the guest's init. A dynamically
//! linked binary brings its own loader and libraries, so init depends on nothing in the image.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::FileExt;

use rustix::fs::MemfdFlags;
use weir_sys::loader::{Library, loaded_libraries};

use crate::account::GuestAccount;
use crate::boot::{BOOT_CONFIG_FILE, BootConfig, WEIR_DIRECTORY};

/// An initramfs in memory.
pub(crate) struct Initramfs {
    pub(crate) file: File,
    /// The command that runs weir's binary from the archive.
    pub(crate) weir_command: Vec<String>,
}

impl Initramfs {
    /// Builds the initramfs, starting with `modules`, which is the image's cpio archive of kernel
    /// modules.
    ///
    /// The other arguments are the fields of the same names in [`BootConfig`].
    pub(crate) fn build(
        mut modules: &File,
        account: &GuestAccount,
        max_processes: u64,
        is_recoverable: bool,
    ) -> io::Result<Initramfs> {
        let mut file = File::from(rustix::fs::memfd_create("initramfs", MemfdFlags::CLOEXEC)?);
        io::copy(&mut modules, &mut file)?;
        let mut archive = CpioWriter(&file);
        archive.add_directory(WEIR_DIRECTORY)?;

        let binary = format!("{WEIR_DIRECTORY}/weir");
        archive.add_executable(&binary, &File::open("/proc/self/exe")?)?;

        // A statically linked binary has no libraries, and is run directly.
        let mut weir_command = Vec::new();
        for Library { path, is_loader } in loaded_libraries() {
            let name = format!(
                "{WEIR_DIRECTORY}/{}",
                path.file_name().unwrap_or_default().display()
            );
            archive.add_executable(&name, &File::open(&path)?)?;
            if is_loader {
                weir_command = vec![name, "--library-path".into(), WEIR_DIRECTORY.into()];
            }
        }
        weir_command.push(binary);

        let config = BootConfig {
            account: account.clone(),
            max_processes,
            is_recoverable,
            weir_command,
        };
        archive.add_file(BOOT_CONFIG_FILE, &serde_json::to_vec(&config)?)?;
        Ok(Initramfs {
            file,
            weir_command: config.weir_command,
        })
    }
}

/// Appends entries to a cpio archive in the `newc` format. The kernel needs no trailer, so one
/// archive can continue another.
pub(crate) struct CpioWriter<'a>(pub(crate) &'a File);

impl CpioWriter<'_> {
    const MAGIC: &'static str = "070701";

    pub(crate) fn add_file(&mut self, name: &str, contents: &[u8]) -> io::Result<()> {
        self.write_header(name, libc::S_IFREG | 0o644, contents.len() as u64)?;
        self.0.write_all(contents)?;
        self.write_padding(contents.len() as u64)
    }

    fn add_directory(&mut self, name: &str) -> io::Result<()> {
        self.write_header(name, libc::S_IFDIR | 0o755, 0)
    }

    /// Adds an ELF file without its symbols and debugging sections, which the guest would copy at
    /// boot and keep in every snapshot.
    fn add_executable(&mut self, name: &str, elf: &File) -> io::Result<()> {
        let size = end_of_segments(elf)?;
        self.write_header(name, libc::S_IFREG | 0o755, size)?;
        if io::copy(&mut elf.take(size), &mut self.0)? < size {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        self.write_padding(size)
    }

    fn write_header(&mut self, name: &str, mode: u32, size: u64) -> io::Result<()> {
        let name = name.trim_start_matches('/');
        let name_size = name.len() as u64 + 1;
        // The fields are the inode, mode, uid, gid, link count, mtime, size, four device numbers,
        // name size and checksum.
        let fields = [0, mode.into(), 0, 0, 1, 0, size, 0, 0, 0, 0, name_size, 0];
        let hex_fields = fields.map(|field| format!("{field:08x}")).concat();
        let header = format!("{}{hex_fields}{name}\0", Self::MAGIC);
        self.0.write_all(header.as_bytes())?;
        self.write_padding(header.len() as u64)
    }

    /// Pads a header or a body of `length` bytes to a multiple of four bytes.
    fn write_padding(&mut self, length: u64) -> io::Result<()> {
        let padding = (length.wrapping_neg() % 4) as usize;
        self.0.write_all(&[0; 3][..padding])
    }
}

/// Returns the file offset at which the last segment of a 64-bit little-endian ELF file ends.
fn end_of_segments(elf: &File) -> io::Result<u64> {
    // Offsets of fields in the ELF header.
    const E_PHOFF: u64 = 32;
    const E_PHENTSIZE: u64 = 54;
    const E_PHNUM: u64 = 56;
    // Offsets of fields in a program header.
    const P_OFFSET: u64 = 8;
    const P_FILESZ: u64 = 32;

    let read_field = |offset: u64, width: usize| {
        let mut bytes = [0; size_of::<u64>()];
        elf.read_exact_at(&mut bytes[..width], offset)?;
        io::Result::Ok(u64::from_le_bytes(bytes))
    };
    let table_offset = read_field(E_PHOFF, size_of::<u64>())?;
    let header_size = read_field(E_PHENTSIZE, size_of::<u16>())?;
    let header_count = read_field(E_PHNUM, size_of::<u16>())?;

    let mut end = 0;
    for index in 0..header_count {
        let header = table_offset + index * header_size;
        let segment_offset = read_field(header + P_OFFSET, size_of::<u64>())?;
        let segment_size = read_field(header + P_FILESZ, size_of::<u64>())?;
        end = end.max(segment_offset + segment_size);
    }
    Ok(end)
}
