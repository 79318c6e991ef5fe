//! Replaces placeholders, which the sandbox has instead of secrets, in each part of a request. Each
//! secret is encoded as that part requires.

use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use percent_encoding::AsciiSet;
use weir_l7::Target;
use weir_l7::http::{Fields, Request};
use weir_limits::Limits;
use weir_limits::credentials::GROWTH_BYTES;

use super::access::SecretAccess;
use super::location::PlaceholderLocation;
use crate::error::CredentialError;
use crate::escape;
use crate::placeholder::{self, BasicAuth, contains_placeholder};
use crate::provider::CredentialValue;
use crate::redact::pattern::RedactionPattern;
use crate::secret::Secret;
use crate::token::request::TokenRequest;

/// The characters to escape in a path segment. RFC 3986 also allows `;`, but some servers take it
/// to start a parameter.
const PATH_SEGMENT: &AsciiSet = &escape::COMPONENT
    .remove(b'!')
    .remove(b'$')
    .remove(b'&')
    .remove(b'\'')
    .remove(b'(')
    .remove(b')')
    .remove(b'*')
    .remove(b'+')
    .remove(b',')
    .remove(b'=')
    .remove(b':')
    .remove(b'@');

/// One attempt to replace the placeholders in a head, a body or a WebSocket message.
pub(super) struct Substitution<'a> {
    access: &'a SecretAccess,
    fetched_tokens: &'a [FetchedToken],
    limits: &'a Limits,
    /// The number of bytes by which the secrets so far are longer than their placeholders.
    growth_bytes: usize,
}

/// A token that an earlier attempt asked for.
pub(super) struct FetchedToken {
    pub(super) request: Arc<TokenRequest>,
    pub(super) token: Secret,
}

/// The reason why a [`Substitution`] stopped early.
pub(super) enum SubstitutionError {
    /// The request must be rejected.
    Rejected(CredentialError),
    /// The substitution can be tried again once this token has been fetched.
    NeedsToken(Arc<TokenRequest>),
}

impl From<CredentialError> for SubstitutionError {
    fn from(error: CredentialError) -> Self {
        Self::Rejected(error)
    }
}

/// The two places where a request has `name=value` pairs.
#[derive(Clone, Copy)]
enum PairsLocation {
    Query,
    FormBody,
}

impl<'a> Substitution<'a> {
    /// Starts an attempt that can use the static secrets in `access`, and `fetched_tokens`.
    pub(super) fn new(
        access: &'a SecretAccess,
        fetched_tokens: &'a [FetchedToken],
        limits: &'a Limits,
    ) -> Self {
        Self {
            access,
            fetched_tokens,
            limits,
            growth_bytes: 0,
        }
    }

    /// Returns the target and the headers of `request`, with secrets injected.
    pub(super) fn head(
        &mut self,
        request: &Request,
    ) -> Result<(Target, Fields), SubstitutionError> {
        let mut fields = Fields::default();
        for (name, value) in request.fields.iter() {
            let injected = self.header(name, value)?;
            let value = injected.as_deref().unwrap_or(value);
            fields
                .append(name, value)
                .map_err(|_| CredentialError::InvalidSubstitution)?;
        }
        Ok((self.target(&request.target)?, fields))
    }

    /// Returns `body` with secrets injected. It must be uncompressed UTF-8, and be a form, JSON or
    /// `text/*`.
    pub(super) fn body(
        &mut self,
        fields: &Fields,
        body: &[u8],
    ) -> Result<Vec<u8>, SubstitutionError> {
        let is_compressed = fields
            .list("content-encoding")
            .any(|coding| !coding.eq_ignore_ascii_case(b"identity"));
        if is_compressed || str::from_utf8(body).is_err() {
            return Err(CredentialError::UnsupportedLocation.into());
        }

        let media_type = fields.media_type().to_ascii_lowercase();
        if media_type == b"application/x-www-form-urlencoded" {
            self.pairs(body, PairsLocation::FormBody)
        } else if media_type == b"application/json" || media_type.ends_with(b"+json") {
            self.replace_all(body, PlaceholderLocation::JsonPayload)
        } else if media_type.starts_with(b"text/") {
            self.replace_all(body, PlaceholderLocation::TextPayload)
        } else {
            Err(CredentialError::UnsupportedLocation.into())
        }
    }

    /// Returns a WebSocket text message with secrets injected. A message has no media type, so it
    /// counts as JSON if it starts like an object or an array.
    pub(super) fn message(&mut self, text: &str) -> Result<Vec<u8>, SubstitutionError> {
        let is_json = text.trim_start().starts_with(['{', '[']);
        let location = if is_json {
            PlaceholderLocation::JsonPayload
        } else {
            PlaceholderLocation::TextPayload
        };
        self.replace_all(text.as_bytes(), location)
    }

    /// Returns a header's new value, or `None` if it contains no placeholder.
    fn header(&mut self, name: &str, value: &[u8]) -> Result<Option<Vec<u8>>, SubstitutionError> {
        reject_placeholder(name.as_bytes())?;
        if let Some(basic_auth) = placeholder::in_basic_auth(value) {
            return self.basic_auth(name, &basic_auth).map(Some);
        }
        if !contains_placeholder(value) {
            return Ok(None);
        }
        let injected = self.replace_all(value, PlaceholderLocation::Header(name))?;
        // Headers have no standard encoding, so a percent-encoded placeholder is not replaced. It
        // is rejected here.
        reject_placeholder(&injected)?;
        Ok(Some(injected))
    }

    fn basic_auth(
        &mut self,
        header_name: &str,
        original: &BasicAuth<'_>,
    ) -> Result<Vec<u8>, SubstitutionError> {
        let mut login = self.replace_all(
            &original.decoded,
            PlaceholderLocation::BasicAuth(header_name),
        )?;
        reject_placeholder(&login)?;
        // A client that is given a placeholder as the user takes the placeholder's first colon for
        // the separator.
        if !login.contains(&b':') {
            login.push(b':');
        }

        let encoded = STANDARD.encode(login);
        let value = [original.scheme, encoded.as_bytes()].concat();
        // If the server echoes the header, the client sees the base64 that it sent.
        let replacement = String::from_utf8_lossy(original.encoded).into();
        self.access.record_injected(RedactionPattern {
            secret: Secret::new(encoded),
            replacement,
        });
        Ok(value)
    }

    fn target(&mut self, target: &Target) -> Result<Target, SubstitutionError> {
        if !contains_placeholder(target.as_str().as_bytes()) {
            return Ok(target.clone());
        }
        let mut injected = self.path(target.path())?.into_bytes();
        if let Some(query) = target.query() {
            injected.push(b'?');
            injected.extend(self.pairs(query.as_bytes(), PairsLocation::Query)?);
        }
        Ok(Target::parse(injected.into(), self.limits)
            .map_err(|_| CredentialError::InvalidSubstitution)?)
    }

    /// Rewrites the segments that contain a placeholder, and leaves the others exactly as they were
    /// encoded.
    fn path(&mut self, path: &str) -> Result<String, SubstitutionError> {
        let mut out = String::with_capacity(path.len());
        for segment in path.split('/').skip(1) {
            out.push('/');
            if !contains_placeholder(segment.as_bytes()) {
                out.push_str(segment);
                continue;
            }
            // `replace_all` fills in the prefix for each placeholder that it finds.
            let location = PlaceholderLocation::Path {
                earlier_segments: &out,
                segment_prefix: &[],
            };
            let injected =
                self.replace_all(&escape::percent_decode(segment.as_bytes()), location)?;
            if injected == b"." || injected == b".." {
                return Err(CredentialError::InvalidSubstitution.into());
            }
            out.push_str(&escape::percent_encode(&injected, PATH_SEGMENT));
        }
        Ok(out)
    }

    /// Rewrites the values that contain a placeholder, and leaves the other pairs exactly as they
    /// were encoded.
    fn pairs(
        &mut self,
        text: &[u8],
        pairs_location: PairsLocation,
    ) -> Result<Vec<u8>, SubstitutionError> {
        let mut out = Vec::with_capacity(text.len());
        for (index, pair) in text.split(|byte| *byte == b'&').enumerate() {
            if index > 0 {
                out.push(b'&');
            }
            let (name, rest) = pair.split_at(memchr::memchr(b'=', pair).unwrap_or(pair.len()));
            let value = rest.strip_prefix(b"=").unwrap_or_default();
            reject_placeholder(name)?;
            if !contains_placeholder(value) {
                out.extend_from_slice(pair);
                continue;
            }

            let decoded_name = escape::form_decode(name);
            let location = match pairs_location {
                PairsLocation::Query => PlaceholderLocation::Query(&decoded_name),
                PairsLocation::FormBody => PlaceholderLocation::TextPayload,
            };
            let injected = self.replace_all(&escape::form_decode(value), location)?;
            out.extend(
                [
                    name,
                    b"=",
                    escape::percent_encode(&injected, escape::COMPONENT).as_bytes(),
                ]
                .concat(),
            );
        }
        Ok(out)
    }

    /// Replaces every literal placeholder in `text`, which has been decoded already.
    fn replace_all(
        &mut self,
        text: &[u8],
        location: PlaceholderLocation<'_>,
    ) -> Result<Vec<u8>, SubstitutionError> {
        let mut out = Vec::with_capacity(text.len());
        let mut copied = 0;
        for found in placeholder::find_all(text) {
            let location = match location {
                PlaceholderLocation::Path {
                    earlier_segments, ..
                } => PlaceholderLocation::Path {
                    earlier_segments,
                    segment_prefix: &text[..found.span.start],
                },
                other => other,
            };
            let variable = found.variable.ok_or(CredentialError::UnknownPlaceholder)?;
            let secret = self.use_secret(variable, location)?;
            let value = match location {
                PlaceholderLocation::Path { .. }
                    if secret.expose().contains(['/', '\\', '?', '#']) =>
                {
                    return Err(CredentialError::InvalidSubstitution.into());
                }
                PlaceholderLocation::JsonPayload => &escape::json(secret.expose()),
                _ => secret.expose(),
            };

            self.growth_bytes += value.len().saturating_sub(found.span.len());
            self.limits
                .check(GROWTH_BYTES, self.growth_bytes)
                .map_err(CredentialError::Limit)?;
            // The reservation is exact, since doubling a large buffer would exceed the memory that
            // was budgeted for it.
            out.reserve_exact((text.len() - copied + value.len()).saturating_sub(found.span.len()));
            out.extend_from_slice(&text[copied..found.span.start]);
            out.extend_from_slice(value.as_bytes());
            copied = found.span.end;
        }
        out.extend_from_slice(&text[copied..]);
        Ok(out)
    }

    /// Returns the secret for `variable` if it may go at `location`, and records it for redaction.
    fn use_secret(
        &self,
        variable: &str,
        location: PlaceholderLocation<'_>,
    ) -> Result<Secret, SubstitutionError> {
        let secret = match &self.access.credential(variable, location)?.value {
            CredentialValue::Static(secret) => secret,
            CredentialValue::Unreadable => return Err(CredentialError::UnreadableSecret.into()),
            CredentialValue::Token(request) => {
                match self
                    .fetched_tokens
                    .iter()
                    .find(|fetched| Arc::ptr_eq(&fetched.request, request))
                {
                    Some(fetched) => &fetched.token,
                    None => return Err(SubstitutionError::NeedsToken(Arc::clone(request))),
                }
            }
        };
        self.access
            .record_injected(RedactionPattern::for_variable(secret.clone(), variable));
        Ok(secret.clone())
    }
}

/// Fails if `text`, which is not going to be rewritten, contains a placeholder.
fn reject_placeholder(text: &[u8]) -> Result<(), CredentialError> {
    if contains_placeholder(text) {
        Err(CredentialError::UnsupportedLocation)
    } else {
        Ok(())
    }
}
