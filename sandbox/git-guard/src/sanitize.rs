//! This module removes secrets from a repository's own configuration before a sandbox sees it.

use crate::config::{self, Config, Entry, Settings};
use crate::exclusion::{self, ExclusionReason, without_login};

/// A repository's configuration, as a sandbox gets it.
pub struct SanitizedConfig {
    /// The text of the file.
    pub text: Vec<u8>,
    /// The reason for each removal, and a description of what was removed.
    pub excluded: Vec<(ExclusionReason, String)>,
}

/// Removes the secrets from a repository's configuration. Unless `can_sign`, it also removes the
/// settings that turn signing on.
///
/// Text that cannot be parsed is returned unchanged.
pub fn sanitize_config(text: &[u8], can_sign: bool) -> SanitizedConfig {
    let Some(config) = Config::parse(text) else {
        return SanitizedConfig {
            text: text.into(),
            excluded: Vec::new(),
        };
    };
    let mut changes = Settings::new();
    let mut excluded = Vec::new();
    for (key, values) in config.settings() {
        let mut kept = Vec::new();
        for value in &values {
            let entry = Entry {
                key: key.clone(),
                value: value.as_deref().map(without_login),
            };
            if entry.value != *value {
                excluded.push((
                    ExclusionReason::Secret,
                    format!("the log-in in {}", exclusion::display_name(&key)),
                ));
            }
            match ExclusionReason::for_entry(&entry) {
                Some(reason @ ExclusionReason::Secret) => {
                    excluded.push((reason, exclusion::display_name(&key)))
                }
                Some(reason @ ExclusionReason::Signing) if !can_sign => {
                    excluded.push((reason, exclusion::display_name(&key)))
                }
                _ => kept.push(entry.value),
            }
        }
        if kept != values {
            changes.extend(
                exclusion::replacement_for(&key).map(|Entry { key, value }| (key, vec![value])),
            );
            changes.insert(key, kept);
        }
    }

    let text = config.with_changes(&changes);
    // A comment may contain an old secret. A file that is rewritten from its entries has no
    // comments.
    match Config::parse(&text) {
        Some(config) if exclusion::has_secret_comment(&text) => SanitizedConfig {
            text: config::write(&config.entries()),
            excluded,
        },
        _ => SanitizedConfig { text, excluded },
    }
}

/// Returns a configuration without its secrets, or `None` if it has none.
///
/// For text that cannot be parsed but may contain a secret, it returns an empty configuration.
pub fn without_secrets(text: &[u8]) -> Option<Vec<u8>> {
    if Config::parse(text).is_none() {
        let is_suspect = exclusion::may_contain_secret(&String::from_utf8_lossy(text));
        return if is_suspect { Some(Vec::new()) } else { None };
    }
    // Only secrets are to be removed here, so the settings for signing stay.
    let can_sign = true;
    let clean = sanitize_config(text, can_sign).text;
    if clean == text { None } else { Some(clean) }
}
