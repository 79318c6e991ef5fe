//! This module applies the sandbox's Landlock ruleset.
//!
//! For files, Landlock is a second layer behind the mounts. For the host's Unix sockets in a shared
//! directory, it is the only protection.

use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use landlock::{
    ABI, Access as _, AccessFs, BitFlags, PathBeneath, Ruleset, RulesetAttr, RulesetCreatedAttr,
    RulesetError, RulesetStatus, Scope,
};
use rustix::fs::{FileType, Mode, OFlags};
use rustix::io::Errno;

use crate::error::{Error, StepContext};
use crate::mount_table::{Access, MountSource};
use crate::protocol::InitConfig;
use crate::setup_step::SetupStep;

const NEWEST_ABI: ABI = ABI::V9;
/// Before this ABI, Landlock forbids every rename from one directory to another.
const OLDEST_ABI: i64 = 2;

/// Restricts the calling thread to reading anything that is mounted, and writing only to the
/// writable mounts.
///
/// `stdin` is the command's standard input, unless that is a terminal.
pub(super) fn restrict(config: &InitConfig, stdin: Option<&OwnedFd>) -> Result<(), Error> {
    if weir_sys::landlock::abi() < OLDEST_ABI {
        return Err(Errno::OPNOTSUPP).during(SetupStep::Landlock);
    }

    // No directory grants `ResolveUnix`. The sandbox's own sockets need no grant, but the host's
    // do.
    let write = AccessFs::from_all(NEWEST_ABI)
        & !(AccessFs::ResolveUnix | AccessFs::MakeChar | AccessFs::MakeBlock);
    let mut rules = vec![(open(Path::new("/"))?, AccessFs::from_read(NEWEST_ABI))];
    for mount in &config.mounts {
        let writable = match mount.source {
            MountSource::Host { access, .. } => access == Access::Write,
            MountSource::Tmpfs { writable } => writable,
            MountSource::Devpts => true,
            _ => false,
        };
        if writable {
            let target = open(&mount.target)?;
            let rights = match file_type(&target) {
                Some(FileType::Directory) => write,
                Some(FileType::Socket) => AccessFs::ResolveUnix.into(),
                _ => write & AccessFs::from_file(NEWEST_ABI),
            };
            rules.push((target, rights));
        }
    }
    // This rule lets `/dev/stdin` be opened again, for reading only.
    if let Some(file) = stdin.filter(|stdin| file_type(stdin) == Some(FileType::RegularFile)) {
        rules.push((
            file.try_clone().during(SetupStep::Landlock)?,
            AccessFs::ReadFile.into(),
        ));
    }

    match enforce(rules) {
        Ok(RulesetStatus::FullyEnforced | RulesetStatus::PartiallyEnforced) => Ok(()),
        Ok(RulesetStatus::NotEnforced) => Err(Errno::OPNOTSUPP).during(SetupStep::Landlock),
        Err(error) => {
            Err(Errno::from_raw_os_error(*landlock::Errno::from(error))).during(SetupStep::Landlock)
        }
    }
}

fn enforce(rules: Vec<(OwnedFd, BitFlags<AccessFs>)>) -> Result<RulesetStatus, RulesetError> {
    let handled = Ruleset::default()
        .handle_access(AccessFs::from_all(NEWEST_ABI))?
        .scope(Scope::from_all(NEWEST_ABI))?;
    let mut ruleset = handled.create()?;
    for (beneath, rights) in rules {
        ruleset = ruleset.add_rule(PathBeneath::new(beneath, rights))?;
    }
    Ok(ruleset.restrict_self()?.ruleset)
}

fn open(path: &Path) -> Result<OwnedFd, Error> {
    rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())
        .during_at(SetupStep::MountPoint, path)
}

fn file_type(fd: impl AsFd) -> Option<FileType> {
    rustix::fs::fstat(fd)
        .ok()
        .map(|stat| FileType::from_raw_mode(stat.st_mode))
}
