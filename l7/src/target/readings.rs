//! The ways in which servers read one request path.
//!
//! Servers disagree about escapes, `;`, `//` and `\`. weir sends a path as the client wrote it, so a rule that
//! allows must hold under every reading, and a rule that forbids applies under any.

use std::borrow::Cow;

use weir_limits::policy::PATH_READINGS_BYTES;

use super::request_target::{Target, TargetError, UNESCAPED, is_canonical, push_escape, unescape};

/// What a reading counts as at least, since each costs a pass over the rules however short it is.
const MIN_READING_BYTES: usize = 128;

/// Something that some server does to a path, in any order with the others. `None` if it changes nothing.
type Rewrite = fn(&str) -> Result<Option<String>, TargetError>;

/// The steps behind the readings that must all be allowed.
const REWRITES: [Rewrite; 6] =
    [decode_escapes, strip_parameters, cut_at_semicolon, merge_slashes, backslashes_to_slashes, remove_dot_segments];

/// The distinct readings of one path, each spelt as rules are written: with upper-case escapes, and with an escape
/// for every byte that RFC 3986 does not allow in a path.
#[derive(Clone, Debug)]
pub struct PathReadings<'a> {
    /// The path as it is sent.
    raw: Cow<'a, str>,
    others: Vec<String>,
    /// How many of `others` keep `%2F` as part of a segment. The rest take it for a slash.
    segmented: usize,
}

impl Target {
    /// Every way in which a server may read the path. It allocates only if there is more than one.
    pub fn readings(&self) -> Result<PathReadings<'_>, TargetError> {
        let path = self.path();
        if is_canonical(path.as_bytes()) && !path.contains("%5C") {
            return Ok(PathReadings::raw_only(path));
        }
        // This refuses what no reading could make sense of, such as a malformed escape.
        self.canonical()?;
        let mut found = ReadingSet { paths: vec![normalize_escapes(path)], bytes: 0 };
        found.extend(&REWRITES)?;
        let segmented = found.paths.len();
        if found.paths[0].contains("%2F") {
            found.extend(&[&REWRITES[..], &[decode_slashes]].concat())?;
            // Allow rules do not see these readings, so none of them may lead out of what the rules did see.
            if found.paths[segmented..].iter().any(|path| has_dot_segment(path)) {
                return Err(TargetError::DotBesideEncodedSlash);
            }
        }

        // A backslash has one spelling in rules, whether or not the client escaped it.
        let mut spellings = found.paths.into_iter().map(|path| path.replace('\\', "%5C"));
        let mut readings =
            PathReadings { raw: spellings.next().unwrap_or_default().into(), others: Vec::new(), segmented: 0 };
        for (position, path) in spellings.enumerate() {
            if !readings.all().any(|known| known == path) {
                readings.others.push(path);
                readings.segmented += usize::from(position + 1 < segmented);
            }
        }
        Ok(readings)
    }

    /// The target with its `.` and `..` segments resolved as RFC 3986 says, or `None` if it has none.
    pub fn without_dot_segments(&self) -> Result<Option<Self>, TargetError> {
        Ok(remove_dot_segments(self.path())?.map(|path| self.with_path(&path)))
    }
}

impl<'a> PathReadings<'a> {
    /// The path alone, for where no rule looks at it.
    pub fn raw_only(path: &'a str) -> Self {
        Self { raw: path.into(), others: Vec::new(), segmented: 0 }
    }

    /// The reading of a server that takes the path as it comes.
    pub fn raw(&self) -> &str {
        &self.raw
    }

    /// The readings that allow rules must cover, the raw one first.
    ///
    /// They keep `%2F` within its segment, since an endpoint that accepts it has said that its server does so.
    pub fn for_allow_rules(&self) -> impl Iterator<Item = &str> + Clone {
        self.all().take(1 + self.segmented)
    }

    /// Every reading, for whatever forbids.
    pub fn all(&self) -> impl Iterator<Item = &str> + Clone {
        std::iter::once(self.raw()).chain(self.others.iter().map(String::as_str))
    }

    /// The same readings, free of their target.
    pub fn into_owned(self) -> PathReadings<'static> {
        PathReadings { raw: self.raw.into_owned().into(), others: self.others, segmented: self.segmented }
    }
}

/// The paths that some sequence of steps leads to.
struct ReadingSet {
    paths: Vec<String>,
    bytes: u64,
}

impl ReadingSet {
    fn extend(&mut self, rewrites: &[Rewrite]) -> Result<(), TargetError> {
        let mut next = 0;
        while next < self.paths.len() {
            for rewrite in rewrites {
                if let Some(path) = rewrite(&self.paths[next])?
                    && !self.paths.contains(&path)
                {
                    self.bytes += path.len().max(MIN_READING_BYTES) as u64;
                    if self.bytes > PATH_READINGS_BYTES.row().default {
                        return Err(TargetError::TooManyReadings);
                    }
                    self.paths.push(path);
                }
            }
            next += 1;
        }
        Ok(())
    }
}

/// Writes escapes in upper case, and escapes what RFC 3986 does not allow in a path. No server tells these apart.
fn normalize_escapes(path: &str) -> String {
    let mut normal = String::with_capacity(path.len());
    let mut bytes = path.bytes();
    while let Some(byte) = bytes.next() {
        match byte {
            b'%' => push_escape(&mut normal, unescape(bytes.next(), bytes.next()).unwrap_or(b'%')),
            _ if byte == b'/' || is_literal(byte) => normal.push(byte.into()),
            _ => push_escape(&mut normal, byte),
        }
    }
    normal
}

fn is_literal(byte: u8) -> bool {
    UNESCAPED[usize::from(byte)] || matches!(byte, b';' | b'\\')
}

/// Decodes once. `%25` stays, so that a second application changes nothing.
fn decode_escapes(path: &str) -> Result<Option<String>, TargetError> {
    let mut parts = path.split('%');
    let mut decoded = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let mut digits = part.bytes();
        match unescape(digits.next(), digits.next()).ok_or(TargetError::Escape)? {
            byte if is_literal(byte) => decoded.push(byte.into()),
            byte => push_escape(&mut decoded, byte),
        }
        decoded.push_str(&part[2..]);
    }
    Ok((decoded.len() < path.len()).then_some(decoded))
}

fn decode_slashes(path: &str) -> Result<Option<String>, TargetError> {
    Ok(path.contains("%2F").then(|| path.replace("%2F", "/")))
}

/// Servlet containers drop each segment's parameters.
fn strip_parameters(path: &str) -> Result<Option<String>, TargetError> {
    let names = path.split('/').map(|segment| segment.split(';').next().unwrap_or_default());
    Ok(path.contains(';').then(|| names.collect::<Vec<_>>().join("/")))
}

/// Some routers take the first `;` for the start of the query.
fn cut_at_semicolon(path: &str) -> Result<Option<String>, TargetError> {
    Ok(path.split_once(';').map(|(before, _)| before.to_owned()))
}

fn merge_slashes(path: &str) -> Result<Option<String>, TargetError> {
    if !path.contains("//") {
        return Ok(None);
    }
    let mut merged = path.as_bytes().to_vec();
    merged.dedup_by(|later, earlier| (*earlier, *later) == (b'/', b'/'));
    Ok(String::from_utf8(merged).ok())
}

fn backslashes_to_slashes(path: &str) -> Result<Option<String>, TargetError> {
    Ok(path.contains('\\').then(|| path.replace('\\', "/")))
}

fn has_dot_segment(path: &str) -> bool {
    path.contains("/.") && path.split('/').any(|segment| matches!(segment, "." | ".."))
}

/// RFC 3986's `remove_dot_segments`, except that climbing above the root is an error.
fn remove_dot_segments(path: &str) -> Result<Option<String>, TargetError> {
    if !has_dot_segment(path) {
        return Ok(None);
    }
    let mut resolved = String::with_capacity(path.len());
    for segment in path.split('/').skip(1) {
        match segment {
            "." => {}
            ".." => resolved.truncate(resolved.rfind('/').ok_or(TargetError::AboveRoot)?),
            _ => resolved.extend(["/", segment]),
        }
    }
    if path.ends_with("/.") || path.ends_with("/..") {
        resolved.push('/');
    }
    Ok(Some(resolved))
}

#[cfg(test)]
mod tests {
    use bytes::Bytes;
    use weir_limits::Limits;

    use super::*;

    fn target(text: &str) -> Target {
        Target::parse(Bytes::copy_from_slice(text.as_bytes()), &Limits::default()).unwrap()
    }

    fn allow_readings(text: &str) -> Result<Vec<String>, TargetError> {
        Ok(target(text).readings()?.for_allow_rules().map(str::to_owned).collect())
    }

    #[test]
    fn a_path_has_a_reading_for_each_server_behavior() {
        for (text, expected) in [
            ("/a/b%20c?x=%2B;y", &["/a/b%20c"][..]),
            ("/%c3%a9[]", &["/%C3%A9%5B%5D"]),
            ("/%252e%252F", &["/%252e%252F"]),
            ("/a%2Bb", &["/a%2Bb", "/a+b"]),
            ("/report%3Bv2", &["/report%3Bv2", "/report;v2", "/report"]),
            ("/a;x/b", &["/a;x/b", "/a/b", "/a"]),
            ("/web/https://x.test", &["/web/https://x.test", "/web/https:/x.test"]),
            ("/a\\b", &["/a%5Cb", "/a/b"]),
            ("/a%5Cb", &["/a%5Cb", "/a/b"]),
            ("/a/%2e%2e/b", &["/a/%2E%2E/b", "/a/../b", "/b"]),
            ("/@a%2fb", &["/@a%2Fb"]),
        ] {
            assert_eq!(allow_readings(text).unwrap(), expected, "{text}");
        }
    }

    #[test]
    fn rewrites_combine_in_any_order() {
        for (text, hidden) in [
            ("/public/..;x/admin", "/admin"),
            ("/public/..%5Cadmin", "/admin"),
            ("/public/x//%2e%2e/admin", "/public/admin"),
            ("/public/x//%2e%2e/admin", "/public/x/admin"),
            ("/%61dmin%3Bx//y", "/admin/y"),
        ] {
            assert!(allow_readings(text).unwrap().contains(&hidden.to_owned()), "{text}");
        }
        assert_eq!(allow_readings("/a\\..\\..\\b"), Err(TargetError::AboveRoot));
        for text in ["/a/b/x;%2F..%2F..%2Fc", "/a/b/x%3B%2F..;%2Fc", "/a/b/x%2F..%5Cc", "/a/b/x;%2F%2e%2e"] {
            assert_eq!(allow_readings(text), Err(TargetError::DotBesideEncodedSlash), "{text}");
        }
        let encoded = target("/s/%2fkey");
        assert!(encoded.readings().unwrap().all().eq(["/s/%2Fkey", "/s//key", "/s/key"]));
    }

    #[test]
    fn only_literal_dot_segments_are_resolved_for_sending() {
        let sent = |text| Ok(target(text).without_dot_segments()?.map(|target| target.as_str().to_owned()));
        assert_eq!(sent("/a//./b%3b;c/../%7e/.?x=/../"), Ok(Some("/a//%7e/?x=/../".to_owned())));
        assert_eq!(sent("/a/.."), Ok(Some("/".to_owned())));
        assert_eq!(sent("/a/%2e%2e/..;/.b"), Ok(None));
        assert_eq!(sent("/a/../.."), Err(TargetError::AboveRoot));
    }

    #[test]
    fn the_readings_of_a_path_are_bounded() {
        let padded = |length| target(&format!("/{}/%61//b;c/d;e", "[".repeat(length)));
        let others = |length| Ok(Vec::from_iter(padded(length).readings()?.all().skip(1).map(str::len)));
        let longest = Vec::from_iter(0..4000).partition_point(|&length| others(length).is_ok()) - 1;
        let lengths = others(longest).unwrap();
        let total: usize = lengths.iter().sum();
        assert!(total <= 64 * 1024 && total + "%5B".len() * lengths.len() > 64 * 1024, "{total}");
        assert_eq!(others(longest + 1), Err(TargetError::TooManyReadings));
    }
}
