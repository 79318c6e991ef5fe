//! The patterns that `weir/secrets` searches for: the formats of common secrets, and a policy's
//! custom patterns.
//!
//! Finding all the matches of any pattern takes time linear in the size of the text.

use std::ops::Range;
use std::sync::LazyLock;

use regex_automata::Input;
use regex_automata::meta::{BuildError, Config, Regex};
use regex_automata::util::syntax;

/// The least distance past the end of a match that is searched for a longer match.
const MIN_LOOKAHEAD_BYTES: usize = 256;
/// The size of the cache for a custom pattern's lazy DFA, in each direction.
const CUSTOM_CACHE_BYTES: usize = 64 * 1024;
/// The size of the same cache for a known format.
const KNOWN_CACHE_BYTES: usize = 4 * CUSTOM_CACHE_BYTES;

/// What comes before a token: a word boundary, or an escape that ends in a letter or a digit and so
/// hides the boundary. The escapes are those of JSON, of forms, and of terminal colours.
const TOKEN_START: &str = r"(?:\b|\\[nrt]|\\u[0-9A-Fa-f]{4}|%[0-9A-Fa-f]{2}|\[[0-9;]{0,16}m)";

/// An AWS secret key has no prefix, so it is recognized by the name before it. The name and the
/// quotes are not redacted.
const AWS_SECRET: &str =
    r#"(?i:(?:aws_?)?secret_?access_?key)[\\"' ]{0,8}[=:][\\"' ]{0,8}[A-Za-z0-9/+]{40}"#;
const AWS_SECRET_BYTES: usize = 40;

/// The name and the pattern of each known format. Where two match the same text, the finding has
/// the first one's name.
///
/// No match contains a quote or half of an escape, so redacted JSON is still JSON.
const FORMATS: [(&str, &str); 17] = [
    (
        "private_key",
        r#"BEGIN[A-Z ]* PRIVATE KEY(?: BLOCK)?-----(?:[^"\\]|\\+[^"\\])*?-----END[A-Z ]* PRIVATE KEY"#,
    ),
    (
        "private_key",
        r"BEGIN[A-Z ]* PRIVATE KEY(?: BLOCK)?-----(?:(?:\s|\\+[nr])*[A-Za-z0-9+/=]{16,})+",
    ),
    ("anthropic", r"sk-ant-[A-Za-z0-9_-]{20,}"),
    ("openai", r"sk-[A-Za-z0-9_-]{20,}"),
    ("aws", r"(?:AKIA|ASIA)[A-Z0-9]{16}\b"),
    ("aws", AWS_SECRET),
    (
        "github",
        r"(?:gh[pousr]_[A-Za-z0-9]{36,}|github_pat_[A-Za-z0-9_]{22,})",
    ),
    ("gitlab", r"glpat-[A-Za-z0-9_-]{20,}"),
    ("slack", r"(?:xox[abeprs]|xapp)-[A-Za-z0-9-]{10,}"),
    ("stripe", r"[sr]k_(?:live|test)_[A-Za-z0-9]{16,}"),
    (
        "google",
        r"(?:AIza[A-Za-z0-9_-]{34}(?:\w\b|-)|ya29\.[A-Za-z0-9_-]{20,}|GOCSPX-[A-Za-z0-9_-]{28})",
    ),
    ("hugging_face", r"hf_[A-Za-z0-9]{34,}"),
    ("nvidia", r"nvapi-[A-Za-z0-9_-]{32,}"),
    ("npm", r"npm_[A-Za-z0-9]{36,}"),
    ("pypi", r"pypi-AgE[A-Za-z0-9_-]{50,}"),
    ("sendgrid", r"SG\.[A-Za-z0-9_-]{22}\.[A-Za-z0-9_-]{43}"),
    (
        "jwt",
        r"eyJ[A-Za-z0-9_-]{10,}\.eyJ[A-Za-z0-9_-]{10,}\.[A-Za-z0-9_-]{10,}",
    ),
];

/// The known formats, each compiled separately on first use.
static KNOWN_PATTERNS: LazyLock<[SecretPattern; FORMATS.len()]> = LazyLock::new(|| {
    FORMATS.map(|(name, format)| SecretPattern {
        name: name.into(),
        regex: compile_known(format),
        prefix: if format == AWS_SECRET {
            MatchPrefix::AwsKeyName
        } else {
            MatchPrefix::TokenStart
        },
    })
});

/// The union of the known formats. Most payloads contain no secret, and this finds that out in one
/// pass.
static ANY_KNOWN_FORMAT: LazyLock<Regex> =
    LazyLock::new(|| compile_known(&FORMATS.map(|(_, format)| format).join("|")));

/// A compiled pattern for one kind of secret.
pub(super) struct SecretPattern {
    /// The name that its findings have in the audit log.
    pub(super) name: String,
    regex: Regex,
    prefix: MatchPrefix,
}

/// The context that a pattern matches before the secret itself, and which is not redacted.
enum MatchPrefix {
    /// The whole match is the secret.
    None,
    /// The match may start with one of the escapes in [`TOKEN_START`].
    TokenStart,
    /// The match starts with the name in [`AWS_SECRET`].
    AwsKeyName,
}

/// The reason why a custom pattern is rejected.
#[derive(Debug)]
pub(super) enum PatternError {
    /// The pattern is not a valid regular expression, for the reason given.
    Syntax(String),
    /// The pattern matches the empty string, so a search would never advance.
    MatchesEmpty,
    /// The compiled pattern exceeds the size limit.
    TooLarge,
}

/// Returns the known patterns to search `text` with: all of them, or none if none of them matches.
pub(super) fn known_patterns_for(text: &[u8]) -> &'static [SecretPattern] {
    if ANY_KNOWN_FORMAT.is_match(text) {
        &*KNOWN_PATTERNS
    } else {
        &[]
    }
}

fn compile_known(format: &str) -> Regex {
    let config = Config::new().hybrid_cache_capacity(KNOWN_CACHE_BYTES);
    compile(&format!("{TOKEN_START}(?:{format})"), config).expect("the tests compile every format")
}

fn compile(pattern: &str, config: Config) -> Result<Regex, Box<BuildError>> {
    Ok(Regex::builder()
        .configure(config.utf8_empty(false))
        .syntax(bytewise_syntax())
        .build(pattern)?)
}

/// Returns the syntax in which patterns match bytes, and classes are ASCII.
fn bytewise_syntax() -> syntax::Config {
    syntax::Config::new().unicode(false).utf8(false)
}

impl SecretPattern {
    /// Compiles a pattern from a policy, into at most `max_bytes`.
    pub(super) fn custom(
        name: String,
        pattern: &str,
        max_bytes: usize,
    ) -> Result<Self, PatternError> {
        let config = Config::new()
            .nfa_size_limit(Some(max_bytes))
            .hybrid_cache_capacity(CUSTOM_CACHE_BYTES);
        let regex = compile(pattern, config).map_err(|error| PatternError::from(&*error))?;
        let parsed = syntax::parse_with(pattern, &bytewise_syntax());
        if parsed.is_ok_and(|parsed| parsed.properties().minimum_len() == Some(0)) {
            return Err(PatternError::MatchesEmpty);
        }
        Ok(Self {
            name,
            regex,
            prefix: MatchPrefix::None,
        })
    }

    /// Returns the range of the first secret at or after `from`.
    ///
    /// An ordinary search may read to the end of the text in the hope of a longer match, and do so
    /// again for each match, which takes quadratic time. This search reads ahead only in proportion
    /// to the length of what it has found.
    pub(super) fn find(&self, text: &[u8], from: usize) -> Option<Range<usize>> {
        let earliest_end = self
            .regex
            .search_half(&Input::new(text).range(from..).earliest(true))?
            .offset();
        let mut window = from..text.len().min(earliest_end + 2 * MIN_LOOKAHEAD_BYTES);
        loop {
            let found = self
                .regex
                .search(&Input::new(text).range(window.clone()))?
                .range();
            let lookahead = found.len().max(MIN_LOOKAHEAD_BYTES);
            if window.end >= text.len().min(found.end + lookahead) {
                let prefix_length = self.prefix.length_in(&text[found.clone()]);
                return Some(found.start + prefix_length..found.end);
            }
            // The match ends close to the end of the window, so it may continue beyond it.
            window = found.start..text.len().min(found.end + 2 * lookahead);
        }
    }
}

impl MatchPrefix {
    /// Returns the number of bytes at the start of `matched` that are not part of the secret.
    fn length_in(&self, matched: &[u8]) -> usize {
        match (self, matched) {
            (Self::AwsKeyName, _) => matched.len() - AWS_SECRET_BYTES,
            (Self::TokenStart, [b'\\', b'u', ..]) => r"\u0000".len(),
            (Self::TokenStart, [b'\\', ..]) => r"\n".len(),
            (Self::TokenStart, [b'%', ..]) => "%20".len(),
            (Self::TokenStart, [b'[', ..]) => matched
                .iter()
                .position(|byte| *byte == b'm')
                .map_or(0, |end| end + 1),
            _ => 0,
        }
    }
}

impl From<&BuildError> for PatternError {
    fn from(error: &BuildError) -> Self {
        let Some(syntax_error) = error.syntax_error() else {
            return Self::TooLarge;
        };
        // The last line of the message has the cause, and the lines before it repeat the pattern.
        let message = syntax_error.to_string();
        Self::Syntax(
            message
                .lines()
                .last()
                .unwrap_or_default()
                .trim_start_matches("error: ")
                .to_owned(),
        )
    }
}
