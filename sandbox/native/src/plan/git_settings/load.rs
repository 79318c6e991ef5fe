//! This module reads the user's git settings from every place that git would, following includes.

use std::env;
use std::io::ErrorKind;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use weir_git_guard::config::{self, Config, Entry, Key};
use weir_git_guard::sanitize::without_secrets;
use weir_git_guard::{UserGitSettings, expand_home};
use weir_limits::sandbox::GIT_SETTINGS_FILES;
use weir_sys::path::{ResolvedPath, resolve_path};
use weir_text::Escaped;

use crate::mount_table::{MountSource, MountTable};
use crate::plan::host_files::read_host_file;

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

/// The user's settings, before anything is excluded from them.
pub(super) struct Loaded {
    /// Every line that applies on the host, from the lowest precedence to the highest.
    pub(super) lines: Vec<Line>,
    /// The facts that reading has found. The text is not filled in yet.
    pub(super) settings: UserGitSettings,
    pub(super) signing: Signing,
}

/// One line of the user's settings.
pub(super) struct Line {
    pub(super) entry: Entry,
    /// For a conditional include, the lines of the included file.
    pub(super) included: Option<Vec<Line>>,
    /// Whether a sandbox or a cloned repository could have written the line's file.
    pub(super) is_untrusted: bool,
}

/// How the user signs commits.
#[derive(Default)]
pub(super) struct Signing {
    /// The values of `user.signingKey`.
    keys: Vec<PathBuf>,
    /// Whether `gpg.format` is `ssh`.
    uses_ssh: bool,
}

impl Signing {
    /// Returns whether the sandbox can see a key to sign with.
    pub(super) fn has_shared_key(&self, layout: &MountTable, home: &Path) -> bool {
        let is_shared = |path: &Path| path.is_absolute() && layout.is_visible(&resolve_path(path));
        if !self.uses_ssh {
            return is_shared(&home.join(".gnupg"));
        }
        self.keys.iter().any(|key| {
            is_shared(key) && private_key_for(key).is_none_or(|private| is_shared(&private))
        })
    }

    /// Returns the flags that would share the signing key, for a message.
    pub(super) fn flags_to_share_key(&self) -> String {
        if !self.uses_ssh {
            return "--rw ~/.gnupg".into();
        }
        let Some(key) = self.keys.last().filter(|key| key.is_absolute()) else {
            return "--ro, and name its file in user.signingKey".into();
        };
        match private_key_for(key) {
            Some(private) => format!("--ro {} --ro {}", key.display(), private.display()),
            None => format!("--ro {}", key.display()),
        }
    }
}

/// Returns the private key that ssh-keygen would use next to `key`, if `key` is a public key.
fn private_key_for(key: &Path) -> Option<PathBuf> {
    if key.extension()? == "pub" {
        Some(key.with_extension(""))
    } else {
        None
    }
}

/// Reads the user's system and global settings. The repository's `local_entries` only add to what
/// is known about signing and LFS.
///
/// If `/etc/gitconfig` contains a secret, this also overlays it in `layout` with a copy that does
/// not.
pub(super) fn load(layout: &mut MountTable, home: &Path, local_entries: &[Entry]) -> Loaded {
    let settings = UserGitSettings {
        home: home.into(),
        ..UserGitSettings::default()
    };
    let mut loader = Loader {
        layout,
        settings,
        signing: Signing::default(),
    };
    let lines = loader.load_all();
    for entry in local_entries {
        loader.record_setting(entry);
    }
    Loaded {
        lines,
        settings: loader.settings,
        signing: loader.signing,
    }
}

struct Loader<'a> {
    layout: &'a mut MountTable,
    settings: UserGitSettings,
    signing: Signing,
}

impl Loader<'_> {
    fn load_all(&mut self) -> Vec<Line> {
        let variable = |name: &str| {
            env::var_os(name)
                .filter(|value| !value.is_empty())
                .map(PathBuf::from)
        };
        let home = self.settings.home.clone();
        let xdg = variable("XDG_CONFIG_HOME")
            .unwrap_or_else(|| home.join(".config"))
            .join("git");
        let mut lines = Vec::new();

        // git reads these two files by default, but the sandbox's home does not have them, so they
        // become explicit settings.
        for (name, file) in [("excludesfile", "ignore"), ("attributesfile", "attributes")] {
            self.settings
                .named_paths
                .extend(ResolvedPath::new(&xdg.join(file)).hops().cloned());
            if xdg.join(file).is_file() {
                let key = Key {
                    section: "core".into(),
                    subsection: None,
                    name: name.into(),
                };
                let entry = Entry {
                    key,
                    value: Some(xdg.join(file).into_os_string().into_vec()),
                };
                lines.push(Line {
                    entry,
                    included: None,
                    is_untrusted: false,
                });
            }
        }

        if variable("GIT_CONFIG_NOSYSTEM").is_none() {
            match variable("GIT_CONFIG_SYSTEM") {
                Some(file) => lines.extend(self.load(&file)),
                None => lines.extend(self.load_system_paths()),
            }
        }

        let global = variable("GIT_CONFIG_GLOBAL").map(|file| vec![file]);
        for file in global.unwrap_or_else(|| vec![xdg.join("config"), home.join(".gitconfig")]) {
            lines.extend(self.load(&file));
        }
        lines.extend(entries_from_environment().map(|entry| Line {
            entry,
            included: None,
            is_untrusted: false,
        }));
        lines
    }

    /// Returns only the lines of `/etc/gitconfig` that name a path. The sandbox reads that file
    /// itself, but cannot see the files that it names.
    fn load_system_paths(&mut self) -> Vec<Line> {
        let file = Path::new("/etc/gitconfig");
        if let Some(text) = read_host_file(file)
            .ok()
            .as_deref()
            .and_then(without_secrets)
        {
            self.layout
                .insert(&ResolvedPath::new(file).path, MountSource::File(text));
        }
        let mut lines = self.load(file);
        lines.retain(|line| names_path(&line.entry.key));
        lines
    }

    /// Reads one file, and the files that it includes.
    fn load(&mut self, file: &Path) -> Vec<Line> {
        let resolved = ResolvedPath::new(&std::path::absolute(file).unwrap_or_default());
        if resolved.path == Path::new("/dev/null") {
            return Vec::new();
        }
        if self.settings.sources.len() as u64 >= GIT_SETTINGS_FILES.row().default {
            return self.unreadable(file, "too many files are included");
        }
        let is_untrusted = resolved.hops().any(|hop| self.layout.is_writable(hop));
        self.settings.sources.push(resolved.path.clone());
        self.settings
            .named_paths
            .extend(resolved.link_paths().cloned());

        let text = match read_host_file(&resolved.path) {
            Ok(text) => text,
            Err(error)
                if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) =>
            {
                return Vec::new();
            }
            Err(error) => return self.unreadable(file, error),
        };
        let Some(config) = Config::parse(&text) else {
            return self.unreadable(file, "it is not valid");
        };

        let folder = file.parent().unwrap_or(file);
        let mut lines = Vec::new();
        for mut entry in config.entries() {
            self.record_setting(&entry);
            if !is_include(&entry.key) {
                lines.push(Line {
                    entry,
                    included: None,
                    is_untrusted,
                });
                continue;
            }
            let Some(path) = entry
                .value
                .as_deref()
                .map(|value| folder.join(expand_home(value, &self.settings.home)))
            else {
                continue;
            };
            let included = self.load(&path);
            let Some(condition) = &mut entry.key.subsection else {
                lines.extend(included);
                continue;
            };
            // In a condition, `./` means the directory of the file that has it, and the copy is not
            // in that directory.
            for prefix in [&b"gitdir:"[..], b"gitdir/i:"] {
                if let Some(rest) = condition
                    .strip_prefix(prefix)
                    .and_then(|rest| rest.strip_prefix(b"./"))
                {
                    *condition = [
                        prefix,
                        resolved.path.with_file_name("").as_os_str().as_bytes(),
                        rest,
                    ]
                    .concat();
                }
            }
            lines.push(Line {
                entry,
                included: Some(included),
                is_untrusted,
            });
        }
        lines
    }

    /// Adds a notice that `file` could not be used, and returns no lines.
    fn unreadable(&mut self, file: &Path, cause: impl std::fmt::Display) -> Vec<Line> {
        let file = file.to_string_lossy();
        let notice = format!(
            "git inside lacks the settings in {}: {cause}",
            Escaped(&file)
        );
        if !self.settings.notices.contains(&notice) {
            self.settings.notices.push(notice);
        }
        Vec::new()
    }

    /// Records what a setting says about signing or Git LFS.
    fn record_setting(&mut self, Entry { key, value }: &Entry) {
        match (key.section.as_str(), key.name.as_str(), value.as_deref()) {
            ("user", "signingkey", Some(value)) => self
                .signing
                .keys
                .push(expand_home(value, &self.settings.home)),
            ("filter", "clean", Some(value)) => {
                self.settings.uses_lfs |= value.starts_with(b"git-lfs ")
            }
            ("gpg", "format", Some(value)) => self.signing.uses_ssh = value == b"ssh",
            _ => {}
        }
    }
}

/// Returns the settings that `GIT_CONFIG_COUNT` and its companion variables give.
fn entries_from_environment() -> impl Iterator<Item = Entry> {
    let count: usize = env::var("GIT_CONFIG_COUNT")
        .ok()
        .and_then(|count| count.parse().ok())
        .unwrap_or(0);
    let entries = (0..count).map_while(|index| {
        let name = env::var(format!("GIT_CONFIG_KEY_{index}")).ok()?;
        let (section, rest) = name.split_once('.')?;
        let (subsection, name) = rest
            .rsplit_once('.')
            .map_or((None, rest), |(middle, name)| (Some(middle.into()), name));
        let key = Key {
            section: section.to_ascii_lowercase(),
            subsection,
            name: name.to_ascii_lowercase(),
        };
        Some(Entry {
            key,
            value: Some(env::var_os(format!("GIT_CONFIG_VALUE_{index}"))?.into_vec()),
        })
    });
    // Writing an entry out and parsing it again rejects a name that is not valid.
    entries.filter(|entry| {
        !is_include(&entry.key)
            && Config::parse(&config::write(std::slice::from_ref(entry))).is_some()
    })
}

/// Returns whether `key` is `include.path` or `includeIf.CONDITION.path`.
pub(super) fn is_include(key: &Key) -> bool {
    matches!(
        (key.section.as_str(), key.subsection.is_some()),
        ("include", false) | ("includeif", true)
    ) && key.name == "path"
}

/// Returns whether `key` is a setting that names a file or a directory which git reads.
pub(super) fn names_path(key: &Key) -> bool {
    key.subsection.is_none() && PATH_SETTINGS.contains(&(key.section.as_str(), key.name.as_str()))
}
