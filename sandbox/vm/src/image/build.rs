//! Builds an image without root privileges, from Debian's packages or from a tarball.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, RenameFlags};
use rustix::io::Errno;

use super::files::{self, KERNEL_FILE, LinkFallback, MODULES_FILE, ROOT_FILE};
use super::store::ImageStore;
use crate::boot::KERNEL_MODULES;
use crate::error::{ErrorContext, VmError};
use crate::initramfs::CpioWriter;
use crate::tools::{FAKEROOT, MKE2FS, MMDEBSTRAP, TAR};

const DEBIAN_SUITE: &str = "bookworm";
const KERNEL_PACKAGE: &str = "linux-image-cloud-amd64";
const BASE_PACKAGES: [&str; 6] = [
    "ca-certificates",
    "curl",
    "git",
    "python3",
    "python3-pip",
    "python3-venv",
];
/// The options that keep translations and most documentation out of the image.
const EXCLUDE_OPTIONS: [&str; 3] = [
    "--dpkgopt=path-exclude=/usr/share/locale/*/*",
    "--dpkgopt=path-exclude=/usr/share/man/*/*",
    "--dpkgopt=path-exclude=/usr/share/doc/*/changelog*",
];

/// A shell script that unpacks a tarball and packs its files into an ext4 image with a little space
/// to spare.
///
/// The image gets 1024 spare inodes. Its size is the data plus 10%, 5 KiB for each file's inode and
/// last block, and 16 MiB.
///
/// All of it runs under one `fakeroot`, which remembers the owners and device nodes that an
/// ordinary user cannot create.
const TARBALL_TO_EXT4: &str = r#"
    tar=$1 mke2fs=$2 tarball=$3 root=$4 output=$5 not_root_status=$6
    "$tar" --extract --force-local --numeric-owner --preserve-permissions \
        --file "$tarball" --directory "$root"
    [ -e "$root/bin/sh" ] || [ -L "$root/bin/sh" ] || [ -L "$root/bin" ] ||
        exit "$not_root_status"
    files=$(find "$root" -printf . | wc -c)
    kib=$(du -sk --apparent-size "$root" | cut -f1)
    "$mke2fs" -q -t ext4 -b 4096 -m 0 -O ^has_journal -N $((files + 1024)) \
        -d "$root" "$output" $((kib * 11 / 10 + files * 5 + 16384))k >/dev/null
"#;
/// The status with which that script exits if the tarball is not a root file system.
const EXIT_NOT_ROOT_FILESYSTEM: i32 = 42;

/// Tells where an image's files come from.
pub enum ImageSource {
    /// A Debian installation with Python, and with these extra packages.
    Debian(Vec<String>),
    /// A tarball of a root file system, as `docker export` writes it. The path `-` means standard
    /// input.
    Tarball(PathBuf),
}

impl ImageStore {
    /// Builds an image, and atomically replaces any image of the same name.
    ///
    /// `mirror` is the Debian mirror to download from. `progress` is called with a description of
    /// each step as it begins.
    pub fn build(
        &self,
        name: &str,
        source: &ImageSource,
        mirror: Option<&str>,
        progress: impl Fn(&str),
    ) -> Result<(), VmError> {
        let destination = self.image_path(name)?;
        // A missing tool is reported before the slow steps.
        for tool in [TAR, MKE2FS, FAKEROOT] {
            tool.find()?;
        }
        let workspace = BuildDirectory::acquire(&self.directory, &progress)
            .context_at("write to", &self.directory)?;
        let image_dir = workspace.create_subdirectory("image")?;
        let unpack_dir = workspace.create_subdirectory("files")?;

        let tarball = match source {
            ImageSource::Tarball(tarball) => tarball.clone(),
            ImageSource::Debian(extra_packages) => {
                progress("installing Debian");
                let packages: Vec<_> = BASE_PACKAGES
                    .into_iter()
                    .chain(extra_packages.iter().map(String::as_str))
                    .collect();
                let tarball = workspace.path.join("root.tar");
                bootstrap_debian("essential", &packages.join(","), mirror, &tarball)?;
                tarball
            }
        };
        progress("making the file system");
        tarball_to_ext4(&tarball, &unpack_dir, &image_dir.join(ROOT_FILE))?;

        if matches!(source, ImageSource::Tarball(_))
            && let Ok(default_image) = self.open(ImageStore::DEFAULT)
        {
            progress("taking the default image's kernel");
            for name in [KERNEL_FILE, MODULES_FILE] {
                default_image
                    .link_file(name, &image_dir, LinkFallback::Copy)
                    .context("copy the kernel")?;
            }
        } else {
            progress("fetching the kernel");
            download_kernel(mirror, &workspace.path)?;
            pack_kernel(&workspace.path, &image_dir).context("pack the kernel")?;
        }

        progress("computing the digest");
        files::finalize(&image_dir).context_at("write", &destination)?;
        publish(&image_dir, &destination).context_at("write", &destination)
    }
}

/// The scratch directory of a build, which is deleted on drop.
///
/// A store has only one, under a lock, so each build clears whatever a killed build left behind.
struct BuildDirectory {
    path: PathBuf,
    _lock: File,
}

impl BuildDirectory {
    fn acquire(store_dir: &Path, progress: impl Fn(&str)) -> io::Result<BuildDirectory> {
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(store_dir)?;
        let lock = File::open(store_dir)?;
        if lock.try_lock().is_err() {
            progress("waiting for another build to end");
            lock.lock()?;
        }

        let path = std::path::absolute(store_dir.join(".draft"))?;
        let _ = fs::remove_dir_all(&path);
        DirBuilder::new().mode(0o700).create(&path)?;
        Ok(BuildDirectory { path, _lock: lock })
    }

    fn create_subdirectory(&self, name: &str) -> Result<PathBuf, VmError> {
        let path = self.path.join(name);
        fs::create_dir(&path).context_at("write to", &self.path)?;
        Ok(path)
    }
}

impl Drop for BuildDirectory {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.path);
    }
}

/// Runs mmdebstrap, which shows its own progress, to install `packages` into a new tarball.
fn bootstrap_debian(
    variant: &str,
    packages: &str,
    mirror: Option<&str>,
    tarball: &Path,
) -> Result<(), VmError> {
    // The tarball is passed as standard output, because mmdebstrap may work under a uid that cannot
    // open the path.
    let output = File::create(tarball).context_at("write", tarball)?;
    MMDEBSTRAP.run(|mmdebstrap| {
        mmdebstrap
            .arg(format!("--variant={variant}"))
            .arg(format!("--include={packages}"))
            .args(EXCLUDE_OPTIONS);
        mmdebstrap
            .args(["--", DEBIAN_SUITE, "-"])
            .args(mirror)
            .stdout(output)
    })
}

fn tarball_to_ext4(tarball: &Path, unpack_dir: &Path, output: &Path) -> Result<(), VmError> {
    let tar = TAR.find()?;
    let mke2fs = MKE2FS.find()?;
    let outcome = FAKEROOT.run(|fakeroot| {
        fakeroot
            .env("FAKEROOTDONTTRYCHOWN", "1")
            .args(["--", "sh", "-ec", TARBALL_TO_EXT4, "sh"]);
        fakeroot
            .args([&tar, &mke2fs, tarball, unpack_dir, output])
            .arg(EXIT_NOT_ROOT_FILESYSTEM.to_string())
    });
    match outcome {
        Err(VmError::ToolFailed(_, status)) if status.code() == Some(EXIT_NOT_ROOT_FILESYSTEM) => {
            Err(VmError::NotRootFilesystem)
        }
        Err(VmError::ToolFailed(_, status)) => {
            Err(VmError::ToolFailed("unpacking the tarball", status))
        }
        other => other,
    }
}

/// Downloads Debian's cloud kernel, and extracts `vmlinuz` and the modules that a guest needs into
/// `directory`.
fn download_kernel(mirror: Option<&str>, directory: &Path) -> Result<(), VmError> {
    let tarball = directory.join("kernel.tar");
    bootstrap_debian("extract", KERNEL_PACKAGE, mirror, &tarball)?;
    TAR.run(|tar| {
        tar.args([
            "--extract",
            "--force-local",
            "--no-same-owner",
            "--wildcards",
            "--file",
        ])
        .arg(&tarball);
        tar.args([
            "--transform=s,.*/,,",
            "--transform=s,^vmlinuz-.*,vmlinuz,",
            "--directory",
        ])
        .arg(directory);
        tar.arg("./boot/vmlinuz-*")
            .args(KERNEL_MODULES.map(|name| format!("*/{name}.ko")))
    })
}

/// Moves a downloaded kernel into the image, and packs its modules into the image's cpio archive.
fn pack_kernel(download_dir: &Path, image_dir: &Path) -> io::Result<()> {
    let modules = File::create(image_dir.join(MODULES_FILE))?;
    let mut archive = CpioWriter(&modules);
    for name in KERNEL_MODULES.map(|name| format!("{name}.ko")) {
        archive.add_file(&name, &fs::read(download_dir.join(&name))?)?;
    }
    fs::rename(download_dir.join("vmlinuz"), image_dir.join(KERNEL_FILE))
}

/// Moves a finished image to its name. An older image is swapped into the build directory, and
/// deleted with it.
fn publish(image_dir: &Path, destination: &Path) -> io::Result<()> {
    match rustix::fs::renameat_with(CWD, image_dir, CWD, destination, RenameFlags::EXCHANGE) {
        Err(Errno::NOENT) => fs::rename(image_dir, destination),
        exchanged => Ok(exchanged?),
    }
}
