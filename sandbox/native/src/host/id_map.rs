//! This module maps the sandbox's uid and gid to ids on the host.
//!
//! An ordinary user's sandbox runs as that user. Root's sandbox would own `/etc/shadow`, so it gets
//! a host uid that owns nothing, and reaches the shared directories through idmapped mounts.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use rustix::process::Pid;
use weir_sys::mount::{clone_tree, idmap_tree};
use weir_sys::spawn::spawn_namespace_holder;

use crate::error::{Error, StepContext};
use crate::mount_table::{Access, Mount, MountSource};
use crate::setup_step::SetupStep;

/// The host ids for root's sandbox, best first: an id above every range that systemd and `useradd`
/// assign, and then `nobody`.
const UNPRIVILEGED_IDS: [u32; 2] = [0x7fff_7765, 65534];

/// A uid and a gid.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Owner {
    pub(super) uid: u32,
    pub(super) gid: u32,
}

/// Returns the host id for a sandbox that root starts, if the current user namespace has one
/// available.
pub(super) fn unprivileged_id() -> Option<u32> {
    let maps = ["/proc/self/uid_map", "/proc/self/gid_map"]
        .map(|map| fs::read_to_string(map).unwrap_or_default());
    UNPRIVILEGED_IDS
        .into_iter()
        .find(|&id| maps.iter().all(|map| is_mapped(map, id)))
}

/// Returns whether `id` is in one of the ranges of `map`, which is the text of a `uid_map` or
/// `gid_map`.
fn is_mapped(map: &str, id: u32) -> bool {
    map.lines().any(|line| {
        let fields: Vec<u64> = line.split_whitespace().flat_map(str::parse).collect();
        matches!(fields[..], [first, _, count] if (first..first + count).contains(&id.into()))
    })
}

/// Writes the id maps of the new user namespace of `pid`. They map `inside` to `host_id`, or else
/// to this process's own ids.
pub(super) fn write_maps(pid: Pid, inside: Owner, host_id: Option<u32>) -> io::Result<()> {
    let Owner { uid, gid } = inside;
    let write = |name: &str, text: String| {
        fs::write(format!("/proc/{}/{name}", pid.as_raw_nonzero()), text)
    };
    if host_id.is_none() {
        write("setgroups", "deny".into())?;
    }
    write(
        "uid_map",
        format!(
            "{uid} {} 1",
            host_id.unwrap_or(rustix::process::geteuid().as_raw())
        ),
    )?;
    write(
        "gid_map",
        format!(
            "{gid} {} 1",
            host_id.unwrap_or(rustix::process::getegid().as_raw())
        ),
    )
}

/// Opens, as idmapped mounts, the trees in which `host_id` is to have the owner's rights. It marks
/// their entries in `mounts`, so that the process which builds the sandbox expects these trees
/// instead of opening its own.
pub(super) fn open_idmapped_trees(
    mounts: &mut [Mount],
    host_id: u32,
) -> Result<Vec<OwnedFd>, Error> {
    let mut mappings = HashMap::new();
    let mut trees = Vec::new();
    for mount in mounts {
        let MountSource::Host {
            path,
            access,
            as_owner: true,
        } = &mount.source
        else {
            continue;
        };
        match open_idmapped_tree(path, host_id, &mut mappings) {
            Ok(tree) => {
                trees.push(tree);
                mount.is_sent_by_supervisor = true;
            }
            Err(error) if *access == Access::Write => {
                return Err(error).during_at(SetupStep::OwnerMap, path);
            }
            // Without the mapping the sandbox reads what everyone may, which confines it more, not
            // less.
            Err(_) => {}
        }
    }
    Ok(trees)
}

/// Opens one tree. `mappings` caches the user namespace that maps each owner to `host_id`.
fn open_idmapped_tree(
    path: &Path,
    host_id: u32,
    mappings: &mut HashMap<Owner, File>,
) -> io::Result<OwnedFd> {
    let tree = clone_tree(path)?;
    let stat = rustix::fs::fstat(&tree)?;
    let mapping = match mappings.entry(Owner {
        uid: stat.st_uid,
        gid: stat.st_gid,
    }) {
        Entry::Occupied(known) => known.into_mut(),
        Entry::Vacant(new) => {
            // The kernel takes a mount's mapping only in the form of a user namespace.
            let holder = spawn_namespace_holder()?;
            write_maps(holder.pid(), *new.key(), Some(host_id))?;
            new.insert(File::open(format!(
                "/proc/{}/ns/user",
                holder.pid().as_raw_nonzero()
            ))?)
        }
    };
    idmap_tree(tree.as_fd(), mapping.as_fd())?;
    Ok(tree)
}
