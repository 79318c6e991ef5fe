//! The formats of common secrets, and a search whose time is linear whatever the pattern.

use std::ops::Range;
use std::sync::LazyLock;

use regex_automata::Input;
use regex_automata::meta::{BuildError, Config, Regex};
use regex_automata::util::syntax;

/// How far a match is followed without growing, unless it is longer than this already.
const LOOKAHEAD: usize = 256;
/// For each pattern's lazily built automaton, in each direction.
const CACHE_BYTES: usize = 64 * 1024;

/// A token starts a word, or follows an escape that ends in a letter or digit: of JSON, a form or a terminal's colour.
const START: &str = r"(?:\b|\\[nrt]|\\u[0-9A-Fa-f]{4}|%[0-9A-Fa-f]{2}|\[[0-9;]{0,16}m)";

/// Only its name gives this key away. The name and the quotes are not part of the secret.
const AWS_SECRET: &str = r#"(?i:(?:aws_?)?secret_?access_?key)[\\"' ]{0,8}[=:][\\"' ]{0,8}[A-Za-z0-9/+]{40}"#;
const AWS_SECRET_BYTES: usize = 40;

/// No match holds a quote or half an escape, so redacted JSON is still JSON. Where two overlap, the first names it.
const FORMATS: [(&str, &str); 17] = [
    ("private_key", r#"BEGIN[A-Z ]* PRIVATE KEY(?: BLOCK)?-----(?:[^"\\]|\\+[^"\\])*?-----END[A-Z ]* PRIVATE KEY"#),
    ("private_key", r"BEGIN[A-Z ]* PRIVATE KEY(?: BLOCK)?-----(?:(?:\s|\\+[nr])*[A-Za-z0-9+/=]{16,})+"),
    ("anthropic", r"sk-ant-[A-Za-z0-9_-]{20,}"),
    ("openai", r"sk-[A-Za-z0-9_-]{20,}"),
    ("aws", r"(?:AKIA|ASIA)[A-Z0-9]{16}\b"),
    ("aws", AWS_SECRET),
    ("github", r"(?:gh[pousr]_[A-Za-z0-9]{36,}|github_pat_[A-Za-z0-9_]{22,})"),
    ("gitlab", r"glpat-[A-Za-z0-9_-]{20,}"),
    ("slack", r"(?:xox[abeprs]|xapp)-[A-Za-z0-9-]{10,}"),
    ("stripe", r"[sr]k_(?:live|test)_[A-Za-z0-9]{16,}"),
    ("google", r"(?:AIza[A-Za-z0-9_-]{34}(?:\w\b|-)|ya29\.[A-Za-z0-9_-]{20,}|GOCSPX-[A-Za-z0-9_-]{28})"),
    ("hugging_face", r"hf_[A-Za-z0-9]{34,}"),
    ("nvidia", r"nvapi-[A-Za-z0-9_-]{32,}"),
    ("npm", r"npm_[A-Za-z0-9]{36,}"),
    ("pypi", r"pypi-AgE[A-Za-z0-9_-]{50,}"),
    ("sendgrid", r"SG\.[A-Za-z0-9_-]{22}\.[A-Za-z0-9_-]{43}"),
    ("jwt", r"eyJ[A-Za-z0-9_-]{10,}\.eyJ[A-Za-z0-9_-]{10,}\.[A-Za-z0-9_-]{10,}"),
];

/// Compiled when first used. Most bodies hold no secret, which [`ANY_FORMAT`] finds out in one pass.
static EACH_FORMAT: LazyLock<Vec<Pattern>> = LazyLock::new(|| {
    let lead = |format| if format == AWS_SECRET { Lead::Name } else { Lead::Escape };
    let pattern = |(name, format): (&str, _)| Pattern { name: name.into(), regex: known(format), lead: lead(format) };
    FORMATS.map(pattern).into()
});
static ANY_FORMAT: LazyLock<Regex> = LazyLock::new(|| known(&FORMATS.map(|(_, format)| format).join("|")));

pub(super) struct Pattern {
    pub(super) name: String,
    regex: Regex,
    lead: Lead,
}

/// What a match may hold before the secret.
enum Lead {
    Nothing,
    /// One of [`START`].
    Escape,
    /// That of [`AWS_SECRET`].
    Name,
}

/// The known formats, or none if `text` holds none of them.
pub(super) fn formats_in(text: &[u8]) -> &'static [Pattern] {
    if ANY_FORMAT.is_match(text) { &EACH_FORMAT } else { &[] }
}

fn known(format: &str) -> Regex {
    let roomy = Config::new().hybrid_cache_capacity(4 * CACHE_BYTES);
    compile(&format!("{START}(?:{format})"), roomy).expect("the tests compile every format")
}

fn compile(pattern: &str, config: Config) -> Result<Regex, Box<BuildError>> {
    let bytewise = syntax::Config::new().unicode(false).utf8(false);
    Ok(Regex::builder().configure(config.utf8_empty(false)).syntax(bytewise).build(pattern)?)
}

impl Pattern {
    /// One of the operator's. An error says what is wrong with it.
    pub(super) fn new(name: String, pattern: &str, most_bytes: usize) -> Result<Self, Option<String>> {
        let config = Config::new().nfa_size_limit(Some(most_bytes)).hybrid_cache_capacity(CACHE_BYTES);
        let regex = compile(pattern, config).map_err(|error| {
            // The last line has the cause, and those before it repeat the pattern.
            Some(error.syntax_error()?.to_string().lines().last()?.trim_start_matches("error: ").to_owned())
        })?;
        let parsed = syntax::parse_with(pattern, &syntax::Config::new().unicode(false).utf8(false));
        if parsed.is_ok_and(|parsed| parsed.properties().minimum_len() == Some(0)) {
            return Err(Some("it can match no text at all".into()));
        }
        Ok(Self { name, regex, lead: Lead::Nothing })
    }

    /// The first match at or after `from`.
    ///
    /// A plain search may read to the end of the text in the hope of a longer match, and do so again for each match,
    /// which is quadratic. This one reads on only in proportion to what it has found.
    pub(super) fn find(&self, text: &[u8], from: usize) -> Option<Range<usize>> {
        let earliest = self.regex.search_half(&Input::new(text).range(from..).earliest(true))?.offset();
        let mut window = from..text.len().min(earliest + 2 * LOOKAHEAD);
        loop {
            let found = self.regex.search(&Input::new(text).range(window.clone()))?.range();
            let ahead = found.len().max(LOOKAHEAD);
            if window.end >= text.len().min(found.end + ahead) {
                return Some(found.start + self.lead.length(&text[found.clone()])..found.end);
            }
            window = found.start..text.len().min(found.end + 2 * ahead);
        }
    }
}

impl Lead {
    fn length(&self, found: &[u8]) -> usize {
        match (self, found) {
            (Self::Name, _) => found.len() - AWS_SECRET_BYTES,
            (Self::Escape, [b'\\', b'u', ..]) => 6,
            (Self::Escape, [b'\\', ..]) => 2,
            (Self::Escape, [b'%', ..]) => 3,
            (Self::Escape, [b'[', ..]) => found.iter().position(|byte| *byte == b'm').map_or(0, |at| at + 1),
            _ => 0,
        }
    }
}
