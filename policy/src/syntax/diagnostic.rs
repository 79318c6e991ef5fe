//! A diagnostic is an error or a warning about one position in a file, shown with an excerpt of
//! that line.
//!
//! The file may be hostile, so all of its text is escaped and the excerpt has a bounded length.

use std::fmt;
use std::ops::Range;

use super::mask::mask_keys;

/// An excerpt shows at most this much of the line before the position.
const BYTES_BEFORE: usize = 60;
/// An excerpt shows at most this much of the line from the position on.
const BYTES_AFTER: usize = 80;
const LINE_BREAKS: [char; 2] = ['\n', '\r'];

/// An error or a warning about one position in a file. Its `Display` is safe to print on a
/// terminal.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Diagnostic(Box<DiagnosticInner>);

/// The fields are boxed so that a `Result` with a diagnostic stays small.
#[derive(Clone, Debug, PartialEq, Eq)]
struct DiagnosticInner {
    file: String,
    line: usize,
    column: usize,
    is_warning: bool,
    message: String,
    excerpt: String,
    /// Gives the characters of the excerpt that are underlined.
    underline: Range<usize>,
    help: Option<String>,
}

impl Diagnostic {
    /// Creates an error about the bytes `span` of `text`, which is the content of `file`.
    pub fn at(file: &str, text: &str, span: Range<usize>, message: impl fmt::Display) -> Self {
        let (head, tail) = text.split_at(text.floor_char_boundary(span.start));
        let line_before = &head[head.rfind(LINE_BREAKS).map_or(0, |offset| offset + 1)..];
        let line_after = &tail[..tail.find(LINE_BREAKS).unwrap_or(tail.len())];
        let line = 1 + head.matches(LINE_BREAKS).count() - head.matches("\r\n").count();
        let column = 1 + line_before.chars().count();

        let shown_start =
            line_before.floor_char_boundary(line_before.len().saturating_sub(BYTES_BEFORE));
        let mut excerpt = String::from(if shown_start > 0 { "..." } else { "" });
        excerpt += &escape(&line_before[shown_start..]);
        let underline_start = excerpt.chars().count();

        let shown_after = &line_after[..line_after.floor_char_boundary(BYTES_AFTER)];
        let underlined = &shown_after[..shown_after.floor_char_boundary(span.len())];
        let underline_width = escape(underlined).chars().count().max(1);
        excerpt += &escape(shown_after);
        if shown_after.len() < line_after.len() {
            excerpt += "...";
        }

        Self(Box::new(DiagnosticInner {
            file: escape(file),
            line,
            column,
            is_warning: false,
            message: escape(&message.to_string()),
            excerpt: mask_keys(&excerpt),
            underline: underline_start..underline_start + underline_width,
            help: None,
        }))
    }

    /// Sets the line that says how to fix the problem.
    #[must_use]
    pub fn with_help(mut self, help: impl Into<String>) -> Self {
        self.0.help = Some(escape(&help.into()));
        self
    }

    /// Removes the excerpt, for a line that may contain a secret.
    #[must_use]
    pub fn without_excerpt(mut self) -> Self {
        self.0.excerpt.clear();
        self
    }

    /// Replaces the help line if the excerpt has characters that come from pasting out of a web
    /// page or a word processor.
    ///
    /// Those are more likely to be the cause than whatever the parser reported.
    #[must_use]
    pub fn with_typography_hint(self) -> Self {
        let before_comment = self.0.excerpt.split(" #").next().unwrap_or_default();
        // The excerpt is already escaped.
        if before_comment.contains("\\u{a0}") {
            self.with_help("this line holds a no-break space; replace it with an ordinary space")
        } else if before_comment.contains(['\u{2018}', '\u{2019}', '\u{201c}', '\u{201d}']) {
            self.with_help("this line holds curly quotes; replace them with straight ones")
        } else if before_comment.starts_with("```") {
            self.with_help("this is a Markdown code fence; remove it, and the one that closes it")
        } else {
            self
        }
    }

    /// Replaces the help line if the excerpt is indented with a tab, which YAML forbids.
    pub(super) fn with_tab_hint(self) -> Self {
        if self.0.excerpt.trim_start().starts_with("\\t") {
            self.with_help("this line is indented with a tab; YAML takes only spaces")
        } else {
            self
        }
    }

    /// Turns the error into a warning.
    pub(super) fn into_warning(mut self) -> Self {
        self.0.is_warning = true;
        self
    }

    /// Returns the line number, counted from 1.
    pub fn line(&self) -> usize {
        self.0.line
    }
}

impl fmt::Display for Diagnostic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let DiagnosticInner {
            file,
            line,
            column,
            is_warning,
            message,
            excerpt,
            underline,
            help,
        } = &*self.0;
        let severity = if *is_warning { "warning" } else { "error" };
        write!(f, "{file}:{line}:{column}: {severity}: {message}")?;

        let gutter = " ".repeat(line.to_string().len());
        if !excerpt.trim().is_empty() {
            let padding = " ".repeat(underline.start);
            let carets = "^".repeat(underline.len());
            write!(f, "\n {line} | {excerpt}\n {gutter} | {padding}{carets}")?;
        }
        if let Some(help) = help {
            write!(f, "\n {gutter} = help: {help}")?;
        }
        Ok(())
    }
}

impl std::error::Error for Diagnostic {}

/// Escapes the characters that a terminal would act on or would not show.
fn escape(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for c in text.chars() {
        // These are the zero-width characters and the bidirectional controls.
        let is_invisible = matches!(c, '\u{200b}'..='\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{2060}'..='\u{2069}' | '\u{feff}');
        if c.is_control() || is_invisible || (c.is_whitespace() && c != ' ') {
            escaped.extend(c.escape_default());
        } else {
            escaped.push(c);
        }
    }
    escaped
}
