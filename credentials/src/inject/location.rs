//! The parts of a request that a placeholder (the sandbox's substitute for a secret) can be in, and
//! which of them each `auth_style` of a credential allows.
//!
//! Keeping a secret to its usual location stops a client from having it injected into a field that
//! the server stores or displays.

use weir_policy::AuthStyle;

/// The part of a request in which a placeholder was found.
#[derive(Clone, Copy)]
pub(super) enum PlaceholderLocation<'a> {
    /// It is in the value of the header with this name.
    Header(&'a str),
    /// It is inside Basic authentication, in the header with this name.
    BasicAuth(&'a str),
    /// It is in the path.
    Path {
        /// The whole segments before the placeholder's own, with their slashes.
        earlier_segments: &'a str,
        /// The text before the placeholder within its own segment.
        segment_prefix: &'a [u8],
    },
    /// It is in the value of the query parameter with this decoded name.
    Query(&'a [u8]),
    /// It is in a body or a WebSocket message that is JSON, so the secret must be escaped.
    JsonPayload,
    /// It is in any other body or WebSocket message.
    TextPayload,
}

impl PlaceholderLocation<'_> {
    /// Returns whether a credential with this `auth_style` may be injected here.
    pub(super) fn is_allowed_by(self, auth_style: &AuthStyle) -> bool {
        match (auth_style, self) {
            // A payload is rewritten only on an endpoint that opts in.
            (AuthStyle::Anywhere, _) | (_, Self::JsonPayload | Self::TextPayload) => true,
            // Clients of one API differ: some of Anthropic's send the key as `x-api-key`, and some
            // as `Bearer`.
            (_, Self::BasicAuth(name)) | (AuthStyle::Header(_), Self::Header(name))
                if name.eq_ignore_ascii_case("authorization") =>
            {
                true
            }
            (
                AuthStyle::Bearer(expected) | AuthStyle::Header(expected),
                Self::Header(name) | Self::BasicAuth(name),
            ) => expected.eq_ignore_ascii_case(name),
            (AuthStyle::Query(expected), Self::Query(name)) => expected.as_bytes() == name,
            (
                AuthStyle::Path(expected_prefix),
                Self::Path {
                    earlier_segments,
                    segment_prefix,
                },
            ) => expected_prefix
                .strip_prefix(earlier_segments)
                .is_some_and(|rest| rest.as_bytes() == segment_prefix),
            _ => false,
        }
    }
}
