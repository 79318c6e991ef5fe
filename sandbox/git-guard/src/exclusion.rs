//! This module decides which of git's settings are kept from a sandbox, and recognises the secrets
//! in them.

use weir_text::Escaped;

use crate::config::{Entry, Key};

/// A setting whose name contains one of these words holds a secret, or says where one is.
const SECRET_NAMES: [&str; 11] = [
    "token",
    "password",
    "passwd",
    "passphrase",
    "smtppass",
    "secret",
    "apikey",
    "api-key",
    "accesskey",
    "extraheader",
    "cookie",
];
/// These strings mark a secret in an alias or another command line.
const SECRET_MARKERS: [&str; 7] = [
    "authorization:",
    "bearer ",
    "token=",
    "token:",
    "password=",
    "secret=",
    "api_key=",
];
/// The tokens of well-known services begin with these prefixes.
const TOKEN_PREFIXES: [&str; 9] = [
    "ghp_",
    "gho_",
    "ghu_",
    "ghs_",
    "ghr_",
    "github_pat_",
    "glpat-",
    "sk-",
    "xoxb-",
];
/// The values in these sections are names of refs, people, paths and keys, which may well look
/// random.
const PLAIN_SECTIONS: [&str; 12] = [
    "branch",
    "remote",
    "submodule",
    "core",
    "user",
    "include",
    "includeif",
    "url",
    "lfs",
    "safe",
    "gpg",
    "commit",
];
/// A run of letters and digits that is this long is treated as a token.
const TOKEN_LENGTH: usize = 20;

/// The reason why a setting is kept from a sandbox.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ExclusionReason {
    /// The setting may contain a secret.
    Secret,
    /// The setting needs the host's network, keys or services.
    HostOnly,
    /// The setting turns signing on, which fails without the key.
    Signing,
}

impl ExclusionReason {
    /// Returns the reason to exclude a setting, or `None` if a sandbox may have it.
    pub fn for_entry(Entry { key, value }: &Entry) -> Option<ExclusionReason> {
        let text = String::from_utf8_lossy(value.as_deref().unwrap_or(b"true"));
        let subsection = String::from_utf8_lossy(key.subsection.as_deref().unwrap_or_default());
        let section = key.section.as_str();
        let name = key.name.as_str();
        let is_on = !["false", "no", "off", "0", ""].contains(&&*text.to_ascii_lowercase());

        let is_named_secret = SECRET_NAMES.iter().any(|word| name.contains(word))
            || ["pass", "key", "auth"].contains(&name);
        // A helper can be a shell function that prints the password.
        let is_inline_helper =
            section == "credential" && text.starts_with('!') && text.contains("password");
        if (is_named_secret && section != "alias")
            || is_inline_helper
            || has_login(&subsection)
            || contains_secret(section, &text)
        {
            return Some(ExclusionReason::Secret);
        }

        let is_host_only = match section {
            "credential" => true,
            "core" => {
                ["askpass", "sshcommand", "gitproxy"].contains(&name)
                    || (name == "fsmonitor" && is_on)
            }
            "http" | "https" => {
                name.starts_with("proxy") || (name.starts_with("ssl") && name != "sslversion")
            }
            "maintenance" => name == "repo",
            // The sandbox has no SSH key, so HTTPS addresses must stay as they are.
            "url" => {
                subsection.starts_with("ssh://")
                    || (!subsection.contains("://") && subsection.contains('@'))
            }
            _ => false,
        };
        if is_host_only {
            return Some(ExclusionReason::HostOnly);
        }

        (is_on && ["gpgsign", "forcesignannotated"].contains(&name))
            .then_some(ExclusionReason::Signing)
    }
}

/// Returns the entry to add when the setting `key` is excluded, if it needs one.
///
/// A filter that has lost its command is marked as required, so that git fails instead of storing
/// the content unfiltered.
pub fn replacement_for(key: &Key) -> Option<Entry> {
    if key.section != "filter" {
        return None;
    }
    Some(Entry {
        key: Key {
            name: "required".into(),
            ..key.clone()
        },
        value: Some(b"true".to_vec()),
    })
}

/// Returns whether a comment in the configuration `text` may contain a secret.
pub(crate) fn has_secret_comment(text: &[u8]) -> bool {
    let text = String::from_utf8_lossy(text);
    text.lines()
        .filter_map(|line| line.split_once(['#', ';']))
        .any(|(_, comment)| may_contain_secret(comment))
}

/// Returns whether free text, which is not known to be settings, may contain a secret.
pub(crate) fn may_contain_secret(text: &str) -> bool {
    let lower = text.to_ascii_lowercase();
    contains_secret("", text) || SECRET_NAMES.iter().any(|name| lower.contains(name))
}

/// Returns a setting's name for a message: without any log-in, and escaped for a terminal.
pub fn display_name(key: &Key) -> String {
    let key = Key {
        subsection: key.subsection.as_deref().map(without_login),
        ..key.clone()
    };
    Escaped(&key.to_string()).to_string()
}

/// Returns a URL without the password or token before its `@`. Any other value is returned
/// unchanged.
pub fn without_login(value: &[u8]) -> Vec<u8> {
    let text = str::from_utf8(value).unwrap_or_default();
    let Some((scheme, rest)) = text.split_once("://") else {
        return value.to_vec();
    };
    let authority = rest.split(['/', ' ']).next().unwrap_or_default();
    match authority.rsplit_once('@') {
        Some((login, _))
            if login.contains(':')
                || words(login).any(|word| is_token(word) || is_random(word)) =>
        {
            format!("{scheme}://{}", &rest[login.len() + 1..]).into_bytes()
        }
        _ => value.to_vec(),
    }
}

fn has_login(text: &str) -> bool {
    without_login(text.as_bytes()) != text.as_bytes()
}

fn contains_secret(section: &str, text: &str) -> bool {
    if text.split_whitespace().any(has_login) {
        return true;
    }
    if ["branch", "remote", "submodule"].contains(&section) {
        return false;
    }
    // A filter's command may well mention passwords, in order to remove them from files.
    if section == "filter" {
        return words(text).any(is_token);
    }
    let lower = text.to_ascii_lowercase();
    words(text).any(is_token)
        || SECRET_MARKERS.iter().any(|mark| lower.contains(mark))
        || (!PLAIN_SECTIONS.contains(&section) && words(text).any(is_random))
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_ascii_alphanumeric() && !"-_".contains(c))
}

fn is_token(word: &str) -> bool {
    word.len() >= TOKEN_LENGTH && TOKEN_PREFIXES.iter().any(|prefix| word.starts_with(prefix))
}

fn is_random(word: &str) -> bool {
    word.split(['-', '_'])
        .any(|run| run.len() >= TOKEN_LENGTH && run.contains(|c: char| c.is_ascii_digit()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Config;

    fn classify(text: &str) -> Option<ExclusionReason> {
        ExclusionReason::for_entry(&Config::parse(text.as_bytes()).unwrap().entries()[0])
    }

    #[test]
    fn secrets_are_distinguished_from_similar_settings() {
        for text in [
            "[http \"https://a.test\"]\nextraHeader = x",
            "[github]\noauth-token = x",
            "[sendemail]\nsmtpPass = x",
            "[url \"https://u:p@a.test/\"]\ninsteadOf = https://a.test/",
            "[url \"https://ghp_aaaaaaaaaaaaaaaaaaaaaaaa@a.test/\"]\ninsteadOf = a:",
            "[alias]\npr = !curl -H 'Authorization: x' https://a.test",
            "[tool]\nid = 0123456789abcdef0123456789abcdef",
            "[credential]\nhelper = \"!f() { echo password=x; }; f\"",
        ] {
            assert_eq!(classify(text), Some(ExclusionReason::Secret), "{text}");
        }
        for text in [
            "[user]\nsigningKey = 0123456789ABCDEF0123456789ABCDEF01234567",
            "[branch \"token\"]\nmerge = refs/heads/sk-0123456789abcdef0123456789",
            "[remote \"a\"]\nurl = https://someone@a.test/b",
            "[alias]\nlg = log --graph --pretty=format:'%h %an' --abbrev-commit",
            "[author]\nname = A",
            "[commit]\ngpgSign = false",
        ] {
            assert_eq!(classify(text), None, "{text}");
        }
        assert_eq!(
            classify("[url \"git@a.test:\"]\ninsteadOf = https://a.test/"),
            Some(ExclusionReason::HostOnly)
        );
        assert_eq!(classify("[tag]\ngpgSign"), Some(ExclusionReason::Signing));
    }
}
