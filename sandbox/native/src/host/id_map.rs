//! Who the sandbox is on the host.
//!
//! An ordinary user's sandbox is that user. Root's would own `/etc/shadow`, so it gets a host uid that owns
//! nothing, and reaches the caller's own trees through idmapped mounts.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use rustix::process::Pid;

use super::process::ChildProcess;
use crate::error::{Error, SetupStep, StepContext};
use crate::plan::layout::{Access, Mount, MountSource};
use crate::sys;

/// In order of preference: an id above every range that systemd and `useradd` hand out, then `nobody`.
const UNPRIVILEGED_IDS: [u32; 2] = [0x7fff_7765, 65534];

/// The host id for a sandbox that root starts, if this user namespace has one to give.
pub(super) fn unprivileged_id() -> Option<u32> {
    let maps = ["/proc/self/uid_map", "/proc/self/gid_map"].map(|map| fs::read_to_string(map).unwrap_or_default());
    UNPRIVILEGED_IDS.into_iter().find(|&id| maps.iter().all(|map| is_mapped(map, id)))
}

fn is_mapped(map: &str, id: u32) -> bool {
    map.lines().any(|line| {
        let fields: Vec<u64> = line.split_whitespace().flat_map(str::parse).collect();
        matches!(fields[..], [first, _, count] if (first..first + count).contains(&id.into()))
    })
}

/// Maps one uid and one gid of a new user namespace to `shifted`, or else to the caller's own.
pub(super) fn write_maps(pid: Pid, (uid, gid): (u32, u32), host_id: Option<u32>) -> io::Result<()> {
    let write = |name: &str, text: String| fs::write(format!("/proc/{}/{name}", pid.as_raw_nonzero()), text);
    if host_id.is_none() {
        write("setgroups", "deny".into())?;
    }
    write("uid_map", format!("{uid} {} 1", host_id.unwrap_or(rustix::process::geteuid().as_raw())))?;
    write("gid_map", format!("{gid} {} 1", host_id.unwrap_or(rustix::process::getegid().as_raw())))
}

/// Opens the trees in which host id `shifted` is to stand in for the owner, and marks their mounts.
pub(super) fn open_idmapped_trees(mounts: &mut [Mount], host_id: u32) -> Result<Vec<OwnedFd>, Error> {
    let mut mappings = HashMap::new();
    let mut trees = Vec::new();
    for mount in mounts {
        let MountSource::Host { path, access, as_owner: true } = &mount.source else { continue };
        match open_idmapped_tree(path, host_id, &mut mappings) {
            Ok(tree) => {
                trees.push(tree);
                mount.is_sent_by_supervisor = true;
            }
            Err(error) if *access == Access::Write => return Err(error).during_at(SetupStep::OwnerMap, path),
            // Without the mapping the sandbox reads what everyone may, which confines it more, not less.
            Err(_) => {}
        }
    }
    Ok(trees)
}

fn open_idmapped_tree(path: &Path, host_id: u32, mappings: &mut HashMap<(u32, u32), File>) -> io::Result<OwnedFd> {
    let tree = sys::clone_tree(path)?;
    let stat = rustix::fs::fstat(&tree)?;
    let mapping = match mappings.entry((stat.st_uid, stat.st_gid)) {
        Entry::Occupied(known) => known.into_mut(),
        Entry::Vacant(new) => {
            // The kernel takes a mount's mapping only in the form of a user namespace.
            let holder = ChildProcess::spawn_namespace_holder()?;
            write_maps(holder.pid, *new.key(), Some(host_id))?;
            new.insert(File::open(format!("/proc/{}/ns/user", holder.pid.as_raw_nonzero()))?)
        }
    };
    sys::set_mount_attributes(tree.as_fd(), 0, true, Some(mapping.as_fd()))?;
    Ok(tree)
}
