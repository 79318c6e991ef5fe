//! Every decision names the rule that made it, for the audit log and for `weir policy explain`.
//! This module defines that reference.

use std::sync::Arc;

/// The key of every entry that a provider's profile adds starts with this. A policy file may not
/// use such keys.
pub const PROVIDER_ENTRY_PREFIX: &str = "_provider_";

/// These names take the place of an entry's key when a command-line flag has made the decision.
pub(crate) const ALLOW_FLAG: &str = "--allow";
pub(crate) const HOST_PORT_FLAG: &str = "--allow-host-port";

/// Identifies the rule, endpoint or command-line flag that made a decision.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RuleSource {
    /// Holds the entry's key in `network_policies`, or the name of a flag such as `--allow`.
    pub entry: Arc<str>,
    /// Gives the line of the rule or the endpoint. A flag has none.
    pub line: Option<u32>,
    /// Says whether the endpoint has an `access` preset, and so cannot be given `rules` as well.
    pub has_preset: bool,
}

impl RuleSource {
    /// Creates a source that is not in any file, such as a flag.
    pub fn named(name: &str) -> Self {
        Self {
            entry: name.into(),
            line: None,
            has_preset: false,
        }
    }

    /// Returns whether the source is the `--allow` flag.
    pub fn is_allow_flag(&self) -> bool {
        *self.entry == *ALLOW_FLAG
    }

    /// Returns the source for another line of the same entry.
    pub(crate) fn at_line(&self, line: u32) -> Self {
        Self {
            line: Some(line),
            ..self.clone()
        }
    }
}
