//! This module builds the sandbox's root file system from the plan's mounts, and pivots into it. It
//! runs in init, the sandbox's first process, which gets the plan from the supervisor on the host.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Component, Path};

use libc::{MOUNT_ATTR_NODEV, MOUNT_ATTR_NOSUID, MOUNT_ATTR_RDONLY};
use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags};
use rustix::io::Errno;
use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags, MountPropagationFlags, MoveMountFlags,
    OpenTreeFlags, UnmountFlags,
};
use weir_sys::mount::{clone_tree, set_mount_attributes, set_tree_attributes};

use super::channel::{SupervisorChannel, unexpected_message};
use crate::error::{Error, StepContext};
use crate::mount_table::{Access, Mount, MountSource};
use crate::program::{COMMAND_LINK, find_program};
use crate::protocol::{InitConfig, ToInit};
use crate::setup_step::SetupStep;
use crate::well_known::TRUST_BUNDLE;

/// Opens the host trees as detached mounts, in the order of the mounts that use them.
pub(super) fn open_trees(
    config: &InitConfig,
    supervisor: &SupervisorChannel,
) -> Result<Vec<OwnedFd>, Error> {
    let private = MountPropagationFlags::PRIVATE | MountPropagationFlags::REC;
    rustix::mount::mount_change("/", private).during(SetupStep::Root)?;

    let mut trees = Vec::new();
    for mount in &config.mounts {
        let MountSource::Host { path, access, .. } = &mount.source else {
            continue;
        };
        let tree = if mount.is_sent_by_supervisor {
            let (ToInit::Tree, mut fds) = supervisor.receive()? else {
                return Err(unexpected_message());
            };
            fds.pop().ok_or_else(unexpected_message)?
        } else {
            clone_tree(path).during_at(SetupStep::OpenTree, path)?
        };
        // A device stays writable on a read-only mount, while its owner and mode do not.
        let is_device = file_type(&tree)
            .during_at(SetupStep::OpenTree, path)?
            .is_char_device();
        let attributes = match access {
            _ if is_device => MOUNT_ATTR_NOSUID | MOUNT_ATTR_RDONLY,
            Access::Read => MOUNT_ATTR_NOSUID | MOUNT_ATTR_NODEV | MOUNT_ATTR_RDONLY,
            Access::Write => MOUNT_ATTR_NOSUID | MOUNT_ATTR_NODEV,
        };
        set_tree_attributes(tree.as_fd(), attributes).during_at(SetupStep::OpenTree, path)?;
        trees.push(tree);
    }
    Ok(trees)
}

/// The sandbox's root file system, before init has pivoted into it.
pub(super) struct NewRoot {
    /// The tmpfs that everything else is mounted on.
    top: OwnedFd,
    /// The trust bundle, which is written only once the supervisor has sent its CA.
    bundle: File,
    /// The tmpfs mounts that become read-only once everything is mounted in them.
    to_seal: Vec<OwnedFd>,
}

impl NewRoot {
    /// Creates the root and attaches every mount to it. `trees` is the result of [`open_trees`].
    pub(super) fn build(config: &InitConfig, trees: Vec<OwnedFd>) -> Result<NewRoot, Error> {
        let top = new_filesystem("tmpfs", &[("mode", "755")]).during(SetupStep::Root)?;
        // The root must be attached somewhere while it is built. Any directory would do, and this
        // one exists wherever weir can start at all.
        rustix::mount::move_mount(
            &top,
            "",
            CWD,
            "/dev",
            MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH,
        )
        .during(SetupStep::Root)?;

        let umask = rustix::process::umask(Mode::from_raw_mode(0o022));
        let bundle = create_file(&top, Path::new(TRUST_BUNDLE), 0o444).during(SetupStep::Root)?;
        let mut root = NewRoot {
            top,
            bundle,
            to_seal: Vec::new(),
        };
        let mut trees = trees.into_iter();
        let mut parent = None;
        for (number, mount) in config.mounts.iter().enumerate() {
            let step = if mount.source == MountSource::Proc {
                SetupStep::Proc
            } else {
                SetupStep::Mount
            };
            let tree = match &mount.source {
                MountSource::Host { .. } => Some(trees.next().ok_or_else(unexpected_message)?),
                other => root
                    .create_mount(other, number, config.scratch_bytes)
                    .during_at(step, &mount.target)?,
            };
            let opened = MountParent::open(&root.top, mount, parent.take())?;
            attach(mount, tree, &parent.insert(opened).directory)?;
        }
        rustix::process::umask(umask);

        if let Some(name) = config.command.first()
            && let Some(program) = find_program(&root.top, name, &config.workdir, &config.env)
        {
            rustix::fs::symlinkat(&program, &root.top, COMMAND_LINK.trim_start_matches('/'))
                .during(SetupStep::Root)?;
        }
        Ok(root)
    }

    /// Returns the trust bundle, open for writing.
    pub(super) fn bundle(&self) -> &File {
        &self.bundle
    }

    /// Creates a file in one of the root's tmpfs directories.
    pub(super) fn write(&self, path: &Path, content: &[u8]) -> io::Result<()> {
        create_file(&self.top, path, 0o644)?.write_all(content)
    }

    /// Makes this the process's root directory, and detaches the host's.
    pub(super) fn enter(self) -> Result<(), Error> {
        // A mount cannot turn read-only while a file on it is open for writing.
        drop(self.bundle);
        for mount in self.to_seal.iter().chain([&self.top]) {
            set_mount_attributes(mount.as_fd(), MOUNT_ATTR_RDONLY).during(SetupStep::Pivot)?;
        }

        rustix::process::fchdir(&self.top).during(SetupStep::Pivot)?;
        rustix::process::pivot_root(".", ".").during(SetupStep::Pivot)?;
        rustix::mount::unmount(".", UnmountFlags::DETACH).during(SetupStep::Pivot)?;
        rustix::process::chdir("/").during(SetupStep::Pivot)
    }

    /// Creates the detached mount for a source that does not come from the host. A symbolic link
    /// needs none.
    ///
    /// A generated file is first created in `/.weir`, under its mount's `number`, and is then
    /// bind-mounted from there.
    fn create_mount(
        &mut self,
        source: &MountSource,
        number: usize,
        scratch_bytes: u64,
    ) -> io::Result<Option<OwnedFd>> {
        let staged = Path::new(TRUST_BUNDLE).with_file_name(number.to_string());
        let tree = match source {
            MountSource::Host { .. } | MountSource::Symlink(_) => return Ok(None),
            MountSource::Proc => new_filesystem("proc", &[])?,
            MountSource::Devpts => {
                new_filesystem("devpts", &[("ptmxmode", "666"), ("mode", "620")])?
            }
            MountSource::Tmpfs { writable: true } => {
                // A size of 0 would mean no limit.
                new_filesystem(
                    "tmpfs",
                    &[("mode", "755"), ("size", &scratch_bytes.max(1).to_string())],
                )?
            }
            MountSource::Tmpfs { writable: false } | MountSource::Mask { directory: true } => {
                let mode = if matches!(source, MountSource::Mask { .. }) {
                    "0"
                } else {
                    "755"
                };
                let tree = new_filesystem("tmpfs", &[("mode", mode)])?;
                self.to_seal.push(tree.try_clone()?);
                tree
            }
            MountSource::Mask { directory: false } => {
                read_only_bind(&create_file(&self.top, &staged, 0o000)?)?
            }
            MountSource::SymlinkOverlay(text) => {
                let parent = open_parent(&self.top, &staged, IfMissing::Create)?;
                let name = number.to_string();
                rustix::fs::symlinkat(text, &parent, &name)?;
                let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
                read_only_bind(&rustix::fs::openat(&parent, &name, flags, Mode::empty())?.into())?
            }
            MountSource::TrustBundle => read_only_bind(&self.bundle)?,
            MountSource::File(text) => {
                let mut file = create_file(&self.top, &staged, 0o444)?;
                file.write_all(text)?;
                read_only_bind(&file)?
            }
        };
        Ok(Some(tree))
    }
}

/// The open directory that contains a mount's target.
struct MountParent<'a> {
    /// The mount for which the directory was opened.
    mount: &'a Mount,
    directory: OwnedFd,
}

impl<'a> MountParent<'a> {
    /// Opens the parent of `mount`, or reuses that of the `previous` mount.
    ///
    /// Mounts are sorted by path, so most have the same parent as the one before, and that mount
    /// cannot have covered its own parent.
    fn open(
        top: &OwnedFd,
        mount: &'a Mount,
        previous: Option<MountParent<'a>>,
    ) -> Result<MountParent<'a>, Error> {
        if let Some(previous) = previous
            && previous.mount.target.parent() == mount.target.parent()
            && previous.mount.create == mount.create
        {
            return Ok(previous);
        }
        let if_missing = if mount.create {
            IfMissing::Create
        } else {
            IfMissing::Fail
        };
        let directory = open_parent(top, &mount.target, if_missing)
            .during_at(SetupStep::MountPoint, &mount.target)?;
        Ok(MountParent { mount, directory })
    }
}

/// Creates the mount point in the directory `parent` if the mount asks for that, and attaches
/// `tree` to it.
fn attach(mount: &Mount, tree: Option<OwnedFd>, parent: &OwnedFd) -> Result<(), Error> {
    let target = &mount.target;
    let name = target.file_name().unwrap_or_default();

    if mount.create {
        let created = match (&mount.source, &tree) {
            (MountSource::Symlink(text), _) => rustix::fs::symlinkat(text, parent, name),
            (_, Some(tree)) if file_type(tree) == Ok(FileType::Directory) => {
                rustix::fs::mkdirat(parent, name, Mode::from_raw_mode(0o755))
            }
            _ => rustix::fs::mknodat(
                parent,
                name,
                FileType::RegularFile,
                Mode::from_raw_mode(0o644),
                0,
            ),
        };
        ignore_exists(created).during_at(SetupStep::MountPoint, target)?;
    }

    let Some(tree) = tree else { return Ok(()) };
    // If the target is a symbolic link, as /etc/resolv.conf often is, the mount covers the link
    // instead of following it.
    let attached = rustix::mount::move_mount(
        tree,
        "",
        parent,
        name,
        MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH,
    );
    attached.during_at(
        if mount.create {
            SetupStep::MountPoint
        } else {
            SetupStep::Mount
        },
        target,
    )
}

/// What [`open_parent`] does about a directory on the way that does not exist.
#[derive(Clone, Copy, PartialEq)]
enum IfMissing {
    Create,
    Fail,
}

/// Opens the directory that contains `target`.
///
/// It follows no symbolic link, because an earlier run may have filled the sandbox's home with
/// them.
fn open_parent(top: &OwnedFd, target: &Path, if_missing: IfMissing) -> io::Result<OwnedFd> {
    let create = if_missing == IfMissing::Create;
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let mut directory = top.try_clone()?;
    for component in target.parent().into_iter().flat_map(Path::components) {
        let Component::Normal(name) = component else {
            continue;
        };
        directory = match rustix::fs::openat(&directory, name, flags, Mode::empty()) {
            Err(Errno::NOENT) if create => {
                ignore_exists(rustix::fs::mkdirat(
                    &directory,
                    name,
                    Mode::from_raw_mode(0o755),
                ))?;
                rustix::fs::openat(&directory, name, flags, Mode::empty())?
            }
            other => other?,
        };
        if create {
            restore_owner_access(&directory)?;
        }
    }
    Ok(directory)
}

/// Gives a directory its owner's permissions back, which an earlier run may have removed in its own
/// home. Init's capabilities still let it get there.
fn restore_owner_access(directory: &OwnedFd) -> io::Result<()> {
    let mode = rustix::fs::fstat(directory)?.st_mode;
    if mode & libc::S_IRWXU != libc::S_IRWXU {
        let _ = rustix::fs::chmodat(
            directory,
            ".",
            Mode::from_raw_mode(mode | libc::S_IRWXU),
            AtFlags::empty(),
        );
    }
    Ok(())
}

/// Creates a file under the new root.
fn create_file(top: &OwnedFd, path: &Path, mode: u32) -> io::Result<File> {
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    let name = path.file_name().unwrap_or_default();
    let parent = open_parent(top, path, IfMissing::Create)?;
    Ok(rustix::fs::openat(parent, name, flags, Mode::from_raw_mode(mode))?.into())
}

/// Returns a detached, read-only bind mount of `file`.
fn read_only_bind(file: &File) -> io::Result<OwnedFd> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_EMPTY_PATH;
    let tree = rustix::mount::open_tree(file, "", flags)?;
    set_mount_attributes(tree.as_fd(), MOUNT_ATTR_RDONLY)?;
    Ok(tree)
}

/// Returns a detached mount of a new file system of the type `kind`.
fn new_filesystem(kind: &str, options: &[(&str, &str)]) -> io::Result<OwnedFd> {
    let context = rustix::mount::fsopen(kind, FsOpenFlags::FSOPEN_CLOEXEC)?;
    for (key, value) in options {
        rustix::mount::fsconfig_set_string(&context, *key, *value)?;
    }
    rustix::mount::fsconfig_create(&context)?;

    let attributes = MountAttrFlags::MOUNT_ATTR_NOSUID
        | match kind {
            "devpts" => MountAttrFlags::MOUNT_ATTR_NOEXEC,
            // `/proc` is read-only, so that nobody writes to another process's memory or to the
            // host's sysctls.
            "proc" => {
                MountAttrFlags::MOUNT_ATTR_NOEXEC
                    | MountAttrFlags::MOUNT_ATTR_NODEV
                    | MountAttrFlags::MOUNT_ATTR_RDONLY
            }
            _ => MountAttrFlags::MOUNT_ATTR_NODEV,
        };
    Ok(rustix::mount::fsmount(
        &context,
        FsMountFlags::FSMOUNT_CLOEXEC,
        attributes,
    )?)
}

fn file_type(fd: &OwnedFd) -> Result<FileType, Errno> {
    Ok(FileType::from_raw_mode(rustix::fs::fstat(fd)?.st_mode))
}

fn ignore_exists(created: Result<(), Errno>) -> Result<(), Errno> {
    match created {
        Err(Errno::EXIST) => Ok(()),
        other => other,
    }
}
