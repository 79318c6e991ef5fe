//! Installing the hook that Git LFS needs, when a sandbox is the first to use it in a repository.
//!
//! git-lfs does so itself at its first use, but the hooks are read-only inside. Without the hook, a push succeeds and
//! leaves the large files behind.

use super::MonitorConfig;
use crate::review::directory::Directory;
use crate::review::report::Report;
use crate::review::survey::Timestamp;

/// git-lfs knows this as an early form of its own hook, and brings it up to date when the user next runs it.
const PRE_PUSH: &[u8] = b"#!/bin/sh\ngit lfs pre-push \"$@\"\n";

pub(super) fn install_hooks(config: &MonitorConfig, report: &mut Report) {
    let paths = config.mounted.iter().map(|mounted| &mounted.sensitive.path);
    for path in paths.filter(|path| config.uses_lfs && path.ends_with("hooks")) {
        let store = path.with_file_name("lfs").symlink_metadata();
        if store.is_ok_and(|metadata| Timestamp::ctime(&metadata) >= config.started)
            && path.with_file_name("HEAD").exists()
            && let Ok(hooks) = Directory::open(path)
            && hooks.create("pre-push".as_ref(), 0o755, PRE_PUSH).is_ok()
        {
            report.add(&path.join("pre-push"), "was installed for Git LFS, which the command has begun to use", []);
        }
    }
}
