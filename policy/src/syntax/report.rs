//! A report collects the errors and warnings of one file, so that loading can continue after the
//! first error.

use std::cell::RefCell;
use std::ops::Range;

use weir_limits::{Settings, policy};

use super::diagnostic::Diagnostic;
use super::message::{Message, limit_message};

/// Collects the diagnostics of one policy or profile.
pub(crate) struct Report<'a> {
    file: &'a str,
    pub(crate) text: &'a str,
    /// Is set for a provider profile, in which unknown keys are only warnings and a few more keys
    /// are known.
    pub(crate) is_profile: bool,
    /// Holds the value of `policy.diagnostics`, which applies to errors and warnings separately.
    max_messages: usize,
    errors: RefCell<MessageList>,
    warnings: RefCell<MessageList>,
}

#[derive(Default)]
struct MessageList {
    kept: Vec<LocatedMessage>,
    /// Counts the messages that came after the list was full.
    dropped: usize,
}

#[derive(PartialEq)]
struct LocatedMessage {
    span: Range<usize>,
    message: Message,
}

impl<'a> Report<'a> {
    /// Creates an empty report on `text`, the content of the policy `file`.
    pub(crate) fn new(file: &'a str, text: &'a str, settings: &Settings) -> Self {
        Self {
            file,
            text,
            is_profile: false,
            max_messages: usize::try_from(settings.get(policy::DIAGNOSTICS)).unwrap_or(usize::MAX),
            errors: RefCell::default(),
            warnings: RefCell::default(),
        }
    }

    /// Creates an empty report on a provider profile.
    pub(crate) fn for_profile(file: &'a str, text: &'a str, settings: &Settings) -> Self {
        Self {
            is_profile: true,
            ..Self::new(file, text, settings)
        }
    }

    /// Adds an error about the bytes `span` of the text.
    pub(crate) fn error(&self, span: Range<usize>, message: Message) {
        self.errors
            .borrow_mut()
            .push(LocatedMessage { span, message }, self.max_messages);
    }

    /// Adds a warning about the bytes `span` of the text.
    pub(crate) fn warn(&self, span: Range<usize>, message: Message) {
        self.warnings
            .borrow_mut()
            .push(LocatedMessage { span, message }, self.max_messages);
    }

    /// Counts the errors so far. A reader compares two counts to suppress an error that only
    /// follows from an earlier one.
    pub(crate) fn error_count(&self) -> usize {
        let errors = self.errors.borrow();
        errors.kept.len() + errors.dropped
    }

    /// Returns the errors if there are any, and otherwise the warnings, in the order of the file.
    pub(crate) fn finish(&self) -> Result<Vec<Diagnostic>, Vec<Diagnostic>> {
        if self.error_count() > 0 {
            return Err(self.to_diagnostics(self.errors.take()).collect());
        }
        Ok(self
            .to_diagnostics(self.warnings.take())
            .map(Diagnostic::into_warning)
            .collect())
    }

    fn to_diagnostics(&self, list: MessageList) -> impl Iterator<Item = Diagnostic> {
        let MessageList { mut kept, dropped } = list;
        kept.sort_by(|a, b| (a.span.start, &a.message.text).cmp(&(b.span.start, &b.message.text)));
        // A mistake inside an anchor is reported again for each alias of it.
        kept.dedup();
        if dropped > 0 {
            let problem = format!("{dropped} more are not shown");
            let message = Message::new(limit_message(
                &problem,
                policy::DIAGNOSTICS,
                self.max_messages as u64,
            ));
            kept.push(LocatedMessage {
                span: self.text.len()..self.text.len(),
                message,
            });
        }

        kept.into_iter().map(|LocatedMessage { span, message }| {
            let mut diagnostic = Diagnostic::at(self.file, self.text, span, message.text);
            if let Some(help) = message.help {
                diagnostic = diagnostic.with_help(help);
            }
            diagnostic.with_tab_hint().with_typography_hint()
        })
    }
}

impl MessageList {
    fn push(&mut self, message: LocatedMessage, max_messages: usize) {
        if self.kept.len() < max_messages {
            self.kept.push(message);
        } else {
            self.dropped += 1;
        }
    }
}
