//! Giving git inside the settings that it has outside, less secrets and what cannot work there.
//!
//! The user's files are read at each start and written out again. A plain include is expanded in place. A conditional
//! one keeps its condition and leads to an edited copy, so git itself decides inside, as it does outside.

mod unfit;

use std::collections::{BTreeMap, BTreeSet};
use std::env;
use std::ffi::OsStr;
use std::io::ErrorKind;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use weir_l7::git::config::{self, Config, Entry, Key, Settings};
use weir_limits::sandbox::{GIT_SETTINGS_FILES, HOST_FILE_BYTES};
use weir_text::Escaped;

use self::unfit::ExclusionReason;
pub(crate) use self::unfit::without_login;
use super::layout::{Access, MountSource, MountTable};
use super::paths::{ResolvedPath, read_host_file};

/// Where the edited copies of conditionally included files are.
const INCLUDES_DIRECTORY: &str = "/.weir/git-includes";
/// What comes before the user's settings, which may override it.
///
/// When an HTTP/2 window cuts the end of an upload short, some versions of libcurl ask git for more after it has given
/// all, and both then wait for ever. The supervisor's windows are small, so a large push would hang now and then.
const DEFAULTS: &str = "[http]\n\tversion = HTTP/1.1\n";
/// The settings that name a file or a directory which git reads.
const PATH_SETTINGS: [(&str, &str); 7] = [
    ("core", "excludesfile"),
    ("core", "attributesfile"),
    ("core", "hookspath"),
    ("commit", "template"),
    ("init", "templatedir"),
    ("blame", "ignorerevsfile"),
    ("diff", "orderfile"),
];

/// The user's git settings, as a sandbox gets them.
#[derive(Debug, Default)]
pub(crate) struct UserGitSettings {
    /// What `~/.gitconfig` is to say inside.
    pub(crate) text: String,
    /// The host paths that are shared, read-only, because a setting names them.
    pub(crate) shared_paths: Vec<PathBuf>,
    /// The host's home, for `~`.
    pub(crate) home: PathBuf,
    /// The files that the settings came from.
    pub(crate) sources: Vec<PathBuf>,
    /// The relative values of `core.hooksPath`, which are in each repository's work tree.
    pub(crate) relative_hooks: Vec<PathBuf>,
    /// The absolute paths that settings name, whether or not they exist, and the links on the way to them.
    pub(crate) named_paths: Vec<PathBuf>,
    /// Whether a key to sign with has been shared.
    pub(crate) can_sign: bool,
    /// Whether the user has set up Git LFS.
    pub(crate) uses_lfs: bool,
    /// What the user is to be told, once.
    pub(super) notices: Vec<String>,
}

/// A repository's own configuration, as a sandbox gets it.
pub(crate) struct SanitizedConfig {
    pub(crate) text: Vec<u8>,
    excluded: Vec<(ExclusionReason, String)>,
}

/// A line of the user's settings, with what it includes if it is a conditional include.
struct Line {
    entry: Entry,
    included: Option<Vec<Line>>,
    /// Whether its file is one that a sandbox or a cloned repository could have written.
    is_untrusted: bool,
}

struct Importer<'a> {
    layout: &'a mut MountTable,
    state: &'a Path,
    settings: UserGitSettings,
    excluded: BTreeMap<ExclusionReason, BTreeSet<String>>,
    /// The values of `user.signingKey` and `gpg.format`.
    signing_keys: Vec<PathBuf>,
    signs_with_ssh: bool,
    includes: usize,
}

/// Reads the user's settings, and adds the files that they name to `layout`. `git` is the project's git directory.
pub(super) fn import(layout: &mut MountTable, home: &Path, state: &Path, git: Option<&Path>) -> UserGitSettings {
    let mut importer = Importer {
        layout,
        state,
        settings: UserGitSettings { home: home.into(), ..UserGitSettings::default() },
        excluded: BTreeMap::new(),
        signing_keys: Vec::new(),
        signs_with_ssh: false,
        includes: 0,
    };
    let lines = importer.load_all();
    let local = git.and_then(|git| crate::review::read_config(git, host_file_bytes())).unwrap_or_default();
    let local_entries = Config::parse(&local).map(|config| config.entries()).unwrap_or_default();
    local_entries.iter().for_each(|entry| importer.record_setting(entry));
    importer.settings.can_sign = importer.has_signing_key();

    importer.settings.text = DEFAULTS.to_owned() + &importer.render(lines);
    for (reason, name) in sanitize_config(&local, importer.settings.can_sign).excluded {
        importer.excluded.entry(reason).or_default().insert(name);
    }
    local_entries.iter().for_each(|entry| importer.check_local_path(entry));
    importer.finish()
}

/// Takes secrets out of a repository's configuration, and signing too unless the sandbox has the key.
pub(crate) fn sanitize_config(text: &[u8], can_sign: bool) -> SanitizedConfig {
    let Some(config) = Config::parse(text) else { return SanitizedConfig { text: text.into(), excluded: Vec::new() } };
    let (mut changes, mut excluded) = (Settings::new(), Vec::new());
    for (key, values) in config.settings() {
        let mut kept = Vec::new();
        for value in &values {
            let entry = Entry { key: key.clone(), value: value.as_deref().map(without_login) };
            if entry.value != *value {
                excluded.push((ExclusionReason::Secret, format!("the log-in in {}", unfit::display_name(&key))));
            }
            match ExclusionReason::for_entry(&entry) {
                Some(reason @ ExclusionReason::Secret) => excluded.push((reason, unfit::display_name(&key))),
                Some(reason @ ExclusionReason::Signing) if !can_sign => {
                    excluded.push((reason, unfit::display_name(&key)))
                }
                _ => kept.push(entry.value),
            }
        }
        if kept != values {
            changes.extend(unfit::replacement_for(&key).map(|Entry { key, value }| (key, vec![value])));
            changes.insert(key, kept);
        }
    }
    let text = config.with(&changes);
    // A comment may hold an old secret, and a file that is written anew from its entries has no comments.
    match Config::parse(&text) {
        Some(config) if unfit::has_secret_comment(&text) => {
            SanitizedConfig { text: config::write(&config.entries()), excluded }
        }
        _ => SanitizedConfig { text, excluded },
    }
}

/// A configuration without its secrets, or `None` if it has none. One that cannot be read but may have some is empty.
pub(crate) fn without_secrets(text: &[u8]) -> Option<String> {
    if Config::parse(text).is_none() {
        return unfit::may_contain_secret(&String::from_utf8_lossy(text)).then(String::new);
    }
    let clean = sanitize_config(text, true).text;
    (clean != text).then(|| String::from_utf8_lossy(&clean).into_owned())
}

/// A path from a setting, with a leading `~/` taken as the home.
pub(crate) fn expand_home(value: &[u8], home: &Path) -> PathBuf {
    let path = Path::new(OsStr::from_bytes(value));
    path.strip_prefix("~").map_or_else(|_| path.to_owned(), |rest| home.join(rest))
}

impl Importer<'_> {
    /// Every line that applies outside, from the lowest precedence to the highest.
    fn load_all(&mut self) -> Vec<Line> {
        let variable = |name: &str| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let home = self.settings.home.clone();
        let xdg = variable("XDG_CONFIG_HOME").unwrap_or_else(|| home.join(".config")).join("git");
        let mut lines = Vec::new();
        for (name, file) in [("excludesfile", "ignore"), ("attributesfile", "attributes")] {
            self.record_path(&ResolvedPath::new(&xdg.join(file)));
            if xdg.join(file).is_file() {
                let key = Key { section: "core".into(), subsection: None, name: name.into() };
                let entry = Entry { key, value: Some(xdg.join(file).into_os_string().into_vec()) };
                lines.push(Line { entry, included: None, is_untrusted: false });
            }
        }
        if variable("GIT_CONFIG_NOSYSTEM").is_none() {
            match variable("GIT_CONFIG_SYSTEM") {
                Some(file) => lines.extend(self.load(&file)),
                // The sandbox reads this file itself, but not the files that it names.
                None => {
                    let file = Path::new("/etc/gitconfig");
                    if let Some(text) = read_host_file(file).ok().as_deref().and_then(without_secrets) {
                        self.layout.insert(&ResolvedPath::new(file).path, MountSource::File(text));
                    }
                    let system = self.load(file);
                    lines.extend(system.into_iter().filter(|line| names_path(&line.entry.key)));
                }
            }
        }
        let global = variable("GIT_CONFIG_GLOBAL").map(|file| vec![file]);
        for file in global.unwrap_or_else(|| vec![xdg.join("config"), home.join(".gitconfig")]) {
            lines.extend(self.load(&file));
        }
        lines.extend(entries_from_environment().map(|entry| Line { entry, included: None, is_untrusted: false }));
        lines
    }

    fn load(&mut self, file: &Path) -> Vec<Line> {
        let resolved = ResolvedPath::new(&std::path::absolute(file).unwrap_or_default());
        if resolved.path == Path::new("/dev/null") {
            return Vec::new();
        }
        if self.settings.sources.len() as u64 >= GIT_SETTINGS_FILES.row().default {
            return self.unreadable(file, "too many files are included");
        }
        let is_untrusted =
            resolved.links.iter().map(|(link, _)| link).chain([&resolved.path]).any(|it| self.layout.is_writable(it));
        self.settings.sources.push(resolved.path.clone());
        self.settings.named_paths.extend(resolved.links.iter().map(|(link, _)| link.clone()));
        let text = match read_host_file(&resolved.path) {
            Ok(text) => text,
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => return Vec::new(),
            Err(error) => return self.unreadable(file, error),
        };
        let Some(config) = Config::parse(&text) else { return self.unreadable(file, "it is not valid") };

        let (mut lines, folder) = (Vec::new(), file.parent().unwrap_or(file));
        for mut entry in config.entries() {
            self.record_setting(&entry);
            if !is_include(&entry.key) {
                lines.push(Line { entry, included: None, is_untrusted });
                continue;
            }
            let Some(path) = entry.value.as_deref().map(|value| folder.join(expand_home(value, &self.settings.home)))
            else {
                continue;
            };
            let included = self.load(&path);
            let Some(condition) = &mut entry.key.subsection else {
                lines.extend(included);
                continue;
            };
            // `./` means the folder of the file that has the condition, which the copy is not in.
            for prefix in [&b"gitdir:"[..], b"gitdir/i:"] {
                if let Some(rest) = condition.strip_prefix(prefix).and_then(|rest| rest.strip_prefix(b"./")) {
                    *condition = [prefix, resolved.path.with_file_name("").as_os_str().as_bytes(), rest].concat();
                }
            }
            lines.push(Line { entry, included: Some(included), is_untrusted });
        }
        lines
    }

    fn unreadable(&mut self, file: &Path, cause: impl std::fmt::Display) -> Vec<Line> {
        let file = file.to_string_lossy();
        let notice = format!("git inside lacks the settings in {}: {cause}", Escaped(&file));
        if !self.settings.notices.contains(&notice) {
            self.settings.notices.push(notice);
        }
        Vec::new()
    }

    /// Notes the settings that decide what weir does about others.
    fn record_setting(&mut self, Entry { key, value }: &Entry) {
        match (key.section.as_str(), key.name.as_str(), value.as_deref()) {
            ("user", "signingkey", Some(value)) => self.signing_keys.push(expand_home(value, &self.settings.home)),
            ("filter", "clean", Some(value)) => self.settings.uses_lfs |= value.starts_with(b"git-lfs "),
            ("gpg", "format", Some(value)) => self.signs_with_ssh = value == b"ssh",
            _ => {}
        }
    }

    fn has_signing_key(&self) -> bool {
        let is_shared = |path: &Path| path.is_absolute() && self.layout.is_visible(&ResolvedPath::new(path).path);
        if !self.signs_with_ssh {
            return is_shared(&self.settings.home.join(".gnupg"));
        }
        // ssh-keygen looks for the private key beside a public one.
        let private = |key: &PathBuf| {
            if key.extension().is_some_and(|it| it == "pub") { key.with_extension("") } else { key.clone() }
        };
        self.signing_keys.iter().any(|key| is_shared(key) && is_shared(&private(key)))
    }

    fn render(&mut self, lines: Vec<Line>) -> String {
        let mut entries = Vec::new();
        for Line { mut entry, included, is_untrusted } in lines {
            let reason = ExclusionReason::for_entry(&entry)
                .filter(|reason| *reason != ExclusionReason::Signing || !self.settings.can_sign);
            if let Some(reason) = reason.or_else(|| self.missing_program(&entry)) {
                self.excluded.entry(reason).or_default().insert(unfit::display_name(&entry.key));
                entries.extend(unfit::replacement_for(&entry.key));
                continue;
            }
            if let Some(included) = included {
                self.includes += 1;
                let copy = format!("{INCLUDES_DIRECTORY}/{}", self.includes);
                let text = self.render(included);
                self.layout.insert(Path::new(&copy), MountSource::File(text));
                entry.value = Some(copy.into_bytes());
            } else if names_path(&entry.key) {
                self.share_named(&mut entry, is_untrusted);
            }
            entries.push(entry);
        }
        String::from_utf8_lossy(&config::write(&entries)).into_owned()
    }

    /// Shares what a setting names, and makes the setting name it by its real path.
    fn share_named(&mut self, entry: &mut Entry, is_untrusted: bool) {
        let path = expand_home(entry.value.as_deref().unwrap_or_default(), &self.settings.home);
        let is_hooks = entry.key.name == "hookspath";
        if path.is_relative() {
            self.settings.relative_hooks.extend(is_hooks.then_some(path));
            return;
        }
        let resolved = ResolvedPath::new(&path);
        self.record_path(&resolved);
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
        // Hooks are often links into a repository of dotfiles.
        for hook in resolved.path.read_dir().into_iter().flatten().flatten().filter(|_| is_hooks) {
            let target = ResolvedPath::new(&hook.path());
            if !target.links.is_empty() {
                self.record_path(&target);
            }
            if !target.links.is_empty() && target.path.is_file() && self.share(&target, is_untrusted) {
                self.layout.insert_links(&target);
            }
        }
    }

    fn record_path(&mut self, resolved: &ResolvedPath) {
        self.settings.named_paths.extend(resolved.links.iter().map(|(link, _)| link).chain([&resolved.path]).cloned());
    }

    /// False if the sandbox must not be given the path on the word of this setting.
    fn share(&mut self, resolved: &ResolvedPath, is_untrusted: bool) -> bool {
        let path = &resolved.path;
        if self.layout.is_visible(path) {
            return true;
        }
        let is_sandbox_controlled =
            is_untrusted || resolved.links.iter().any(|(link, _)| self.layout.is_writable(link));
        let holds_too_much = self.settings.home.starts_with(path) || path.starts_with(self.state);
        if is_sandbox_controlled || holds_too_much || path.to_str().is_none() || !(path.is_file() || path.is_dir()) {
            return false;
        }
        self.layout.insert(path, MountSource::host(path, Access::Read, !super::is_system_path(path)));
        self.settings.shared_paths.push(path.clone());
        true
    }

    /// A repository's own configuration may have come with the project, so it chooses nothing to share.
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
        let (name, path) = (unfit::display_name(key), path.to_string_lossy());
        let path = Escaped(&path);
        self.settings
            .notices
            .push(format!("git inside cannot read {path}, which {name} names; share it with --ro {path}"));
    }

    /// Programs on PATH are shared already. A filter stays, so that git fails instead of storing the wrong content.
    fn missing_program(&mut self, Entry { key, value }: &Entry) -> Option<ExclusionReason> {
        let first = value.as_deref()?.split(u8::is_ascii_whitespace).next()?;
        let program = expand_home(first, &self.settings.home);
        let is_filter = key.section == "filter";
        let runs =
            is_filter || key.section == "pager" || ["editor", "pager", "external", "difffilter"].contains(&&*key.name);
        if !runs || program.is_relative() || self.layout.is_visible(&ResolvedPath::new(&program).path) {
            return None;
        }
        if is_filter {
            self.warn_not_shared(key, &program);
            return None;
        }
        Some(ExclusionReason::HostOnly)
    }

    fn finish(mut self) -> UserGitSettings {
        let hint = match self.signing_keys.last().filter(|key| key.is_absolute()) {
            _ if !self.signs_with_ssh => "--rw ~/.gnupg".into(),
            Some(key) if key.extension().is_some_and(|it| it == "pub") => {
                format!("--ro {} --ro {}", key.display(), key.with_extension("").display())
            }
            Some(key) => format!("--ro {}", key.display()),
            None => "--ro, and name its file in user.signingKey".into(),
        };
        for (reason, names) in self.excluded {
            let names = Vec::from_iter(names).join(", ");
            self.settings.notices.push(match reason {
                ExclusionReason::Secret => format!("git inside lacks these settings, which may hold a secret: {names}"),
                ExclusionReason::HostOnly => format!("git inside lacks these settings, which work only on the host: {names}"),
                ExclusionReason::Signing => format!(
                    "git inside does not sign ({names}), as it has no key. Sign afterwards with `git rebase --force-rebase \
                     --gpg-sign BASE`, or give the command the key with {}",
                    Escaped(&hint)
                ),
            });
        }
        self.settings
    }
}

/// What `GIT_CONFIG_COUNT` and its companions set.
fn entries_from_environment() -> impl Iterator<Item = Entry> {
    let count: usize = env::var("GIT_CONFIG_COUNT").ok().and_then(|count| count.parse().ok()).unwrap_or(0);
    let entries = (0..count).map_while(|index| {
        let name = env::var(format!("GIT_CONFIG_KEY_{index}")).ok()?;
        let (section, rest) = name.split_once('.')?;
        let (subsection, name) =
            rest.rsplit_once('.').map_or((None, rest), |(middle, name)| (Some(middle.into()), name));
        let key = Key { section: section.to_ascii_lowercase(), subsection, name: name.to_ascii_lowercase() };
        Some(Entry { key, value: Some(env::var_os(format!("GIT_CONFIG_VALUE_{index}"))?.into_vec()) })
    });
    entries
        .filter(|entry| !is_include(&entry.key) && Config::parse(&config::write(std::slice::from_ref(entry))).is_some())
}

fn is_include(key: &Key) -> bool {
    matches!((key.section.as_str(), key.subsection.is_some()), ("include", false) | ("includeif", true))
        && key.name == "path"
}

fn names_path(key: &Key) -> bool {
    key.subsection.is_none() && PATH_SETTINGS.contains(&(key.section.as_str(), key.name.as_str()))
}

fn host_file_bytes() -> usize {
    usize::try_from(HOST_FILE_BYTES.row().default).unwrap_or(usize::MAX)
}
