//! Putting secrets in place of placeholders, in each part of a request.

use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, STANDARD_PAD_INDIFFERENT};
use weir_l7::Target;
use weir_l7::http::{Fields, Request};
use weir_limits::credentials::GROWTH_BYTES;
use weir_policy::AuthStyle;

use crate::error::CredentialError;
use crate::inject::CredentialScope;
use crate::provider::Value;
use crate::secret::{Echo, Secret};
use crate::token::Order;
use crate::{escape, placeholder};

/// What a path segment holds unescaped, beside the unreserved characters.
const IN_SEGMENT: &[u8] = b"!$&'()*+,=:@";

/// One pass over one message.
pub(crate) struct Swap<'a> {
    loan: &'a CredentialScope,
    fetched: &'a [(Secret, Arc<Order>)],
    grown: usize,
}

/// Why a pass ended early.
pub(crate) enum Stop {
    Fault(CredentialError),
    /// It can be run again once this token has been fetched.
    Needs(Arc<Order>),
}

/// Where a placeholder stands.
#[derive(Clone, Copy)]
pub(crate) enum Place<'a> {
    Header(&'a str),
    /// In Basic authentication, under this header.
    Basic(&'a str),
    /// After these whole segments, and this start of its own.
    Path(&'a str, &'a [u8]),
    Query(&'a [u8]),
    /// In a body or a message of an endpoint that opts in.
    Content {
        json: bool,
    },
}

impl Place<'_> {
    pub(crate) fn suits(self, style: &AuthStyle) -> bool {
        match (style, self) {
            (AuthStyle::Anywhere, _) | (_, Self::Content { .. }) => true,
            // Clients of one API differ: some of Anthropic's send the key as `x-api-key`, and some as `Bearer`.
            (_, Self::Basic(name)) | (AuthStyle::Header(_), Self::Header(name))
                if name.eq_ignore_ascii_case("authorization") =>
            {
                true
            }
            (AuthStyle::Bearer(own) | AuthStyle::Header(own), Self::Header(name) | Self::Basic(name)) => {
                own.eq_ignore_ascii_case(name)
            }
            (AuthStyle::Query(own), Self::Query(name)) => own.as_bytes() == name,
            (AuthStyle::Path(own), Self::Path(segments, start)) => {
                own.strip_prefix(segments).is_some_and(|rest| rest.as_bytes() == start)
            }
            _ => false,
        }
    }
}

/// Whether a head holds anything that looks like a placeholder.
pub(crate) fn is_marked(request: &Request) -> bool {
    placeholder::is_marked(request.target.as_str().as_bytes())
        || request.fields.iter().any(|(name, value)| {
            placeholder::is_marked(name.as_bytes()) || placeholder::is_marked(value) || marked_login(value).is_some()
        })
}

/// Basic authentication that holds a placeholder: as it was sent, and decoded.
fn marked_login(value: &[u8]) -> Option<(&[u8], Vec<u8>)> {
    let (_, encoded) = value.split_at_checked(6).filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"basic "))?;
    let login = STANDARD_PAD_INDIFFERENT.decode(encoded.trim_ascii()).ok()?;
    placeholder::is_marked(&login).then_some((encoded.trim_ascii(), login))
}

impl<'a> Swap<'a> {
    pub(crate) fn new(loan: &'a CredentialScope, fetched: &'a [(Secret, Arc<Order>)]) -> Self {
        Self { loan, fetched, grown: 0 }
    }

    pub(crate) fn head(&mut self, request: &Request) -> Result<(Target, Fields), Stop> {
        let mut fields = Fields::default();
        for (name, value) in request.fields.iter() {
            let swapped = self.header(name, value)?;
            fields
                .append(name, swapped.as_deref().unwrap_or(value))
                .map_err(|_| CredentialError::InvalidSubstitution)?;
        }
        let target = &request.target;
        if !placeholder::is_marked(target.as_str().as_bytes()) {
            return Ok((target.clone(), fields));
        }
        let mut swapped = self.path(target.path())?.into_bytes();
        if let Some(query) = target.query() {
            swapped.push(b'?');
            swapped.extend(self.pairs(query.as_bytes(), None)?);
        }
        Ok((
            Target::parse(swapped.into(), self.loan.tokens.limits())
                .map_err(|_| CredentialError::InvalidSubstitution)?,
            fields,
        ))
    }

    pub(crate) fn body(&mut self, fields: &Fields, body: &[u8]) -> Result<Vec<u8>, Stop> {
        let is_plain = fields.list("content-encoding").all(|coding| coding.eq_ignore_ascii_case(b"identity"));
        match &fields.media_type().to_ascii_lowercase()[..] {
            _ if !is_plain || str::from_utf8(body).is_err() => Err(CredentialError::UnsupportedLocation.into()),
            b"application/x-www-form-urlencoded" => self.pairs(body, Some(Place::Content { json: false })),
            kind if kind == b"application/json" || kind.ends_with(b"+json") => self.text(body, true),
            kind if kind.starts_with(b"text/") => self.text(body, false),
            _ => Err(CredentialError::UnsupportedLocation.into()),
        }
    }

    pub(crate) fn text(&mut self, text: &[u8], json: bool) -> Result<Vec<u8>, Stop> {
        self.replace(text, Place::Content { json })
    }

    fn header(&mut self, name: &str, value: &[u8]) -> Result<Option<Vec<u8>>, Stop> {
        unmarked(name.as_bytes())?;
        if let Some((sent, login)) = marked_login(value) {
            let mut login = self.replace(&login, Place::Basic(name))?;
            unmarked(&login)?;
            // A client that is given a placeholder as the user takes its first colon for the separator.
            if !login.contains(&b':') {
                login.push(b':');
            }
            let encoded = STANDARD.encode(login);
            let swapped = [&value[..6], encoded.as_bytes()].concat();
            self.loan.note(Echo { secret: Secret::new(encoded), shown_as: String::from_utf8_lossy(sent).into() });
            return Ok(Some(swapped));
        }
        if !placeholder::is_marked(value) {
            return Ok(None);
        }
        let swapped = self.replace(value, Place::Header(name))?;
        // A header has no one encoding, so a placeholder that is percent-encoded in it is left, and refused.
        unmarked(&swapped)?;
        Ok(Some(swapped))
    }

    /// Only a segment that holds a placeholder is written anew.
    fn path(&mut self, path: &str) -> Result<String, Stop> {
        let mut out = String::with_capacity(path.len());
        for segment in path.split('/').skip(1) {
            out.push('/');
            if !placeholder::is_marked(segment.as_bytes()) {
                out.push_str(segment);
                continue;
            }
            match &self.replace(&escape::decode(segment.as_bytes(), false), Place::Path(&out, &[]))?[..] {
                b"." | b".." => return Err(CredentialError::InvalidSubstitution.into()),
                swapped => out.push_str(&escape::encode(swapped, IN_SEGMENT)),
            }
        }
        Ok(out)
    }

    /// A query, or a form that is in `place`.
    fn pairs(&mut self, text: &[u8], place: Option<Place<'_>>) -> Result<Vec<u8>, Stop> {
        let mut out = Vec::with_capacity(text.len());
        for pair in text.split(|byte| *byte == b'&') {
            let (name, value) = pair.split_at(memchr::memchr(b'=', pair).unwrap_or(pair.len()));
            unmarked(name)?;
            if placeholder::is_marked(value) {
                let decoded = escape::decode(name, true);
                let swapped =
                    self.replace(&escape::decode(&value[1..], true), place.unwrap_or(Place::Query(&decoded)))?;
                out.extend([name, b"=", escape::encode(&swapped, b"").as_bytes()].concat());
            } else {
                out.extend_from_slice(pair);
            }
            out.push(b'&');
        }
        out.pop();
        Ok(out)
    }

    fn replace(&mut self, text: &[u8], place: Place<'_>) -> Result<Vec<u8>, Stop> {
        let (mut out, mut done) = (Vec::with_capacity(text.len()), 0);
        for found in placeholder::all(text) {
            let place = match place {
                Place::Path(segments, _) => Place::Path(segments, &text[..found.span.start]),
                other => other,
            };
            let secret = self.secret(found.variable.ok_or(CredentialError::UnknownPlaceholder)?, place)?;
            let written = match (place, secret.expose()) {
                (Place::Path(..), secret) if secret.contains(['/', '\\', '?', '#']) => {
                    return Err(CredentialError::InvalidSubstitution.into());
                }
                (Place::Content { json: true }, secret) => &escape::json(secret),
                (_, secret) => secret,
            };
            self.grown += written.len().saturating_sub(found.span.len());
            self.loan.tokens.limits().check(GROWTH_BYTES, self.grown).map_err(CredentialError::Limit)?;
            // Exactly, since doubling a large message would pass the room that was reserved for it.
            out.reserve_exact((text.len() - done + written.len()).saturating_sub(found.span.len()));
            out.extend_from_slice(&text[done..found.span.start]);
            out.extend_from_slice(written.as_bytes());
            done = found.span.end;
        }
        out.extend_from_slice(&text[done..]);
        Ok(out)
    }

    fn secret(&self, variable: &str, place: Place<'_>) -> Result<Secret, Stop> {
        let secret = match &self.loan.credential(variable, place)?.value {
            Value::Fixed(secret) => secret,
            Value::Unreadable => return Err(CredentialError::UnreadableSecret.into()),
            Value::Fetched(order) => {
                let fetched = self.fetched.iter().find(|(_, other)| Arc::ptr_eq(order, other));
                &fetched.ok_or_else(|| Stop::Needs(Arc::clone(order)))?.0
            }
        };
        self.loan.note(Echo { secret: secret.clone(), shown_as: placeholder::of(variable).into() });
        Ok(secret.clone())
    }
}

fn unmarked(text: &[u8]) -> Result<(), CredentialError> {
    if placeholder::is_marked(text) { Err(CredentialError::UnsupportedLocation) } else { Ok(()) }
}

impl From<CredentialError> for Stop {
    fn from(fault: CredentialError) -> Self {
        Self::Fault(fault)
    }
}
