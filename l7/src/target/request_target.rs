//! Request targets, and their canonical path.

use std::borrow::Cow;
use std::fmt;

use bytes::Bytes;
use weir_limits::{Exceeded, Limits};

use crate::host::{Authority, HostError};

/// A request target in origin form, or `*`, exactly as the client sent it. It is printable ASCII, except that
/// the query may hold UTF-8, which curl sends unescaped.
#[derive(Clone, PartialEq, Eq)]
pub struct Target {
    raw: Bytes,
    path_len: usize,
}

/// Why a target is refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum TargetError {
    /// A space, a control character, or a byte outside ASCII that is in the path or is not UTF-8.
    #[error("the request target holds a space, a control character or a non-ASCII byte; percent-encode it")]
    Character,
    /// A `#`.
    #[error("the request target holds a fragment (`#`)")]
    Fragment,
    /// No leading slash.
    #[error("the request path does not start with `/`")]
    Relative,
    /// The path is over its limit.
    #[error("the request path is too long: {0}")]
    TooLong(Exceeded),
    /// The readings of the path are over their limit.
    #[error("servers could read the request path in more ways than the limit http.path_readings_bytes admits")]
    TooManyReadings,
    /// The readings of the path select different endpoints.
    #[error("servers could read the request path in several ways, which belong to different endpoints of the policy")]
    AmbiguousEndpoint,
    /// A `%` without two hex digits.
    #[error("the request path holds a `%` that two hex digits do not follow")]
    Escape,
    /// `%00` to `%1F`, or `%7F`.
    #[error("the request path holds an encoded control character")]
    EncodedControl,
    /// `%2F`, where the endpoint does not allow it.
    #[error(
        "the request path holds an encoded slash (%2F); set `allow_encoded_slash: true` on the endpoint to allow it"
    )]
    EncodedSlash,
    /// `..%2F` and its like, which an origin may or may not resolve.
    #[error("the request path holds `.` or `..` next to an encoded slash")]
    DotBesideEncodedSlash,
    /// More `..` than segments.
    #[error("the request path climbs above `/`")]
    AboveRoot,
    /// The query cannot be decoded.
    #[error("the query holds a malformed `%` escape, or is not UTF-8 once decoded")]
    Query,
}

impl Target {
    /// Refuses what is never acceptable. What only matters to a path rule is left to [`Target::readings`].
    pub fn parse(raw: Bytes, limits: &Limits) -> Result<Self, TargetError> {
        let path_len = memchr::memchr(b'?', &raw).unwrap_or(raw.len());
        let (path, query) = raw.split_at(path_len);
        if !is_printable(path) || !(is_printable(query) || is_printable_utf8(query)) {
            return Err(TargetError::Character);
        }
        if memchr::memchr(b'#', &raw).is_some() {
            return Err(TargetError::Fragment);
        }
        if !raw.starts_with(b"/") && raw != "*" {
            return Err(TargetError::Relative);
        }
        limits.check(weir_limits::policy::PATH_BYTES, path_len).map_err(TargetError::TooLong)?;
        Ok(Self { raw, path_len })
    }

    /// Path and query, as sent.
    pub fn as_str(&self) -> &str {
        as_text(&self.raw)
    }

    /// The path, as sent.
    pub fn path(&self) -> &str {
        as_text(&self.raw[..self.path_len])
    }

    /// What follows the first `?`.
    pub fn query(&self) -> Option<&str> {
        self.raw.get(self.path_len + 1..).map(as_text)
    }

    /// The query's names and values, decoded as a form is. Text without escapes is borrowed.
    pub fn query_pairs(&self) -> impl Iterator<Item = Result<(Cow<'_, str>, Cow<'_, str>), TargetError>> {
        self.query().unwrap_or_default().split('&').filter(|pair| !pair.is_empty()).map(|pair| {
            let (name, value) = pair.split_once('=').unwrap_or((pair, ""));
            Ok((decode_form(name)?, decode_form(value)?))
        })
    }

    /// The same query behind another path, whose bytes are percent-encoded where a target could not hold them.
    pub fn with_path(&self, path: &str) -> Self {
        let mut raw = String::with_capacity(path.len() + self.raw.len() - self.path_len);
        if !path.starts_with('/') && path != "*" {
            raw.push('/');
        }
        for byte in path.bytes() {
            match byte.is_ascii_graphic() && byte != b'?' && byte != b'#' {
                true => raw.push(byte.into()),
                false => push_escape(&mut raw, byte),
            }
        }
        let path_len = raw.len();
        raw.push_str(as_text(&self.raw[self.path_len..]));
        Self { raw: raw.into(), path_len }
    }

    /// The path decoded once, without `;` parameters, empty or dot segments, and encoded again in one way.
    pub fn canonical(&self) -> Result<CanonicalPath<'_>, TargetError> {
        let path = self.path();
        if is_canonical(path.as_bytes()) {
            return Ok(CanonicalPath(Cow::Borrowed(path)));
        }
        let mut out = String::with_capacity(path.len());
        let mut trailing_slash = false;
        for segment in path.split('/').skip(1) {
            let start = out.len();
            out.push('/');
            push_segment(&mut out, segment)?;
            let written = &out[start + 1..];
            trailing_slash = matches!(written, "" | "." | "..");
            if written == ".." {
                out.truncate(out[..start].rfind('/').ok_or(TargetError::AboveRoot)?);
            } else if trailing_slash {
                out.truncate(start);
            } else if written.split("%2F").any(|part| part == "." || part == "..") {
                return Err(TargetError::DotBesideEncodedSlash);
            }
        }
        if trailing_slash {
            out.push('/');
        }
        Ok(CanonicalPath(if out == path { Cow::Borrowed(path) } else { Cow::Owned(out) }))
    }
}

/// Shows the length alone: a path or query may hold a secret.
impl fmt::Debug for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Target({} bytes)", self.raw.len())
    }
}

/// The most reduced reading of a path, for those who can take only one, such as a middleware service.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CanonicalPath<'a>(Cow<'a, str>);

impl CanonicalPath<'_> {
    /// The path.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

fn is_printable(bytes: &[u8]) -> bool {
    bytes.iter().fold(true, |printable, byte| printable & byte.is_ascii_graphic())
}

/// Some parsers split a request line at any Unicode space, so those are refused like the ASCII one.
fn is_printable_utf8(bytes: &[u8]) -> bool {
    str::from_utf8(bytes).is_ok_and(|text| !text.contains(|c: char| c.is_control() || c.is_whitespace()))
}

/// Every `Target` is UTF-8 from the moment it is made.
fn as_text(bytes: &[u8]) -> &str {
    str::from_utf8(bytes).unwrap_or_default()
}

/// The bytes that a canonical segment holds unescaped.
pub(crate) const UNESCAPED: [bool; 256] = {
    let mut table = [false; 256];
    let mut rest: &[u8] = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-._~!$&'()*+,=:@";
    while let [byte, tail @ ..] = rest {
        table[*byte as usize] = true;
        rest = tail;
    }
    table
};

/// Is the path canonical already, so that nothing need be copied?
pub(crate) fn is_canonical(mut path: &[u8]) -> bool {
    loop {
        path = match path {
            [] => return true,
            [b'/', b'/', ..] | [b'/', b'.'] | [b'/', b'.', b'/', ..] => return false,
            [b'/', b'.', b'.'] | [b'/', b'.', b'.', b'/', ..] => return false,
            [byte, rest @ ..] if *byte == b'/' || UNESCAPED[usize::from(*byte)] => rest,
            [b'%', high, low, rest @ ..] if !high.is_ascii_lowercase() && !low.is_ascii_lowercase() => {
                match unescape(Some(*high), Some(*low)) {
                    Some(b'/' | b';') | None => return false,
                    Some(byte) if byte.is_ascii_control() || UNESCAPED[usize::from(byte)] => return false,
                    Some(_) => rest,
                }
            }
            _ => return false,
        };
    }
}

fn push_segment(out: &mut String, segment: &str) -> Result<(), TargetError> {
    let mut bytes = segment.bytes();
    let mut in_parameters = false;
    while let Some(mut byte) = bytes.next() {
        if byte == b'%' {
            byte = unescape(bytes.next(), bytes.next()).ok_or(TargetError::Escape)?;
        }
        match byte {
            _ if byte.is_ascii_control() => return Err(TargetError::EncodedControl),
            b';' => in_parameters = true,
            _ if in_parameters => {}
            _ if UNESCAPED[usize::from(byte)] => out.push(byte.into()),
            _ => push_escape(out, byte),
        }
    }
    Ok(())
}

pub(crate) fn push_escape(out: &mut String, byte: u8) {
    const HEX: &[u8; 16] = b"0123456789ABCDEF";
    out.extend([b'%', HEX[usize::from(byte >> 4)], HEX[usize::from(byte & 15)]].map(char::from));
}

pub(crate) fn unescape(high: Option<u8>, low: Option<u8>) -> Option<u8> {
    let digit = |byte: Option<u8>| char::from(byte?).to_digit(16);
    u8::try_from(digit(high)? << 4 | digit(low)?).ok()
}

fn decode_form(text: &str) -> Result<Cow<'_, str>, TargetError> {
    if memchr::memchr2(b'%', b'+', text.as_bytes()).is_none() {
        return Ok(Cow::Borrowed(text));
    }
    let mut out = Vec::with_capacity(text.len());
    let mut bytes = text.bytes();
    while let Some(byte) = bytes.next() {
        out.push(match byte {
            b'%' => unescape(bytes.next(), bytes.next()).ok_or(TargetError::Query)?,
            b'+' => b' ',
            byte => byte,
        });
    }
    String::from_utf8(out).map(Cow::Owned).map_err(|_| TargetError::Query)
}

/// An absolute `http`, `https`, `ws` or `wss` URL.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Url {
    /// Is the scheme `https` or `wss`?
    pub tls: bool,
    /// The host, with the scheme's port unless the URL gives one.
    pub authority: Authority,
    /// Path and query; `/` for an empty path.
    pub target: Target,
}

/// Why a URL is refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum UrlError {
    /// No scheme, or one that is not HTTP's.
    #[error("the URL must start with http://, https://, ws:// or wss://")]
    Scheme,
    /// The host or port.
    #[error(transparent)]
    Host(#[from] HostError),
    /// The path or query.
    #[error(transparent)]
    Target(#[from] TargetError),
}

impl Url {
    /// Reads a target in absolute form.
    pub fn parse(raw: &[u8], limits: &Limits) -> Result<Self, UrlError> {
        let schemes = [("http://", false), ("https://", true), ("ws://", false), ("wss://", true)];
        let (rest, tls) = schemes
            .into_iter()
            .find_map(|(scheme, tls)| {
                let (start, rest) = raw.split_at_checked(scheme.len())?;
                start.eq_ignore_ascii_case(scheme.as_bytes()).then_some((rest, tls))
            })
            .ok_or(UrlError::Scheme)?;
        let (authority, target) = rest.split_at(memchr::memchr3(b'/', b'?', b'#', rest).unwrap_or(rest.len()));
        let authority = str::from_utf8(authority).map_err(|_| HostError::Character)?;
        let authority = Authority::parse(authority, Some(crate::default_port(tls)))?;
        let slash: &[u8] = if target.starts_with(b"/") { b"" } else { b"/" };
        Ok(Self { tls, authority, target: Target::parse([slash, target].concat().into(), limits)? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<Target, TargetError> {
        Target::parse(Bytes::copy_from_slice(text.as_bytes()), &Limits::default())
    }

    #[test]
    fn malformed_targets_are_rejected() {
        for (text, error) in [
            ("/a b", TargetError::Character),
            ("/a?\u{7f}", TargetError::Character),
            ("/é", TargetError::Character),
            ("/a?é\u{a0}b", TargetError::Character),
            ("/a#b", TargetError::Fragment),
            ("a/b", TargetError::Relative),
            ("", TargetError::Relative),
        ] {
            assert_eq!(parse(text), Err(error), "{text}");
        }
    }

    #[test]
    fn path_is_bounded_without_its_query() {
        let path = format!("/{}", "a".repeat(4095));
        assert_eq!(parse(&format!("{path}?q=1")).unwrap().path(), path);
        assert!(matches!(parse(&format!("{path}a")), Err(TargetError::TooLong(_))));
    }

    #[test]
    fn paths_are_canonicalized() {
        for (text, expected) in [
            ("/", Ok("/")),
            ("*", Ok("*")),
            ("/a/..data/b..c/", Ok("/a/..data/b..c/")),
            ("/a%20b", Ok("/a%20b")),
            ("//a///b", Ok("/a/b")),
            ("/a/./b/../c", Ok("/a/c")),
            ("/a/b/..", Ok("/a/")),
            ("/a/%2e%2E/b", Ok("/b")),
            ("/a/..;x/b;v=1", Ok("/b")),
            ("/%61%c3%a9[]", Ok("/a%C3%A9%5B%5D")),
            ("/%252e%252F", Ok("/%252e%252F")),
            ("/a/../..", Err(TargetError::AboveRoot)),
            ("/a%2", Err(TargetError::Escape)),
            ("/a%+1", Err(TargetError::Escape)),
            ("/a;%00", Err(TargetError::EncodedControl)),
            ("/a%2fb", Ok("/a%2Fb")),
        ] {
            let target = parse(text).unwrap();
            let canonical = target.canonical();
            assert_eq!(canonical.as_ref().map(CanonicalPath::as_str).map_err(|error| *error), expected, "{text}");
        }
    }

    #[test]
    fn an_encoded_slash_is_kept_unless_a_dot_segment_touches_it() {
        assert_eq!(parse("/@scope%2fname").unwrap().canonical().unwrap().as_str(), "/@scope%2Fname");
        for text in ["/a/..%2Fb", "/a%2F%2e%2e", "/a%2F.%2Fb"] {
            assert_eq!(parse(text).unwrap().canonical(), Err(TargetError::DotBesideEncodedSlash), "{text}");
        }
    }

    #[test]
    fn queries_decode_as_forms_and_survive_a_new_path() {
        let target = parse("/a?x=1+2&&%79=%C3%A9=&z").unwrap();
        let pairs: Vec<_> = target.query_pairs().map(Result::unwrap).collect();
        assert_eq!(pairs, [("x".into(), "1 2".into()), ("y".into(), "é=".into()), ("z".into(), "".into())]);
        assert_eq!(target.with_path("/b c?").as_str(), "/b%20c%3F?x=1+2&&%79=%C3%A9=&z");
        assert_eq!(parse("/?q=é+").unwrap().query_pairs().next(), Some(Ok(("q".into(), "é ".into()))));
        for text in ["/?a=%ff", "/?a=100%"] {
            assert_eq!(parse(text).unwrap().query_pairs().next(), Some(Err(TargetError::Query)));
        }
    }

    #[test]
    fn absolute_urls_are_parsed() {
        let parse = |text: &str| Url::parse(text.as_bytes(), &Limits::default());
        let url = parse("HTTPS://A.test?q").unwrap();
        assert_eq!((url.tls, url.authority.to_string().as_str(), url.target.as_str()), (true, "a.test:443", "/?q"));
        assert_eq!(parse("ws://a.test/x").unwrap().authority.port, 80);
        assert_eq!(parse("ftp://a.test/"), Err(UrlError::Scheme));
        assert_eq!(parse("http://a.test@b.test/"), Err(HostError::UserInfo.into()));
        assert_eq!(parse("http://a.test#@b.test/"), Err(TargetError::Fragment.into()));
    }
}
