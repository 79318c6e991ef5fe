//! Building the sandbox's root from the plan's mounts, and moving into it.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Component, Path};

use libc::{MOUNT_ATTR_NODEV, MOUNT_ATTR_NOSUID, MOUNT_ATTR_RDONLY};
use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags};
use rustix::io::Errno;
use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags, UnmountFlags,
};

use super::program::{self, COMMAND_LINK};
use super::{Supervisor, out_of_turn};
use crate::channel::{Order, Setup};
use crate::error::{During, Error, Step};
use crate::plan::TRUST_BUNDLE;
use crate::plan::layout::{Access, Mount, Source};
use crate::sys;

/// Opens the host trees, in the order of the mounts that use them.
pub(super) fn open_trees(setup: &Setup, supervisor: &Supervisor) -> Result<Vec<OwnedFd>, Error> {
    let private = MountPropagationFlags::PRIVATE | MountPropagationFlags::REC;
    rustix::mount::mount_change("/", private).during(Step::Root)?;
    let mut trees = Vec::new();
    for mount in &setup.mounts {
        let Source::Host { path, access, .. } = &mount.source else { continue };
        let tree = if mount.handed_over {
            let (Order::Tree, mut fds) = supervisor.order()? else { return Err(out_of_turn()) };
            fds.pop().ok_or_else(out_of_turn)?
        } else {
            sys::clone_tree(path).during_at(Step::OpenTree, path)?
        };
        // A device stays writable on a read-only mount, while its owner and mode do not.
        let is_device = file_type(&tree).during_at(Step::OpenTree, path)?.is_char_device();
        let attributes = match access {
            _ if is_device => MOUNT_ATTR_NOSUID | MOUNT_ATTR_RDONLY,
            Access::Read => MOUNT_ATTR_NOSUID | MOUNT_ATTR_NODEV | MOUNT_ATTR_RDONLY,
            Access::Write => MOUNT_ATTR_NOSUID | MOUNT_ATTR_NODEV,
        };
        sys::set_mount_attributes(tree.as_fd(), attributes, true, None).during_at(Step::OpenTree, path)?;
        trees.push(tree);
    }
    Ok(trees)
}

/// The new root, before the process has moved into it.
pub(super) struct Root {
    top: OwnedFd,
    bundle: File,
    /// Memory file systems that turn read-only once everything is mounted in them.
    to_seal: Vec<OwnedFd>,
}

impl Root {
    pub(super) fn build(setup: &Setup, trees: Vec<OwnedFd>) -> Result<Root, Error> {
        let top = new_filesystem("tmpfs", &[("mode", "755")]).during(Step::Root)?;
        // Any directory would do to hang it on; this one exists wherever weir can start at all.
        rustix::mount::move_mount(&top, "", CWD, "/dev", MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH).during(Step::Root)?;
        let umask = rustix::process::umask(Mode::from_raw_mode(0o022));
        let bundle = stage(&top, Path::new(TRUST_BUNDLE), 0o444).during(Step::Root)?;
        let mut root = Root { top, bundle, to_seal: Vec::new() };
        let mut trees = trees.into_iter();
        for (number, mount) in setup.mounts.iter().enumerate() {
            let step = if mount.source == Source::Proc { Step::Proc } else { Step::Mount };
            let tree = match &mount.source {
                Source::Host { .. } => Some(trees.next().ok_or_else(out_of_turn)?),
                other => root.generate(other, number, setup.scratch_bytes).during_at(step, &mount.target)?,
            };
            root.attach(mount, tree)?;
        }
        rustix::process::umask(umask);
        let find = |name: &std::ffi::OsString| program::find(&root.top, name, &setup.workdir, &setup.env);
        if let Some(program) = setup.command.first().and_then(find) {
            rustix::fs::symlinkat(&program, &root.top, COMMAND_LINK.trim_start_matches('/')).during(Step::Root)?;
        }
        Ok(root)
    }

    pub(super) fn bundle(&self) -> &File {
        &self.bundle
    }

    /// Adds a file to a directory that is in memory.
    pub(super) fn write(&self, path: &Path, content: io::Result<Vec<u8>>) -> io::Result<()> {
        stage(&self.top, path, 0o644)?.write_all(&content?)
    }

    /// Makes this the root, and lets go of the host's.
    pub(super) fn enter(self) -> Result<(), Error> {
        // A mount cannot turn read-only while a file on it is open for writing.
        drop(self.bundle);
        for mount in self.to_seal.iter().chain([&self.top]) {
            sys::set_mount_attributes(mount.as_fd(), MOUNT_ATTR_RDONLY, false, None).during(Step::Pivot)?;
        }
        rustix::process::fchdir(&self.top).during(Step::Pivot)?;
        rustix::process::pivot_root(".", ".").during(Step::Pivot)?;
        rustix::mount::unmount(".", UnmountFlags::DETACH).during(Step::Pivot)?;
        rustix::process::chdir("/").during(Step::Pivot)
    }

    /// The detached mount for something that does not come from the host. A link needs none.
    fn generate(&mut self, source: &Source, number: usize, scratch_bytes: u64) -> io::Result<Option<OwnedFd>> {
        let staged = Path::new(TRUST_BUNDLE).with_file_name(number.to_string());
        let tree = match source {
            Source::Host { .. } | Source::Link(_) => return Ok(None),
            Source::Proc => new_filesystem("proc", &[])?,
            Source::Terminals => new_filesystem("devpts", &[("ptmxmode", "666"), ("mode", "620")])?,
            Source::Scratch { writable: true } => {
                new_filesystem("tmpfs", &[("mode", "755"), ("size", &scratch_bytes.max(1).to_string())])?
            }
            Source::Scratch { writable: false } | Source::Mask { directory: true } => {
                let mode = if matches!(source, Source::Mask { .. }) { "0" } else { "755" };
                let tree = new_filesystem("tmpfs", &[("mode", mode)])?;
                self.to_seal.push(tree.try_clone()?);
                tree
            }
            Source::Mask { directory: false } => read_only_copy(&stage(&self.top, &staged, 0)?)?,
            Source::Redirect(text) => {
                let (parent, name) = (open_parent(&self.top, &staged, true)?, number.to_string());
                rustix::fs::symlinkat(text, &parent, &name)?;
                let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
                read_only_copy(&rustix::fs::openat(&parent, &name, flags, Mode::empty())?.into())?
            }
            Source::Bundle => read_only_copy(&self.bundle)?,
            Source::File(text) => {
                let mut file = stage(&self.top, &staged, 0o444)?;
                file.write_all(text.as_bytes())?;
                read_only_copy(&file)?
            }
        };
        Ok(Some(tree))
    }

    fn attach(&self, mount: &Mount, tree: Option<OwnedFd>) -> Result<(), Error> {
        let target = &mount.target;
        let name = target.file_name().unwrap_or_default();
        let parent = open_parent(&self.top, target, mount.create).during_at(Step::MountPoint, target)?;
        if mount.create {
            let made = match (&mount.source, &tree) {
                (Source::Link(text), _) => rustix::fs::symlinkat(text, &parent, name),
                (_, Some(tree)) if file_type(tree) == Ok(FileType::Directory) => {
                    rustix::fs::mkdirat(&parent, name, Mode::from_raw_mode(0o755))
                }
                _ => rustix::fs::mknodat(&parent, name, FileType::RegularFile, Mode::from_raw_mode(0o644), 0),
            };
            unless_present(made).during_at(Step::MountPoint, target)?;
        }
        let Some(tree) = tree else { return Ok(()) };
        // A link at the end, as /etc/resolv.conf often is, is covered rather than followed.
        let attached = rustix::mount::move_mount(tree, "", parent, name, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH);
        attached.during_at(if mount.create { Step::MountPoint } else { Step::Mount }, target)
    }
}

/// Opens the directory that holds `target`. Follows no link: the sandbox's home may be full of planted ones.
fn open_parent(top: &OwnedFd, target: &Path, create: bool) -> io::Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let mut directory = top.try_clone()?;
    for component in target.parent().into_iter().flat_map(Path::components) {
        let Component::Normal(name) = component else { continue };
        directory = match rustix::fs::openat(&directory, name, flags, Mode::empty()) {
            Err(Errno::NOENT) if create => {
                unless_present(rustix::fs::mkdirat(&directory, name, Mode::from_raw_mode(0o755)))?;
                rustix::fs::openat(&directory, name, flags, Mode::empty())?
            }
            other => other?,
        };
        // An earlier run may have taken the permissions off its own home. Init still has the right to pass.
        let mode = if create { rustix::fs::fstat(&directory)?.st_mode } else { 0o700 };
        if mode & 0o700 != 0o700 {
            let _ = rustix::fs::chmodat(&directory, ".", Mode::from_raw_mode(mode | 0o700), AtFlags::empty());
        }
    }
    Ok(directory)
}

/// Creates a file under the new root.
fn stage(top: &OwnedFd, path: &Path, mode: u32) -> io::Result<File> {
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    let name = path.file_name().unwrap_or_default();
    Ok(rustix::fs::openat(open_parent(top, path, true)?, name, flags, Mode::from_raw_mode(mode))?.into())
}

fn read_only_copy(file: &File) -> io::Result<OwnedFd> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC | OpenTreeFlags::AT_EMPTY_PATH;
    let tree = rustix::mount::open_tree(file, "", flags)?;
    sys::set_mount_attributes(tree.as_fd(), MOUNT_ATTR_RDONLY, false, None)?;
    Ok(tree)
}

fn new_filesystem(kind: &str, options: &[(&str, &str)]) -> io::Result<OwnedFd> {
    let context = rustix::mount::fsopen(kind, FsOpenFlags::FSOPEN_CLOEXEC)?;
    for (key, value) in options {
        rustix::mount::fsconfig_set_string(&context, *key, *value)?;
    }
    rustix::mount::fsconfig_create(&context)?;
    let attributes = MountAttrFlags::MOUNT_ATTR_NOSUID
        | match kind {
            "devpts" => MountAttrFlags::MOUNT_ATTR_NOEXEC,
            // Nobody writes another process's memory, or the host's sysctls.
            "proc" => {
                MountAttrFlags::MOUNT_ATTR_NOEXEC | MountAttrFlags::MOUNT_ATTR_NODEV | MountAttrFlags::MOUNT_ATTR_RDONLY
            }
            _ => MountAttrFlags::MOUNT_ATTR_NODEV,
        };
    Ok(rustix::mount::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, attributes)?)
}

fn file_type(fd: &OwnedFd) -> Result<FileType, Errno> {
    Ok(FileType::from_raw_mode(rustix::fs::fstat(fd)?.st_mode))
}

fn unless_present(made: Result<(), Errno>) -> Result<(), Errno> {
    made.or_else(|error| if error == Errno::EXIST { Ok(()) } else { Err(error) })
}
