//! This module generates the sandbox's own files under `/etc`: name resolution, accounts, trusted
//! certificates and the log-in profile.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use weir_sys::path::ResolvedPath;

use super::host_files::read_host_file;
use crate::mount_table::{MountSource, MountTable};
use crate::well_known::{DNS, SYSTEM_BUNDLES, hosts_file};

/// Debian's Chromium launcher reads its flags from this file.
const CHROMIUM_FLAGS: &str = "/etc/chromium.d/default-flags";

/// The user that the command runs as.
pub(super) struct UserAccount<'a> {
    pub(super) name: &'a str,
    pub(super) uid: u32,
    pub(super) gid: u32,
    pub(super) home: &'a Path,
}

/// Adds the generated files to `layout`. `env` is the command's environment.
pub(super) fn generate(
    layout: &mut MountTable,
    account: &UserAccount<'_>,
    env: &BTreeMap<OsString, OsString>,
) {
    let UserAccount {
        name,
        uid,
        gid,
        home,
    } = account;
    let variable = |name: &str| env.get(OsStr::new(name)).and_then(|value| value.to_str());
    let home = home.display();
    let shell = variable("SHELL").unwrap_or("/bin/sh");
    let files = [
        ("/etc/resolv.conf", format!("nameserver {}\n", DNS.ip())),
        ("/etc/hosts", hosts_file()),
        (
            "/etc/nsswitch.conf",
            "passwd: files\ngroup: files\nhosts: files dns\n\
             services: files\nprotocols: files\n"
                .into(),
        ),
        (
            "/etc/passwd",
            format!(
                "root:x:0:0::/root:/bin/sh\n{name}:x:{uid}:{gid}::{home}:{shell}\n\
                 nobody:x:65534:65534::/nonexistent:/bin/false\n"
            ),
        ),
        (
            "/etc/group",
            format!("root:x:0:\n{name}:x:{gid}:\nnogroup:x:65534:\n"),
        ),
    ];
    for (path, text) in files {
        layout.try_insert(Path::new(path), MountSource::File(text.into_bytes()));
    }

    // Debian's profile resets PATH, which would lose the toolchains in `bash -l`.
    if let (Some(profile), Some(path)) = (read_text("/etc/profile"), variable("PATH")) {
        let text = format!("{profile}\nexport PATH='{}'\n", path.replace('\'', r"'\''"));
        layout.insert(
            Path::new("/etc/profile"),
            MountSource::File(text.into_bytes()),
        );
    }
    // Chromium cannot build its own sandbox inside ours, and would not start.
    if let Some(flags) = read_text(CHROMIUM_FLAGS) {
        let text = format!("{flags}\nexport CHROMIUM_FLAGS=\"$CHROMIUM_FLAGS --no-sandbox\"\n");
        layout.insert(
            Path::new(CHROMIUM_FLAGS),
            MountSource::File(text.into_bytes()),
        );
    }
    // ssh refuses to start if a file that it includes is neither root's nor the user's, and root
    // has no id inside.
    for path in fs::read_dir("/etc/ssh/ssh_config.d")
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path())
    {
        let is_public = path
            .metadata()
            .is_ok_and(|metadata| metadata.mode() & libc::S_IROTH != 0);
        if is_public && let Some(text) = read_text(&path) {
            layout.insert(&path, MountSource::File(text.into_bytes()));
        }
    }

    for bundle in SYSTEM_BUNDLES
        .iter()
        .map(|path| ResolvedPath::new(Path::new(path)))
    {
        if bundle.exists && layout.is_visible(&bundle.path) {
            layout.insert(&bundle.path, MountSource::TrustBundle);
        }
    }
}

fn read_text(path: impl AsRef<Path>) -> Option<String> {
    String::from_utf8(read_host_file(path.as_ref()).ok()?).ok()
}
