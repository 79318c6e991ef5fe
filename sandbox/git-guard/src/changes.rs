//! This module compares a scan of the project with an earlier one, and reports changes to the files
//! that the host runs automatically, such as `.envrc`.

use std::path::Path;

use crate::directory::Directory;
use crate::project::Project;
use crate::record::AbandonedRun;
use crate::report::Report;
use crate::scan::{FileKind, ProjectScan};
use crate::sensitive::ProtectedPath;
use crate::stamp::Timestamp;

/// Reports how the files that other tools run have changed during a run that began at `started`.
pub(crate) fn report_changes(
    project: &Project,
    before: &ProjectScan,
    after: &ProjectScan,
    started: Timestamp,
    report: &mut Report,
) {
    let is_shown = |path: &Path, kind| {
        matches!(kind, FileKind::ToolConfig | FileKind::Unlistable) && !project.is_exempt(path)
    };

    for (path, current) in after
        .files
        .iter()
        .filter(|(path, current)| is_shown(path, current.kind))
    {
        match before.files.get(path) {
            Some(previous) if previous.matches(current) => {}
            // The file is old, but the first scan stopped before reaching it.
            None if before.truncated_by.is_some() && current.stamp.changed < started => {}
            previous => report.add_changed_file(path, previous, current),
        }
    }

    for (path, previous) in &before.files {
        // git itself removes the to-do list when a rebase ends.
        let matters = previous.kind == FileKind::ToolConfig
            && !project.is_exempt(path)
            && !path.ends_with("git-rebase-todo");
        if matters && path.symlink_metadata().is_err() {
            report.add(path, "is gone", []);
        }
    }
}

/// Reports what an earlier run would have reported, had it not been killed. `scan` is the project's
/// state now.
pub(crate) fn report_abandoned_changes(
    run: &AbandonedRun,
    project: &Project,
    scan: &ProjectScan,
    protected: &[ProtectedPath],
    report: &mut Report,
) {
    let was_guarded = run.record.was_guarded();
    for (path, current) in &scan.files {
        let is_protected = protected
            .iter()
            .any(|protected| path.starts_with(&protected.sensitive.path));
        let is_unchanged = run.stamp(path) == Some(&current.stamp);
        let is_git_file = !matches!(current.kind, FileKind::ToolConfig | FileKind::Unlistable);
        // If the monitor process watched that run to its end, it has already dealt with git's
        // files. Hooks under a protective mount can only have been changed by the user.
        if is_unchanged
            || project.is_exempt(path)
            || (is_git_file && was_guarded)
            || (is_protected && current.kind == FileKind::Hook)
        {
            continue;
        }

        // Any other change may be the user's own, but git never writes such a `commondir`.
        if current.kind == FileKind::StrayPointer
            && path.ends_with("commondir")
            && let Some(git) = path.parent()
            && let Ok(new_path) =
                Directory::open(git).and_then(|git| git.quarantine("commondir".as_ref()))
        {
            let new_name = report.display_path(&new_path);
            report.add(
                path,
                format_args!("is new, and could run a program. That version is now {new_name}"),
                [],
            );
            continue;
        }
        let message = "has changed since a run that ended without its report; \
                       review it if that was not you";
        report.add(path, message, []);
    }
}
