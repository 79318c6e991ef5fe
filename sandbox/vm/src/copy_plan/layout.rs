//! Translates the mounts of a native sandbox into what a guest gets instead: copies of trees,
//! generated files and empty directories.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use weir_git_guard::sanitize::sanitize_config;
use weir_limits::Limits;
use weir_limits::sandbox::HOST_FILE_BYTES;
use weir_native::SandboxPlan;
use weir_native::mount_table::{Access, MountSource};

use crate::message::GeneratedFile;

const SYSTEM_GIT_CONFIG: &str = "/etc/gitconfig";
/// The directory in which a sandbox finds its versions of the files that git's configuration
/// includes.
const GIT_INCLUDES_DIRECTORY: &str = "/.weir/git-includes";

/// Everything that the host puts into a guest's file system. All paths are the guest's, unless they
/// say otherwise.
#[derive(Default)]
pub(crate) struct GuestLayout {
    /// The trees to copy, by their paths in the guest, so that an outer tree comes before the trees
    /// inside it.
    pub(crate) trees: BTreeMap<PathBuf, CopiedTree>,
    /// The paths in those trees that the guest may not change.
    pub(crate) read_only_paths: Vec<PathBuf>,
    /// The writable directories that a policy lists and that the host does not have.
    pub(crate) empty_directories: Vec<PathBuf>,
    pub(crate) generated_files: Vec<GeneratedFile>,
}

/// A file or directory of the host that is copied into the guest.
pub(crate) struct CopiedTree {
    pub(crate) host_path: PathBuf,
    pub(crate) access: Access,
}

impl GuestLayout {
    /// Works out the layout for `plan`.
    ///
    /// A guest has its image's programs, so of the read-only mounts it gets only `requested_reads`.
    /// Of the generated files, it gets `requested_files` and git's.
    pub(super) fn new(
        plan: &SandboxPlan,
        requested_reads: &[PathBuf],
        requested_files: &[PathBuf],
        limits: &Limits,
    ) -> GuestLayout {
        let mut layout = GuestLayout {
            generated_files: generated_files(plan, requested_reads, limits),
            ..GuestLayout::default()
        };
        let real_reads: Vec<_> = requested_reads
            .iter()
            .flat_map(|path| path.canonicalize())
            .collect();
        // A requested directory that holds a secret is mounted as its other entries, one by one, so
        // a prefix is enough.
        let is_requested = |path: &Path| {
            real_reads
                .iter()
                .any(|requested| path.starts_with(requested))
        };

        for (target, source) in mounts_by_target(plan, &real_reads) {
            // A guest has its own devices.
            if target.starts_with("/dev") {
                continue;
            }
            let is_git_file =
                target.ends_with(".git") || target.starts_with(GIT_INCLUDES_DIRECTORY);
            let is_temporary_directory =
                target == Path::new("/tmp") || target == Path::new("/var/tmp");
            match (source, layout.enclosing_access(&target)) {
                // These two are already part of the copy of an enclosing tree.
                (
                    MountSource::Host {
                        access: Access::Read,
                        ..
                    },
                    Some(_),
                ) => layout.read_only_paths.push(target),
                (MountSource::Host { path, .. }, Some(Access::Write)) if path == target => {}

                (MountSource::Host { path, access, .. }, _)
                    if access == Access::Write || is_requested(&path) =>
                {
                    if access == Access::Read {
                        layout.read_only_paths.push(target.clone());
                    }
                    layout.trees.insert(
                        target,
                        CopiedTree {
                            host_path: path,
                            access,
                        },
                    );
                }
                (MountSource::Symlink(destination), None) if is_requested(&target) => {
                    layout.generated_files.push(GeneratedFile::Link {
                        path: target.into(),
                        target: destination.into(),
                    });
                }
                (MountSource::File(text), _)
                    if requested_files.contains(&target) || is_git_file =>
                {
                    let text = String::from_utf8_lossy(&text).into();
                    layout.generated_files.push(GeneratedFile::File {
                        path: target.into(),
                        text,
                    });
                }
                // A guest does not get the NSS certificate store.
                _ if plan.nss_directory.as_ref() == Some(&target) => {}
                (MountSource::Tmpfs { writable: true }, _) if !is_temporary_directory => {
                    layout.empty_directories.push(target);
                }
                _ => {}
            }
        }
        layout
    }

    /// Returns the root of the innermost tree that contains `guest_path`, with that tree.
    pub(super) fn innermost_tree(&self, guest_path: &Path) -> Option<(&PathBuf, &CopiedTree)> {
        self.trees
            .iter()
            .rfind(|(root, _)| guest_path.starts_with(root))
    }

    /// Returns the access of the innermost tree around `target`, if that tree has the same path on
    /// the host as in the guest.
    fn enclosing_access(&self, target: &Path) -> Option<Access> {
        let (root, tree) = self.innermost_tree(target)?;
        (*root == tree.host_path).then_some(tree.access)
    }
}

/// Returns the plan's mounts in order of their targets, with one for each requested path.
fn mounts_by_target(plan: &SandboxPlan, real_reads: &[PathBuf]) -> BTreeMap<PathBuf, MountSource> {
    let mut mounts: BTreeMap<_, _> = plan
        .layout
        .mounts()
        .into_iter()
        .map(|mount| (mount.target, mount.source))
        .collect();
    // A native sandbox needs no mount for a path inside a toolchain, but a guest is not given the
    // toolchain.
    for path in real_reads {
        if let Some((root, source)) = plan.layout.covering_mount(path)
            && root == path
        {
            mounts.entry(root.clone()).or_insert_with(|| source.clone());
        }
    }
    mounts
}

/// Returns the generated files that do not come from a mount.
fn generated_files(
    plan: &SandboxPlan,
    requested_reads: &[PathBuf],
    limits: &Limits,
) -> Vec<GeneratedFile> {
    let mut files = Vec::new();
    if let Some(git_config) = plan.git_settings() {
        let text = String::from_utf8_lossy(&git_config.text).into();
        files.push(GeneratedFile::InHome {
            path: git_config.path.into(),
            text,
            merge: false,
        });
    }
    for (path, text) in &plan.home_files {
        files.push(GeneratedFile::InHome {
            path: path.into(),
            text: text.clone(),
            merge: true,
        });
    }

    // A native sandbox reads the host's system-wide git configuration, where a guest would
    // otherwise have its image's.
    if let Ok(config) = weir_files::read(SYSTEM_GIT_CONFIG, limits.get(HOST_FILE_BYTES)) {
        let text =
            String::from_utf8_lossy(&sanitize_config(&config, plan.git.can_sign).text).into();
        files.push(GeneratedFile::File {
            path: SYSTEM_GIT_CONFIG.into(),
            text,
        });
    }

    // A path that was requested through a symbolic link is copied to its real path, and also keeps
    // the requested name. One with `..` in it is skipped, because that is not a name at which a
    // link can be created.
    for path in requested_reads
        .iter()
        .filter(|path| path.iter().all(|component| component != ".."))
    {
        if let Ok(real_path) = path.canonicalize()
            && real_path != *path
        {
            let without_trailing_slash = PathBuf::from_iter(path);
            files.push(GeneratedFile::Link {
                path: without_trailing_slash.into(),
                target: real_path.into(),
            });
        }
    }

    if let Some(name) = plan.command.first() {
        files.push(GeneratedFile::Command {
            name: name.clone(),
            workdir: plan.workdir.clone().into(),
        });
    }
    files
}
