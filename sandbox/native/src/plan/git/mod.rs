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
use weir_text::Plain;

use self::unfit::Unfit;
pub(crate) use self::unfit::without_login;
use super::layout::{Access, Layout, Source};
use super::paths::{Resolved, read_settings};

/// Where the edited copies of conditionally included files are.
const INCLUDES: &str = "/.weir/git-includes";
/// What comes before the user's settings, which may override it.
///
/// When an HTTP/2 window cuts the end of an upload short, some versions of libcurl ask git for more after it has given
/// all, and both then wait for ever. The supervisor's windows are small, so a large push would hang now and then.
const DEFAULTS: &str = "[http]\n\tversion = HTTP/1.1\n";
/// The settings that name a file or a directory which git reads.
const PATHS: [(&str, &str); 7] = [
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
pub(crate) struct Carried {
    /// What `~/.gitconfig` is to say inside.
    pub(crate) text: String,
    /// The host paths that are shared, read-only, because a setting names them.
    pub(crate) shared: Vec<PathBuf>,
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
pub(crate) struct Local {
    pub(crate) text: Vec<u8>,
    left_out: Vec<(Unfit, String)>,
}

/// A line of the user's settings, with what it includes if it is a conditional include.
struct Line {
    entry: Entry,
    included: Option<Vec<Line>>,
    /// Whether its file is one that a sandbox or a cloned repository could have written.
    is_exposed: bool,
}

struct Carrier<'a> {
    layout: &'a mut Layout,
    state: &'a Path,
    carried: Carried,
    left_out: BTreeMap<Unfit, BTreeSet<String>>,
    /// The values of `user.signingKey` and `gpg.format`.
    signing_keys: Vec<PathBuf>,
    signs_with_ssh: bool,
    includes: usize,
}

/// Reads the user's settings, and adds the files that they name to `layout`. `git` is the project's git directory.
pub(super) fn carry(layout: &mut Layout, home: &Path, state: &Path, git: Option<&Path>) -> Carried {
    let mut carrier = Carrier {
        layout,
        state,
        carried: Carried { home: home.into(), ..Carried::default() },
        left_out: BTreeMap::new(),
        signing_keys: Vec::new(),
        signs_with_ssh: false,
        includes: 0,
    };
    let lines = carrier.load_all();
    let local = git.and_then(|git| crate::review::read_config(git, host_file_bytes())).unwrap_or_default();
    let local_entries = Config::parse(&local).map(|config| config.entries()).unwrap_or_default();
    local_entries.iter().for_each(|entry| carrier.note(entry));
    carrier.carried.can_sign = carrier.has_key();

    carrier.carried.text = DEFAULTS.to_owned() + &carrier.render(lines);
    for (why, name) in local_config(&local, carrier.carried.can_sign).left_out {
        carrier.left_out.entry(why).or_default().insert(name);
    }
    local_entries.iter().for_each(|entry| carrier.check_local_path(entry));
    carrier.conclude()
}

/// Takes secrets out of a repository's configuration, and signing too unless the sandbox has the key.
pub(crate) fn local_config(text: &[u8], can_sign: bool) -> Local {
    let Some(config) = Config::parse(text) else { return Local { text: text.into(), left_out: Vec::new() } };
    let (mut changes, mut left_out) = (Settings::new(), Vec::new());
    for (key, values) in config.settings() {
        let mut kept = Vec::new();
        for value in &values {
            let entry = Entry { key: key.clone(), value: value.as_deref().map(without_login) };
            if entry.value != *value {
                left_out.push((Unfit::Secret, format!("the log-in in {}", unfit::name(&key))));
            }
            match Unfit::of(&entry) {
                Some(why @ Unfit::Secret) => left_out.push((why, unfit::name(&key))),
                Some(why @ Unfit::Signing) if !can_sign => left_out.push((why, unfit::name(&key))),
                _ => kept.push(entry.value),
            }
        }
        if kept != values {
            changes.extend(unfit::in_place_of(&key).map(|Entry { key, value }| (key, vec![value])));
            changes.insert(key, kept);
        }
    }
    let text = config.with(&changes);
    // A comment may hold an old secret, and a file that is written anew from its entries has no comments.
    match Config::parse(&text) {
        Some(config) if unfit::has_secret_comment(&text) => Local { text: config::write(&config.entries()), left_out },
        _ => Local { text, left_out },
    }
}

/// A configuration without its secrets, or `None` if it has none. One that cannot be read but may have some is empty.
pub(crate) fn without_secrets(text: &[u8]) -> Option<String> {
    if Config::parse(text).is_none() {
        return unfit::may_hold_secret(&String::from_utf8_lossy(text)).then(String::new);
    }
    let clean = local_config(text, true).text;
    (clean != text).then(|| String::from_utf8_lossy(&clean).into_owned())
}

/// A path from a setting, with a leading `~/` taken as the home.
pub(crate) fn expand(value: &[u8], home: &Path) -> PathBuf {
    let path = Path::new(OsStr::from_bytes(value));
    path.strip_prefix("~").map_or_else(|_| path.to_owned(), |rest| home.join(rest))
}

impl Carrier<'_> {
    /// Every line that applies outside, from the lowest precedence to the highest.
    fn load_all(&mut self) -> Vec<Line> {
        let variable = |name: &str| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let home = self.carried.home.clone();
        let xdg = variable("XDG_CONFIG_HOME").unwrap_or_else(|| home.join(".config")).join("git");
        let mut lines = Vec::new();
        for (name, file) in [("excludesfile", "ignore"), ("attributesfile", "attributes")] {
            self.note_path(&Resolved::new(&xdg.join(file)));
            if xdg.join(file).is_file() {
                let key = Key { section: "core".into(), subsection: None, name: name.into() };
                let entry = Entry { key, value: Some(xdg.join(file).into_os_string().into_vec()) };
                lines.push(Line { entry, included: None, is_exposed: false });
            }
        }
        if variable("GIT_CONFIG_NOSYSTEM").is_none() {
            match variable("GIT_CONFIG_SYSTEM") {
                Some(file) => lines.extend(self.load(&file)),
                // The sandbox reads this file itself, but not the files that it names.
                None => {
                    let file = Path::new("/etc/gitconfig");
                    if let Some(text) = read_settings(file).ok().as_deref().and_then(without_secrets) {
                        self.layout.put(&Resolved::new(file).path, Source::File(text));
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
        lines.extend(from_variables().map(|entry| Line { entry, included: None, is_exposed: false }));
        lines
    }

    fn load(&mut self, file: &Path) -> Vec<Line> {
        let found = Resolved::new(&std::path::absolute(file).unwrap_or_default());
        if found.path == Path::new("/dev/null") {
            return Vec::new();
        }
        if self.carried.sources.len() as u64 >= GIT_SETTINGS_FILES.row().default {
            return self.unreadable(file, "too many files are included");
        }
        let is_exposed =
            found.links.iter().map(|(link, _)| link).chain([&found.path]).any(|it| self.layout.is_writable(it));
        self.carried.sources.push(found.path.clone());
        self.carried.named_paths.extend(found.links.iter().map(|(link, _)| link.clone()));
        let text = match read_settings(&found.path) {
            Ok(text) => text,
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => return Vec::new(),
            Err(error) => return self.unreadable(file, error),
        };
        let Some(config) = Config::parse(&text) else { return self.unreadable(file, "it is not valid") };

        let (mut lines, folder) = (Vec::new(), file.parent().unwrap_or(file));
        for mut entry in config.entries() {
            self.note(&entry);
            if !is_include(&entry.key) {
                lines.push(Line { entry, included: None, is_exposed });
                continue;
            }
            let Some(path) = entry.value.as_deref().map(|value| folder.join(expand(value, &self.carried.home))) else {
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
                    *condition = [prefix, found.path.with_file_name("").as_os_str().as_bytes(), rest].concat();
                }
            }
            lines.push(Line { entry, included: Some(included), is_exposed });
        }
        lines
    }

    fn unreadable(&mut self, file: &Path, cause: impl std::fmt::Display) -> Vec<Line> {
        let file = file.to_string_lossy();
        let notice = format!("git inside lacks the settings in {}: {cause}", Plain(&file));
        if !self.carried.notices.contains(&notice) {
            self.carried.notices.push(notice);
        }
        Vec::new()
    }

    /// Notes the settings that decide what weir does about others.
    fn note(&mut self, Entry { key, value }: &Entry) {
        match (key.section.as_str(), key.name.as_str(), value.as_deref()) {
            ("user", "signingkey", Some(value)) => self.signing_keys.push(expand(value, &self.carried.home)),
            ("filter", "clean", Some(value)) => self.carried.uses_lfs |= value.starts_with(b"git-lfs "),
            ("gpg", "format", Some(value)) => self.signs_with_ssh = value == b"ssh",
            _ => {}
        }
    }

    fn has_key(&self) -> bool {
        let is_shared = |path: &Path| path.is_absolute() && self.layout.shows(&Resolved::new(path).path);
        if !self.signs_with_ssh {
            return is_shared(&self.carried.home.join(".gnupg"));
        }
        // ssh-keygen looks for the private key beside a public one.
        let private = |key: &PathBuf| {
            if key.extension().is_some_and(|it| it == "pub") { key.with_extension("") } else { key.clone() }
        };
        self.signing_keys.iter().any(|key| is_shared(key) && is_shared(&private(key)))
    }

    fn render(&mut self, lines: Vec<Line>) -> String {
        let mut entries = Vec::new();
        for Line { mut entry, included, is_exposed } in lines {
            let why = Unfit::of(&entry).filter(|why| *why != Unfit::Signing || !self.carried.can_sign);
            if let Some(why) = why.or_else(|| self.missing_program(&entry)) {
                self.left_out.entry(why).or_default().insert(unfit::name(&entry.key));
                entries.extend(unfit::in_place_of(&entry.key));
                continue;
            }
            if let Some(included) = included {
                self.includes += 1;
                let copy = format!("{INCLUDES}/{}", self.includes);
                let text = self.render(included);
                self.layout.put(Path::new(&copy), Source::File(text));
                entry.value = Some(copy.into_bytes());
            } else if names_path(&entry.key) {
                self.share_named(&mut entry, is_exposed);
            }
            entries.push(entry);
        }
        String::from_utf8_lossy(&config::write(&entries)).into_owned()
    }

    /// Shares what a setting names, and makes the setting name it by its real path.
    fn share_named(&mut self, entry: &mut Entry, is_exposed: bool) {
        let path = expand(entry.value.as_deref().unwrap_or_default(), &self.carried.home);
        let is_hooks = entry.key.name == "hookspath";
        if path.is_relative() {
            self.carried.relative_hooks.extend(is_hooks.then_some(path));
            return;
        }
        let found = Resolved::new(&path);
        self.note_path(&found);
        if !found.exists {
            return;
        }
        let takes_directory = is_hooks || entry.key.name == "templatedir";
        if (found.path.is_dir() && !takes_directory) || !self.share(&found, is_exposed) {
            return self.not_shared(&entry.key, &found.path);
        }
        if !found.links.is_empty() {
            entry.value = Some(found.path.clone().into_os_string().into_vec());
        }
        // Hooks are often links into a repository of dotfiles.
        for hook in found.path.read_dir().into_iter().flatten().flatten().filter(|_| is_hooks) {
            let target = Resolved::new(&hook.path());
            if !target.links.is_empty() {
                self.note_path(&target);
            }
            if !target.links.is_empty() && target.path.is_file() && self.share(&target, is_exposed) {
                self.layout.put_links(&target);
            }
        }
    }

    fn note_path(&mut self, found: &Resolved) {
        self.carried.named_paths.extend(found.links.iter().map(|(link, _)| link).chain([&found.path]).cloned());
    }

    /// False if the sandbox must not be given the path on the word of this setting.
    fn share(&mut self, found: &Resolved, is_exposed: bool) -> bool {
        let path = &found.path;
        if self.layout.shows(path) {
            return true;
        }
        let is_planted = is_exposed || found.links.iter().any(|(link, _)| self.layout.is_writable(link));
        let holds_too_much = self.carried.home.starts_with(path) || path.starts_with(self.state);
        if is_planted || holds_too_much || path.to_str().is_none() || !(path.is_file() || path.is_dir()) {
            return false;
        }
        self.layout.put(path, Source::host(path, Access::Read, !super::holds_system(path)));
        self.carried.shared.push(path.clone());
        true
    }

    /// A repository's own configuration may have come with the project, so it chooses nothing to share.
    fn check_local_path(&mut self, Entry { key, value }: &Entry) {
        let path = expand(value.as_deref().unwrap_or_default(), &self.carried.home);
        if (names_path(key) || is_include(key)) && path.is_absolute() {
            let found = Resolved::new(&path);
            if found.exists && !self.layout.shows(&found.path) {
                self.not_shared(key, &found.path);
            }
        }
    }

    fn not_shared(&mut self, key: &Key, path: &Path) {
        let (name, path) = (unfit::name(key), path.to_string_lossy());
        let path = Plain(&path);
        self.carried
            .notices
            .push(format!("git inside cannot read {path}, which {name} names; share it with --ro {path}"));
    }

    /// Programs on PATH are shared already. A filter stays, so that git fails instead of storing the wrong content.
    fn missing_program(&mut self, Entry { key, value }: &Entry) -> Option<Unfit> {
        let first = value.as_deref()?.split(u8::is_ascii_whitespace).next()?;
        let program = expand(first, &self.carried.home);
        let is_filter = key.section == "filter";
        let runs =
            is_filter || key.section == "pager" || ["editor", "pager", "external", "difffilter"].contains(&&*key.name);
        if !runs || program.is_relative() || self.layout.shows(&Resolved::new(&program).path) {
            return None;
        }
        if is_filter {
            self.not_shared(key, &program);
            return None;
        }
        Some(Unfit::HostOnly)
    }

    fn conclude(mut self) -> Carried {
        let fix = match self.signing_keys.last().filter(|key| key.is_absolute()) {
            _ if !self.signs_with_ssh => "--rw ~/.gnupg".into(),
            Some(key) if key.extension().is_some_and(|it| it == "pub") => {
                format!("--ro {} --ro {}", key.display(), key.with_extension("").display())
            }
            Some(key) => format!("--ro {}", key.display()),
            None => "--ro, and name its file in user.signingKey".into(),
        };
        for (why, names) in self.left_out {
            let names = Vec::from_iter(names).join(", ");
            self.carried.notices.push(match why {
                Unfit::Secret => format!("git inside lacks these settings, which may hold a secret: {names}"),
                Unfit::HostOnly => format!("git inside lacks these settings, which work only on the host: {names}"),
                Unfit::Signing => format!(
                    "git inside does not sign ({names}), as it has no key. Sign afterwards with `git rebase --force-rebase \
                     --gpg-sign BASE`, or give the command the key with {}",
                    Plain(&fix)
                ),
            });
        }
        self.carried
    }
}

/// What `GIT_CONFIG_COUNT` and its companions set.
fn from_variables() -> impl Iterator<Item = Entry> {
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
    key.subsection.is_none() && PATHS.contains(&(key.section.as_str(), key.name.as_str()))
}

fn host_file_bytes() -> usize {
    usize::try_from(HOST_FILE_BYTES.row().default).unwrap_or(usize::MAX)
}
