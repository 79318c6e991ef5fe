//! This module gives git inside the sandbox the settings that it has outside, except for secrets
//! and what cannot work there.
//!
//! The user's files are read at each start (`load`), and are written out again as one
//! `~/.gitconfig`. A plain include is expanded in place. A conditional include keeps its condition
//! and points to an edited copy, so git itself evaluates the condition inside, as it does outside.

mod load;

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::ffi::OsStringExt;
use std::path::Path;

use weir_git_guard::config::{self, Config, Entry, Key};
use weir_git_guard::exclusion::{self, ExclusionReason};
use weir_git_guard::sanitize::sanitize_config;
use weir_git_guard::{UserGitSettings, expand_home, read_config};
use weir_limits::sandbox::HOST_FILE_BYTES;
use weir_sys::path::ResolvedPath;
use weir_text::Escaped;

use self::load::{Line, Signing, is_include, names_path};
use super::system_paths::is_system_path;
use crate::mount_table::{Access, MountSource, MountTable};

/// The directory, inside the sandbox, that has the edited copies of conditionally included files.
const INCLUDES_DIRECTORY: &str = "/.weir/git-includes";
/// These settings come before the user's, which may override them.
///
/// When an HTTP/2 window cuts the end of an upload short, some versions of libcurl ask git for more
/// after it has given all, and both then wait for ever. The windows of weir's proxy are small, so a
/// large push would hang now and then.
const DEFAULTS: &str = "[http]\n\tversion = HTTP/1.1\n";

/// Reads the user's settings, and adds the files that they name to `layout`. `git_dir` is the
/// project's git directory.
pub(super) fn import(
    layout: &mut MountTable,
    home: &Path,
    state: &Path,
    git_dir: Option<&Path>,
) -> UserGitSettings {
    let max_bytes = usize::try_from(HOST_FILE_BYTES.row().default).unwrap_or(usize::MAX);
    let local = git_dir
        .and_then(|git| read_config(git, max_bytes))
        .unwrap_or_default();
    let local_entries = Config::parse(&local)
        .map(|config| config.entries())
        .unwrap_or_default();

    let load::Loaded {
        lines,
        mut settings,
        signing,
    } = load::load(layout, home, &local_entries);
    settings.can_sign = signing.has_shared_key(layout, home);

    let mut importer = Importer {
        layout,
        state,
        settings,
        excluded: BTreeMap::new(),
        includes: 0,
    };
    importer.settings.text = [DEFAULTS.as_bytes(), &importer.render(lines)].concat();
    for (reason, name) in sanitize_config(&local, importer.settings.can_sign).excluded {
        importer.excluded.entry(reason).or_default().insert(name);
    }
    for entry in &local_entries {
        importer.check_local_path(entry);
    }
    importer.finish(&signing)
}

/// Writes the settings out for the sandbox, and shares the files that they name.
struct Importer<'a> {
    layout: &'a mut MountTable,
    state: &'a Path,
    settings: UserGitSettings,
    /// The names of the settings that were left out, by reason.
    excluded: BTreeMap<ExclusionReason, BTreeSet<String>>,
    /// The number of conditional includes that have been copied.
    includes: usize,
}

impl Importer<'_> {
    /// Returns the text of a configuration file with those of `lines` that the sandbox may have.
    fn render(&mut self, lines: Vec<Line>) -> Vec<u8> {
        let mut entries = Vec::new();
        for Line {
            mut entry,
            included,
            is_untrusted,
        } in lines
        {
            if let Some(reason) = self.exclusion_reason(&entry) {
                self.excluded
                    .entry(reason)
                    .or_default()
                    .insert(exclusion::display_name(&entry.key));
                entries.extend(exclusion::replacement_for(&entry.key));
                continue;
            }
            if let Some(included) = included {
                self.includes += 1;
                let copy = format!("{INCLUDES_DIRECTORY}/{}", self.includes);
                let text = self.render(included);
                self.layout
                    .insert(Path::new(&copy), MountSource::File(text));
                entry.value = Some(copy.into_bytes());
            } else if names_path(&entry.key) {
                self.share_named(&mut entry, is_untrusted);
            }
            entries.push(entry);
        }
        config::write(&entries)
    }

    fn exclusion_reason(&mut self, entry: &Entry) -> Option<ExclusionReason> {
        match ExclusionReason::for_entry(entry) {
            Some(ExclusionReason::Signing) if self.settings.can_sign => self.missing_program(entry),
            None => self.missing_program(entry),
            reason => reason,
        }
    }

    /// Shares the path that a setting names, and rewrites the setting to name the real path.
    fn share_named(&mut self, entry: &mut Entry, is_untrusted: bool) {
        let path = expand_home(
            entry.value.as_deref().unwrap_or_default(),
            &self.settings.home,
        );
        let is_hooks = entry.key.name == "hookspath";
        if path.is_relative() {
            if is_hooks {
                self.settings.relative_hooks.push(path);
            }
            return;
        }

        let resolved = ResolvedPath::new(&path);
        self.settings.named_paths.extend(resolved.hops().cloned());
        if !resolved.exists {
            return;
        }
        let takes_directory = is_hooks || entry.key.name == "templatedir";
        if (resolved.path.is_dir() && !takes_directory) || !self.share(&resolved, is_untrusted) {
            return self.warn_not_shared(&entry.key, &resolved.path);
        }
        if !resolved.links.is_empty() {
            entry.value = Some(resolved.path.clone().into_os_string().into_vec());
        }
        if is_hooks {
            self.share_linked_hooks(&resolved.path, is_untrusted);
        }
    }

    /// Shares the targets of the hooks in `directory` that are links, as they often are into a
    /// repository of dotfiles.
    fn share_linked_hooks(&mut self, directory: &Path, is_untrusted: bool) {
        for hook in directory.read_dir().into_iter().flatten().flatten() {
            let target = ResolvedPath::new(&hook.path());
            if target.links.is_empty() {
                continue;
            }
            self.settings.named_paths.extend(target.hops().cloned());
            if target.path.is_file() && self.share(&target, is_untrusted) {
                self.layout.insert_links(&target);
            }
        }
    }

    /// Shares a path read-only. Returns `false` if a git setting is not reason enough to give the
    /// sandbox that path.
    fn share(&mut self, resolved: &ResolvedPath, is_untrusted: bool) -> bool {
        let path = &resolved.path;
        if self.layout.is_visible(path) {
            return true;
        }

        let is_sandbox_controlled = is_untrusted
            || resolved
                .link_paths()
                .any(|link| self.layout.is_writable(link));
        let exposes_private_files =
            self.settings.home.starts_with(path) || path.starts_with(self.state);
        let is_mountable = path.is_file() || path.is_dir();
        if is_sandbox_controlled || exposes_private_files || !is_mountable {
            return false;
        }
        let as_owner = !is_system_path(path);
        self.layout
            .insert(path, MountSource::host(path, Access::Read, as_owner));
        self.settings.shared_paths.push(path.clone());
        true
    }

    /// Warns if a setting in the repository's own configuration names a path that is not shared.
    ///
    /// That configuration may have come with the project, so it never causes a path to be shared.
    fn check_local_path(&mut self, Entry { key, value }: &Entry) {
        let path = expand_home(value.as_deref().unwrap_or_default(), &self.settings.home);
        if (names_path(key) || is_include(key)) && path.is_absolute() {
            let resolved = ResolvedPath::new(&path);
            if resolved.exists && !self.layout.is_visible(&resolved.path) {
                self.warn_not_shared(key, &resolved.path);
            }
        }
    }

    fn warn_not_shared(&mut self, key: &Key, path: &Path) {
        let name = exclusion::display_name(key);
        let path = path.to_string_lossy();
        let path = Escaped(&path);
        self.settings.notices.push(format!(
            "git inside cannot read {path}, which {name} names; \
             share it with --ro {path}"
        ));
    }

    /// Excludes a setting that runs a program which the sandbox cannot see. Programs on `PATH` are
    /// shared already.
    ///
    /// A filter is never excluded for this, so that git fails instead of storing the wrong content.
    fn missing_program(&mut self, Entry { key, value }: &Entry) -> Option<ExclusionReason> {
        let first = value.as_deref()?.split(u8::is_ascii_whitespace).next()?;
        let program = expand_home(first, &self.settings.home);
        let is_filter = key.section == "filter";
        let runs = is_filter
            || key.section == "pager"
            || ["editor", "pager", "external", "difffilter"].contains(&&*key.name);
        if !runs
            || program.is_relative()
            || self.layout.is_visible(&ResolvedPath::new(&program).path)
        {
            return None;
        }
        if is_filter {
            self.warn_not_shared(key, &program);
            return None;
        }
        Some(ExclusionReason::HostOnly)
    }

    /// Adds a notice for each kind of excluded setting, and returns the result.
    fn finish(mut self, signing: &Signing) -> UserGitSettings {
        for (reason, names) in self.excluded {
            let names = Vec::from_iter(names).join(", ");
            self.settings.notices.push(match reason {
                ExclusionReason::Secret => {
                    format!("git inside lacks these settings, which may hold a secret: {names}")
                }
                ExclusionReason::HostOnly => {
                    format!("git inside lacks these settings, which work only on the host: {names}")
                }
                ExclusionReason::Signing => format!(
                    "git inside does not sign ({names}), as it has no key. \
                     Sign afterwards with `git rebase --force-rebase \
                     --gpg-sign BASE`, or give the command the key with {}",
                    Escaped(&signing.flags_to_share_key())
                ),
            });
        }
        self.settings
    }
}
