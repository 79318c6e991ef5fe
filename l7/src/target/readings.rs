//! This module computes the readings of a request path, which are the different paths that servers
//! may take it for.
//!
//! Servers disagree about escapes, `;`, `//` and `\`: for example, `/public/..;x/admin` is `/admin`
//! to a servlet container. weir forwards a path as the client wrote it. An allow rule must
//! therefore match every reading, and a deny rule applies if it matches any.

#[cfg(test)]
mod tests;

use std::borrow::Cow;

use weir_limits::policy::PATH_READINGS_BYTES;

use super::canonical::is_canonical;
use super::error::TargetError;
use super::escape::{is_unescaped, push_escape, unescape};
use super::request_target::Target;

/// Each reading counts as at least this long, because it costs a pass over the rules however short
/// it is.
const MIN_READING_BYTES: usize = 128;

/// A change that some servers make to a path. It returns `None` if the path stays the same.
type Rewrite = fn(&str) -> Result<Option<String>, TargetError>;

/// Applying these rewrites in any order and combination yields the readings that allow rules must
/// match.
const REWRITES: [Rewrite; 6] = [
    decode_escapes,
    strip_parameters,
    cut_at_semicolon,
    merge_slashes,
    backslashes_to_slashes,
    remove_dot_segments,
];

/// The distinct readings of one path.
///
/// Each is spelled as paths are in rules: with escapes in upper case, and with an escape for every
/// byte that RFC 3986 does not allow in a path.
#[derive(Clone, Debug)]
pub struct PathReadings<'a> {
    /// The path as it is forwarded.
    raw: Cow<'a, str>,
    others: Vec<String>,
    /// The number of readings at the start of `others` that keep `%2F` inside a segment. The rest
    /// decode it to `/`.
    others_for_allow_rules: usize,
}

impl Target {
    /// Returns every way in which a server may read the path. A path in canonical form needs no
    /// allocation.
    pub fn readings(&self) -> Result<PathReadings<'_>, TargetError> {
        let path = self.path();
        // `%5C` is a canonical escape, but some servers read that backslash as a slash.
        if is_canonical(path.as_bytes()) && !path.contains("%5C") {
            return Ok(PathReadings::raw_only(path));
        }
        // The canonical form is not needed, but a path without one, such as one with a malformed
        // escape, is invalid under every reading.
        let _canonical = self.canonical()?;

        let mut set = ReadingSet {
            paths: vec![normalize_escapes(path)],
            bytes: 0,
        };
        set.extend(&REWRITES)?;
        let allow_count = set.paths.len();
        if set.paths[0].contains("%2F") {
            set.extend(&[&REWRITES[..], &[decode_slashes]].concat())?;
            // Allow rules do not see these readings, so none of them may climb out of the path that
            // the rules saw.
            if set.paths[allow_count..]
                .iter()
                .any(|path| has_dot_segment(path))
            {
                return Err(TargetError::DotBesideEncodedSlash);
            }
        }

        // Rules spell a backslash as `%5C`, whether or not the client escaped it. That can make two
        // readings equal.
        let mut paths = set.paths.into_iter().map(|path| path.replace('\\', "%5C"));
        let raw = paths.next().unwrap_or_default();
        let mut readings = PathReadings {
            raw: raw.into(),
            others: Vec::new(),
            others_for_allow_rules: 0,
        };
        // The first path was the raw one, so the rest are numbered from 1.
        for (index, path) in (1..).zip(paths) {
            if readings.all().any(|known| known == path) {
                continue;
            }
            readings.others.push(path);
            if index < allow_count {
                readings.others_for_allow_rules += 1;
            }
        }
        Ok(readings)
    }

    /// Returns the target with its `.` and `..` segments resolved as in RFC 3986, or `None` if it
    /// has none.
    pub fn without_dot_segments(&self) -> Result<Option<Self>, TargetError> {
        let resolved = remove_dot_segments(self.path())?;
        Ok(resolved.map(|path| self.with_path(&path)))
    }
}

impl<'a> PathReadings<'a> {
    /// Returns `path` as the only reading. Use it only where no rule depends on the path.
    pub fn raw_only(path: &'a str) -> Self {
        Self {
            raw: path.into(),
            others: Vec::new(),
            others_for_allow_rules: 0,
        }
    }

    /// Returns the reading of a server that takes the path as it arrives.
    pub fn raw(&self) -> &str {
        &self.raw
    }

    /// Returns the readings that allow rules must match, starting with the raw one.
    ///
    /// These keep `%2F` inside its segment, because an endpoint with `allow_encoded_slash` says
    /// that its server does.
    pub fn for_allow_rules(&self) -> impl Iterator<Item = &str> + Clone {
        self.all().take(1 + self.others_for_allow_rules)
    }

    /// Returns every reading. Deny rules are matched against these.
    pub fn all(&self) -> impl Iterator<Item = &str> + Clone {
        std::iter::once(self.raw()).chain(self.others.iter().map(String::as_str))
    }

    /// Returns the same readings without a borrow of their target.
    pub fn into_owned(self) -> PathReadings<'static> {
        PathReadings {
            raw: Cow::Owned(self.raw.into_owned()),
            others: self.others,
            others_for_allow_rules: self.others_for_allow_rules,
        }
    }
}

/// The distinct paths that some sequence of rewrites leads to, in the order in which they were
/// found.
struct ReadingSet {
    paths: Vec<String>,
    /// The total size of the derived paths, as it counts towards `http.path_readings_bytes`.
    bytes: u64,
}

impl ReadingSet {
    /// Applies each rewrite to each path, including the new ones, until no new path appears.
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

/// Writes escapes in upper case, and escapes what RFC 3986 does not allow in a path. No server sees
/// a difference.
fn normalize_escapes(path: &str) -> String {
    let mut normal = String::with_capacity(path.len());
    let mut bytes = path.bytes();
    while let Some(byte) = bytes.next() {
        match byte {
            b'%' => push_escape(
                &mut normal,
                unescape(bytes.next(), bytes.next()).unwrap_or(b'%'),
            ),
            _ if byte == b'/' || is_literal(byte) => normal.push(byte.into()),
            _ => push_escape(&mut normal, byte),
        }
    }
    normal
}

/// Returns whether `byte` stands unescaped in a reading. `;` and `\` do, so that the rewrites can
/// act on them.
fn is_literal(byte: u8) -> bool {
    is_unescaped(byte) || matches!(byte, b';' | b'\\')
}

/// Decodes the escapes of literal bytes. `%25` is kept, so that applying this rewrite again changes
/// nothing.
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
    Ok(if decoded.len() < path.len() {
        Some(decoded)
    } else {
        None
    })
}

fn decode_slashes(path: &str) -> Result<Option<String>, TargetError> {
    if !path.contains("%2F") {
        return Ok(None);
    }
    Ok(Some(path.replace("%2F", "/")))
}

/// Removes the `;` parameters of each segment, as servlet containers do.
fn strip_parameters(path: &str) -> Result<Option<String>, TargetError> {
    if !path.contains(';') {
        return Ok(None);
    }
    let segments: Vec<_> = path
        .split('/')
        .map(|segment| segment.split(';').next().unwrap_or_default())
        .collect();
    Ok(Some(segments.join("/")))
}

/// Ends the path at its first `;`, which some routers take for the start of the query.
fn cut_at_semicolon(path: &str) -> Result<Option<String>, TargetError> {
    Ok(path.split_once(';').map(|(before, _)| before.to_owned()))
}

fn merge_slashes(path: &str) -> Result<Option<String>, TargetError> {
    if !path.contains("//") {
        return Ok(None);
    }
    let mut merged = path.as_bytes().to_vec();
    merged.dedup_by(|byte, previous| *byte == b'/' && *previous == b'/');
    Ok(String::from_utf8(merged).ok())
}

fn backslashes_to_slashes(path: &str) -> Result<Option<String>, TargetError> {
    if !path.contains('\\') {
        return Ok(None);
    }
    Ok(Some(path.replace('\\', "/")))
}

fn has_dot_segment(path: &str) -> bool {
    path.contains("/.") && path.split('/').any(|segment| matches!(segment, "." | ".."))
}

/// Applies RFC 3986's `remove_dot_segments`, except that climbing above the root is an error.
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
