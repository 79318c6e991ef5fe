//! Making an image, without root: from Debian's packages, or from a tarball.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, RenameFlags};
use rustix::io::Errno;

use super::{FORMAT, Fallback, ImageStore, KERNEL, MODULES, RECORD, ROOT, Record};
use crate::error::{StepContext, VmError};
use crate::guest::MODULE_NAMES;
use crate::initramfs::Archive;
use crate::tools::{FAKEROOT, MKE2FS, MMDEBSTRAP, SHA256SUM, TAR};

const SUITE: &str = "bookworm";
const KERNEL_PACKAGE: &str = "linux-image-cloud-amd64";
const PACKAGES: [&str; 6] = ["ca-certificates", "curl", "git", "python3", "python3-pip", "python3-venv"];
const LEFT_OUT: [&str; 3] = [
    "--dpkgopt=path-exclude=/usr/share/locale/*/*",
    "--dpkgopt=path-exclude=/usr/share/man/*/*",
    "--dpkgopt=path-exclude=/usr/share/doc/*/changelog*",
];

/// Run in one `fakeroot`, which remembers the owners and device nodes that an ordinary user cannot make.
const TO_EXT4: &str = r#"
    "$1" --extract --force-local --numeric-owner --preserve-permissions --file "$3" --directory "$4"
    [ -e "$4/bin/sh" ] || [ -L "$4/bin/sh" ] || [ -L "$4/bin" ] || exit "$6"
    files=$(find "$4" -printf . | wc -c) kib=$(du -sk --apparent-size "$4" | cut -f1)
    "$2" -q -t ext4 -b 4096 -m 0 -O ^has_journal -N $((files + 1024)) -d "$4" "$5" $((kib * 11 / 10 + files * 5 + 16384))k >/dev/null
"#;
const NOT_ROOT: i32 = 42;

/// Where an image's files come from.
pub enum ImageSource {
    /// Debian with Python, and these packages too.
    Debian(Vec<String>),
    /// A root file system, as `docker export` writes it. `-` is standard input.
    Tarball(PathBuf),
}

impl ImageStore {
    /// Makes an image, which takes the place of any with its name. `progress` is told of each step as it begins.
    pub fn build(
        &self,
        name: &str,
        recipe: &ImageSource,
        mirror: Option<&str>,
        progress: impl Fn(&str),
    ) -> Result<(), VmError> {
        let path = self.path(name)?;
        let (tar, mke2fs, _) = (TAR.find()?, MKE2FS.find()?, FAKEROOT.find()?);
        let (draft, _lock) = self.draft(&progress).step_at("write to", &self.0)?;
        let (image, files) = (draft.0.join("image"), draft.0.join("files"));
        [&image, &files].into_iter().try_for_each(fs::create_dir).step_at("write to", &draft.0)?;

        let tarball = match recipe {
            ImageSource::Tarball(tarball) => tarball.clone(),
            ImageSource::Debian(more) => {
                progress("installing Debian");
                let packages: Vec<_> = PACKAGES.into_iter().chain(more.iter().map(String::as_str)).collect();
                bootstrap("essential", &packages.join(","), mirror, &draft.0.join("root.tar"))?
            }
        };
        progress("making the file system");
        let made = FAKEROOT.run(|fakeroot| {
            fakeroot.env("FAKEROOTDONTTRYCHOWN", "1").args(["--", "sh", "-ec", TO_EXT4, "sh"]);
            fakeroot.args([&tar, &mke2fs, &tarball, &files, &image.join(ROOT)]).arg(NOT_ROOT.to_string())
        });
        match made {
            Err(VmError::ToolFailed(_, status)) if status.code() == Some(NOT_ROOT) => {
                return Err(VmError::NotRootFilesystem);
            }
            Err(VmError::ToolFailed(_, status)) => return Err(VmError::ToolFailed("unpacking the tarball", status)),
            other => other?,
        }
        match (recipe, self.open(ImageStore::DEFAULT)) {
            (ImageSource::Tarball(_), Ok(usual)) => {
                progress("taking the default image's kernel");
                [KERNEL, MODULES]
                    .into_iter()
                    .try_for_each(|name| usual.lend(name, &image, Fallback::Copy))
                    .step("copy the kernel")?;
            }
            _ => {
                progress("fetching the kernel");
                fetch_kernel(mirror, &draft.0, &image)?;
            }
        }
        progress("computing the digest");
        seal(&image, digest(&image, &draft.0)?).and_then(|()| publish(&image, &path)).step_at("write", &path)
    }

    /// An empty directory to work in. There is one, under a lock, so what a killed build left is cleared by the next.
    fn draft(&self, progress: impl Fn(&str)) -> io::Result<(Draft, File)> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.0)?;
        let lock = File::open(&self.0)?;
        if lock.try_lock().is_err() {
            progress("waiting for another build to end");
            lock.lock()?;
        }
        let path = std::path::absolute(self.0.join(".draft"))?;
        let _ = fs::remove_dir_all(&path);
        DirBuilder::new().mode(0o700).create(&path)?;
        Ok((Draft(path), lock))
    }
}

struct Draft(PathBuf);

impl Drop for Draft {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}

/// mmdebstrap shows its own progress. It writes through a descriptor, as it may work under another uid.
fn bootstrap(variant: &str, packages: &str, mirror: Option<&str>, tarball: &Path) -> Result<PathBuf, VmError> {
    let output = File::create(tarball).step_at("write", tarball)?;
    let options = [format!("--variant={variant}"), format!("--include={packages}")];
    MMDEBSTRAP.run(|tool| tool.args(options).args(LEFT_OUT).args(["--", SUITE, "-"]).args(mirror).stdout(output))?;
    Ok(tarball.into())
}

fn fetch_kernel(mirror: Option<&str>, draft: &Path, image: &Path) -> Result<(), VmError> {
    let tarball = bootstrap("extract", KERNEL_PACKAGE, mirror, &draft.join("kernel.tar"))?;
    TAR.run(|tar| {
        tar.args(["--extract", "--force-local", "--no-same-owner", "--wildcards", "--file"]).arg(&tarball);
        tar.args(["--transform=s,.*/,,", "--transform=s,^vmlinuz-.*,vmlinuz,", "--directory"]).arg(draft);
        tar.arg("./boot/vmlinuz-*").args(MODULE_NAMES.map(|name| format!("*/{name}.ko")))
    })?;
    let pack = || {
        let mut archive = Archive(File::create(image.join(MODULES))?);
        for name in MODULE_NAMES.map(|name| format!("{name}.ko")) {
            archive.file(&name, &fs::read(draft.join(&name))?)?;
        }
        fs::rename(draft.join("vmlinuz"), image.join(KERNEL))
    };
    pack().step("pack the kernel")
}

fn digest(image: &Path, draft: &Path) -> Result<String, VmError> {
    let (all, whole) = (draft.join("sums"), draft.join("sum"));
    let sum = |names: &[&Path], to: &Path| {
        let output = File::create(to).step_at("write", to)?;
        SHA256SUM.run(|tool| tool.current_dir(image).args(names).stdout(output))
    };
    sum(&[ROOT, KERNEL, MODULES].map(Path::new), &all)?;
    sum(&[&all], &whole)?;
    Ok(fs::read_to_string(&whole).step_at("read", &whole)?.chars().filter(char::is_ascii_hexdigit).take(64).collect())
}

fn seal(image: &Path, digest: String) -> io::Result<()> {
    for name in [ROOT, KERNEL, MODULES] {
        let file = File::open(image.join(name))?;
        file.set_permissions(Permissions::from_mode(0o444))?;
        file.sync_all()?;
    }
    let record = File::create(image.join(RECORD))?;
    serde_json::to_writer(&record, &Record { format: FORMAT, digest })?;
    record.sync_all()?;
    File::open(image)?.sync_all()
}

/// An older image ends up in the draft, and goes with it.
fn publish(image: &Path, path: &Path) -> io::Result<()> {
    match rustix::fs::renameat_with(CWD, image, CWD, path, RenameFlags::EXCHANGE) {
        Err(Errno::NOENT) => fs::rename(image, path),
        other => Ok(other?),
    }
}
