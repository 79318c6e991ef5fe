//! What is wrong with a file, and where.

use std::cell::RefCell;
use std::fmt;
use std::ops::Range;

use weir_limits::{Limit, Settings, policy};

/// How much of a line is shown before the caret, and from it on; and how much of a value a message quotes.
const BEFORE: usize = 60;
const AFTER: usize = 80;
const QUOTED: usize = 80;

/// An error or a warning about one place in a file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Diagnostic(Box<Inner>);

#[derive(Clone, Debug, PartialEq, Eq)]
struct Inner {
    file: String,
    line: usize,
    column: usize,
    warning: bool,
    message: String,
    excerpt: String,
    caret: Range<usize>,
    help: Option<String>,
}

impl Diagnostic {
    /// An error about the bytes `span` of `text`.
    pub fn at(file: &str, text: &str, span: Range<usize>, message: impl fmt::Display) -> Self {
        let (head, tail) = text.split_at(text.floor_char_boundary(span.start));
        let before = &head[head.rfind(['\n', '\r']).map_or(0, |end| end + 1)..];
        let after = &tail[..tail.find(['\n', '\r']).unwrap_or(tail.len())];
        let line = 1 + head.matches(['\n', '\r']).count() - head.matches("\r\n").count();
        let column = 1 + before.chars().count();

        let shown = &before[before.floor_char_boundary(before.len().saturating_sub(BEFORE))..];
        let mut excerpt = format!("{}{}", if shown.len() < before.len() { "..." } else { "" }, escape(shown));
        let start = excerpt.chars().count();
        let shown = &after[..after.floor_char_boundary(AFTER)];
        let width = escape(&shown[..shown.floor_char_boundary(span.len())]).chars().count().max(1);
        excerpt += &escape(shown);
        excerpt += if shown.len() < after.len() { "..." } else { "" };

        Self(Box::new(Inner {
            file: escape(file),
            line,
            column,
            warning: false,
            message: escape(&message.to_string()),
            excerpt: crate::mask_keys(&excerpt),
            caret: start..start + width,
            help: None,
        }))
    }

    /// Adds a line that says what to do.
    #[must_use]
    pub fn with_help(mut self, with_help: impl Into<String>) -> Self {
        self.0.help = Some(escape(&with_help.into()));
        self
    }

    /// Leaves out the text of the line, which may hold a secret.
    #[must_use]
    pub fn without_excerpt(mut self) -> Self {
        self.0.excerpt.clear();
        self
    }

    /// The line, counted from 1.
    pub fn line(&self) -> usize {
        self.0.line
    }
}

impl fmt::Display for Diagnostic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Inner { file, line, column, warning, message, excerpt, caret, help } = &*self.0;
        write!(f, "{file}:{line}:{column}: {}: {message}", if *warning { "warning" } else { "error" })?;
        let gutter = " ".repeat(line.to_string().len());
        if !excerpt.trim().is_empty() {
            write!(f, "\n {line} | {excerpt}\n {gutter} | {}{}", " ".repeat(caret.start), "^".repeat(caret.len()))?;
        }
        help.iter().try_for_each(|help| write!(f, "\n {gutter} = help: {help}"))
    }
}

impl std::error::Error for Diagnostic {}

/// Spells out whatever a terminal would act on, or would not show.
fn escape(text: &str) -> String {
    let mut out = String::with_capacity(text.len());
    for c in text.chars() {
        let invisible =
            matches!(c, '\u{200b}'..='\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{2060}'..='\u{2069}' | '\u{feff}');
        match c.is_control() || invisible || (c.is_whitespace() && c != ' ') {
            true => out.extend(c.escape_default()),
            false => out.push(c),
        }
    }
    out
}

/// Text from the file, in backquotes and cut to a length that a message can hold.
pub(crate) fn quote(text: &str) -> String {
    let shown = crate::mask_keys(&text[..text.floor_char_boundary(QUOTED)]);
    format!("`{shown}{}`", if shown.len() < text.len() { "..." } else { "" })
}

/// Names the word that `written` was probably meant to be, or else lists them all.
pub(crate) fn suggest<'a>(written: &str, known: impl Iterator<Item = &'a str> + Clone) -> String {
    let written = written[..written.floor_char_boundary(QUOTED)].to_ascii_lowercase();
    let nearest = known.clone().map(|word| (strsim::osa_distance(&word.to_ascii_lowercase(), &written), word)).min();
    match nearest {
        Some((distance, word)) if distance <= word.len().div_ceil(3) => format!("did you mean `{word}`?"),
        _ => format!("expected one of {}", known.map(quote).collect::<Vec<_>>().join(", ")),
    }
}

/// Collects the diagnostics of one file, so that loading can go on after the first.
pub(crate) struct Report<'a> {
    file: &'a str,
    pub(crate) text: &'a str,
    /// A profile may have keys that are unknown, and a few that a policy may not.
    pub(crate) is_profile: bool,
    capacity: usize,
    errors: RefCell<Notes>,
    warnings: RefCell<Notes>,
}

#[derive(Default)]
struct Notes {
    kept: Vec<(Range<usize>, Message)>,
    dropped: usize,
}

/// A cause, and perhaps what to do about it.
#[derive(PartialEq)]
pub(crate) struct Message(String, Option<String>);

impl From<String> for Message {
    fn from(cause: String) -> Self {
        Self(cause, None)
    }
}

impl From<&str> for Message {
    fn from(cause: &str) -> Self {
        Self(cause.to_owned(), None)
    }
}

impl<C: Into<String>, H: Into<String>> From<(C, H)> for Message {
    fn from((cause, help): (C, H)) -> Self {
        Self(cause.into(), Some(help.into()))
    }
}

/// The message for something that passes a row of the limits table.
pub(crate) fn limit_message(what: &str, limit: Limit, figure: u64) -> String {
    format!("{what}: the limit {} is {}", limit.id(), limit.quantity(figure))
}

impl<'a> Report<'a> {
    pub(crate) fn new(file: &'a str, text: &'a str, settings: &Settings) -> Self {
        let capacity = usize::try_from(settings.get(policy::DIAGNOSTICS)).unwrap_or(usize::MAX);
        Self { file, text, is_profile: false, capacity, errors: RefCell::default(), warnings: RefCell::default() }
    }

    pub(crate) fn for_profile(file: &'a str, text: &'a str, settings: &Settings) -> Self {
        Self { is_profile: true, ..Self::new(file, text, settings) }
    }

    pub(crate) fn error(&self, span: Range<usize>, message: impl Into<Message>) {
        self.errors.borrow_mut().add(span, message.into(), self.capacity);
    }

    pub(crate) fn warn(&self, span: Range<usize>, message: impl Into<Message>) {
        self.warnings.borrow_mut().add(span, message.into(), self.capacity);
    }

    /// Grows with each error, so that a check can hold back what would only follow from an earlier one.
    pub(crate) fn error_count(&self) -> usize {
        let errors = self.errors.borrow();
        errors.kept.len() + errors.dropped
    }

    /// The warnings, or the errors if there is one; either in the order of the file.
    pub(crate) fn finish(&self) -> Result<Vec<Diagnostic>, Vec<Diagnostic>> {
        match self.error_count() {
            0 => Ok(self.render(self.warnings.take(), true)),
            _ => Err(self.render(self.errors.take(), false)),
        }
    }

    fn render(&self, Notes { mut kept, dropped }: Notes, warning: bool) -> Vec<Diagnostic> {
        kept.sort_by(|(a, Message(first, _)), (b, Message(second, _))| (a.start, first).cmp(&(b.start, second)));
        // An alias shows the same mistake again.
        kept.dedup();
        if dropped > 0 {
            let message =
                limit_message(&format!("{dropped} more are not shown"), policy::DIAGNOSTICS, self.capacity as u64);
            kept.push((self.text.len()..self.text.len(), message.into()));
        }
        let render = |(span, Message(cause, help))| {
            let mut diagnostic = Diagnostic::at(self.file, self.text, span, cause);
            diagnostic.0.warning = warning;
            let tab = diagnostic.0.excerpt.trim_start().starts_with("\\t");
            let tab = tab.then_some("this line is indented with a tab; YAML takes only spaces");
            match typography(&diagnostic.0.excerpt).or(tab).map(str::to_owned).or(help) {
                Some(help) => diagnostic.with_help(help),
                None => diagnostic,
            }
        };
        kept.into_iter().map(render).collect()
    }
}

impl Notes {
    fn add(&mut self, span: Range<usize>, message: Message, capacity: usize) {
        match self.kept.len() < capacity {
            true => self.kept.push((span, message)),
            false => self.dropped += 1,
        }
    }
}

impl Diagnostic {
    /// Adds a hint if the line shows marks of an editor or a web page.
    #[must_use]
    pub fn with_typography_hint(self) -> Self {
        match typography(&self.0.excerpt) {
            Some(help) => self.with_help(help),
            None => self,
        }
    }
}

/// What editors and web pages do to a line is more likely the cause than whatever the reader tripped over.
fn typography(excerpt: &str) -> Option<&'static str> {
    let code = excerpt.split(" #").next().unwrap_or_default();
    if code.contains("\\u{a0}") {
        Some("this line holds a no-break space; replace it with an ordinary space")
    } else if code.contains(['\u{2018}', '\u{2019}', '\u{201c}', '\u{201d}']) {
        Some("this line holds curly quotes; replace them with straight ones")
    } else if code.starts_with("```") {
        Some("this is a Markdown code fence; remove it, and the one that closes it")
    } else {
        None
    }
}
