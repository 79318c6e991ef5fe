//! This module installs the hook that Git LFS needs, when a sandbox is the first to use LFS in a
//! repository.
//!
//! git-lfs does so itself at its first use, but the hooks are read-only inside. Without the hook, a
//! push succeeds and leaves the large files behind.

use super::protocol::MonitorConfig;
use crate::directory::Directory;
use crate::report::Report;
use crate::stamp::Timestamp;

/// git-lfs recognises this as an early form of its own hook, and updates it when the user next runs
/// git-lfs.
const PRE_PUSH: &[u8] = b"#!/bin/sh\ngit lfs pre-push \"$@\"\n";

/// Installs the `pre-push` hook in each protected repository whose `lfs` directory has changed
/// during the run.
pub(crate) fn install_hooks(config: &MonitorConfig, report: &mut Report) {
    if !config.uses_lfs {
        return;
    }
    let paths = config.mounted.iter().map(|mounted| &mounted.sensitive.path);
    for path in paths.filter(|path| path.ends_with("hooks")) {
        // The `HEAD` shows that this is a git directory's `hooks`. Creating the hook fails if the
        // user already has one.
        let store = path.with_file_name("lfs").symlink_metadata();
        if store.is_ok_and(|metadata| Timestamp::ctime(&metadata) >= config.started)
            && path.with_file_name("HEAD").exists()
            && let Ok(hooks) = Directory::open(path)
            && hooks.create("pre-push".as_ref(), 0o755, PRE_PUSH).is_ok()
        {
            report.add(
                &path.join("pre-push"),
                "was installed for Git LFS, which the command has begun to use",
                [],
            );
        }
    }
}
