//! What the sandbox has in place of a secret, in OpenShell's grammar.

use std::ops::Range;
use std::sync::LazyLock;

use memchr::memmem::Finder;

use crate::escape;

const MARKER: &str = "openshell:resolve:env:";
/// For clients that check a token's shape: `xoxb-OPENSHELL-RESOLVE-ENV-v1_KEY`.
const ALIAS: &str = "OPENSHELL-RESOLVE-ENV-";
/// There is only ever this revision. A placeholder so outlives a change of its secret, and is the same in every run.
const REVISION: &str = "v1_";

static FINDERS: LazyLock<[Finder<'static>; 2]> = LazyLock::new(|| [MARKER, ALIAS].map(Finder::new));

pub(crate) struct Found<'a> {
    pub(crate) span: Range<usize>,
    /// `None` if weir never gives out such a placeholder.
    pub(crate) variable: Option<&'a str>,
}

pub(crate) fn of(variable: &str) -> String {
    format!("{MARKER}{REVISION}{variable}")
}

/// Whether `text` holds the start of a placeholder, as it is or percent-encoded.
pub fn is_marked(text: &[u8]) -> bool {
    let holds = |text: &[u8]| FINDERS.iter().any(|finder| finder.find(text).is_some());
    // Most of a head is names and short values, and every request is looked through.
    if text.len() < MARKER.len().min(ALIAS.len()) {
        return false;
    }
    holds(text) || (memchr::memchr(b'%', text).is_some() && holds(&escape::decode(text, false)))
}

/// Every placeholder in `text`, in order.
pub(crate) fn all(text: &[u8]) -> impl Iterator<Item = Found<'_>> {
    let mut next = [0, 1].map(|kind| FINDERS[kind].find(text));
    let mut done = 0;
    std::iter::from_fn(move || {
        for (at, finder) in next.iter_mut().zip(&*FINDERS).filter(|(at, _)| at.is_some_and(|at| at < done)) {
            *at = finder.find(&text[done..]).map(|at| done + at);
        }
        let at = next.into_iter().flatten().min()?;
        let is_alias = next[1] == Some(at);
        let prefix = text[done..at].iter().rev().take_while(|byte| is_alias && escape::is_unreserved(**byte)).count();
        let key = &text[at + if is_alias { ALIAS.len() } else { MARKER.len() }..];
        let length = key.iter().take_while(|byte| byte.is_ascii_alphanumeric() || **byte == b'_').count();
        done = text.len() - key.len() + length;
        let variable = str::from_utf8(&key[..length]).ok().and_then(|key| key.strip_prefix(REVISION));
        Some(Found { span: at - prefix..done, variable })
    })
}
