//! Finding the few patterns that could match a path, among thousands.

use std::collections::HashMap;

use crate::matcher::glob::Glob;

/// So many patterns with the same leading segments are tried one by one. More are indexed by their literal text.
const FEW: usize = 16;
/// The longest fragment. With its length, it fills a `u64`.
const FRAGMENT_BYTES: usize = 7;
/// FNV-1a, which gives the hash of every prefix on the way to the whole.
const HASH_START: u64 = 0xcbf2_9ce4_8422_2325;

/// Finds patterns by the whole segments that each starts with, and then by a rare piece of its literal text.
///
/// Only hashes of segments are kept: a collision adds a candidate, and the caller tests every candidate.
#[derive(Debug)]
pub(crate) struct PathIndex<T> {
    /// Sorted by the hash of their leading segments.
    entries: Box<[(u64, T)]>,
    /// The patterns that are not in `entries` because many share that hash.
    crowds: Box<[(u64, Crowd<T>)]>,
    longest_key: usize,
}

/// Patterns, each under one fragment that every path it matches must contain.
#[derive(Debug)]
struct Crowd<T> {
    by_fragment: HashMap<u64, Vec<T>>,
    /// The distinct lengths of those fragments.
    lengths: Vec<usize>,
}

impl<T: Copy + Ord> PathIndex<T> {
    pub(crate) fn new<'a>(patterns: impl Iterator<Item = (Option<&'a Glob>, T)>) -> Self {
        let mut longest_key = 0;
        let keyed = |(glob, value): (Option<&'a Glob>, T)| {
            let mut key = glob.map_or(&[][..], Glob::prefix);
            if !glob.is_some_and(Glob::is_literal) {
                key = &key[..key.iter().rposition(|&byte| byte == b'/').map_or(0, |slash| slash + 1)];
            }
            longest_key = longest_key.max(key.len());
            (extend_hash(HASH_START, key), value, glob)
        };
        let mut all: Vec<_> = patterns.map(keyed).collect();
        all.sort_unstable_by_key(|&(hash, value, _)| (hash, value));

        let (mut entries, mut crowds) = (Vec::new(), Vec::new());
        for group in all.chunk_by(|a, b| a.0 == b.0) {
            let hash = group[0].0;
            if group.len() <= FEW {
                entries.extend(group.iter().map(|&(_, value, _)| (hash, value)));
                continue;
            }
            let mut crowd = Crowd { by_fragment: HashMap::new(), lengths: Vec::new() };
            let counts = Counts::of(group.len(), group.iter().filter_map(|&(_, _, glob)| glob));
            for &(_, value, glob) in group {
                match glob.and_then(|glob| counts.rarest(glob)) {
                    Some(fragment) => crowd.insert(fragment, value),
                    None => entries.push((hash, value)),
                }
            }
            crowds.push((hash, crowd));
        }
        Self { entries: entries.into(), crowds: crowds.into(), longest_key }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.entries.is_empty() && self.crowds.is_empty()
    }

    pub(crate) fn candidates(&self, path: &str) -> impl Iterator<Item = T> {
        let start = &path.as_bytes()[..path.len().min(self.longest_key)];
        let prefixes = start.split_inclusive(|&byte| byte == b'/').scan(HASH_START, |hash, segment| {
            *hash = extend_hash(*hash, segment);
            Some(*hash)
        });
        std::iter::once(HASH_START).chain(prefixes).flat_map(move |hash| {
            let first = self.entries.partition_point(|&(other, _)| other < hash);
            let few = self.entries[first..].iter().take_while(move |&&(other, _)| other == hash);
            let crowd = self.crowds.binary_search_by_key(&hash, |(other, _)| *other);
            let many = crowd.map(|at| self.crowds[at].1.candidates(path.as_bytes())).unwrap_or_default();
            few.map(|&(_, value)| value).chain(many)
        })
    }
}

impl<T: Copy + Ord> Crowd<T> {
    fn insert(&mut self, fragment: u64, value: T) {
        self.by_fragment.entry(fragment).or_default().push(value);
        if !self.lengths.contains(&length_of(fragment)) {
            self.lengths.push(length_of(fragment));
        }
    }

    /// In order, so that a caller who wants the first match can skip the rest.
    fn candidates(&self, path: &[u8]) -> Vec<T> {
        let fragments = self.lengths.iter().flat_map(|&length| path.windows(length).map(pack));
        let mut present: Vec<_> = fragments.filter(|fragment| self.by_fragment.contains_key(fragment)).collect();
        present.sort_unstable();
        present.dedup();
        let mut values: Vec<T> = present.iter().flat_map(|fragment| &self.by_fragment[fragment]).copied().collect();
        values.sort_unstable();
        values
    }
}

/// About how often each fragment occurs in some patterns. Fragments may share a counter, which bounds the memory.
struct Counts(Vec<u32>);

impl Counts {
    fn of<'a>(patterns: usize, globs: impl Iterator<Item = &'a Glob>) -> Self {
        let mut counts = Self(vec![0; 32 * patterns]);
        for fragment in globs.flat_map(fragments) {
            let slot = counts.slot(fragment);
            counts.0[slot] += 1;
        }
        counts
    }

    /// `None` if the pattern has no literal text.
    fn rarest(&self, glob: &Glob) -> Option<u64> {
        fragments(glob).into_iter().min_by_key(|&fragment| (self.0[self.slot(fragment)], !fragment))
    }

    fn slot(&self, fragment: u64) -> usize {
        let hash = extend_hash(HASH_START, &fragment.to_le_bytes()) % self.0.len() as u64;
        usize::try_from(hash).unwrap_or_default()
    }
}

fn fragments(glob: &Glob) -> Vec<u64> {
    glob.literals().iter().flat_map(|text| text.windows(text.len().min(FRAGMENT_BYTES)).map(pack)).collect()
}

/// The bytes, under their length in the top byte.
fn pack(fragment: &[u8]) -> u64 {
    fragment.iter().fold(0, |packed, &byte| packed << 8 | u64::from(byte)) | (fragment.len() as u64) << 56
}

fn length_of(fragment: u64) -> usize {
    fragment.to_be_bytes()[0].into()
}

fn extend_hash(hash: u64, bytes: &[u8]) -> u64 {
    bytes.iter().fold(hash, |hash, &byte| (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::matcher::glob::Dialect;

    fn index(globs: &[Glob]) -> PathIndex<usize> {
        PathIndex::new(globs.iter().map(Some).zip(0..))
    }

    /// Every text of up to `most` of these pieces, after a slash.
    fn texts(pieces: &[&str], most: usize) -> Vec<String> {
        let mut all = vec!["/".to_owned()];
        let mut start = 0;
        for _ in 0..most {
            let longer = all[start..].iter().flat_map(|text| pieces.iter().map(move |piece| format!("{text}{piece}")));
            let longer: Vec<_> = longer.collect();
            start = all.len();
            all.extend(longer);
        }
        all
    }

    #[test]
    fn every_matching_pattern_is_a_candidate() {
        let patterns = texts(&["a", "bcdefghi", "/", "*", "/**", "?", "{a,/bcdefghi}", "{,a}"], 3);
        for dialect in [Dialect::Narrow(b'/'), Dialect::Wide(b'/'), Dialect::Selector] {
            let globs: Vec<_> = patterns.iter().map(|pattern| Glob::new(pattern, dialect).unwrap()).collect();
            let index = index(&globs);
            for path in texts(&["a", "bcdefghi", "/"], 4) {
                let candidates: Vec<_> = index.candidates(&path).collect();
                for at in (0..globs.len()).filter(|at| globs[*at].matches(&path)) {
                    assert!(candidates.contains(&at), "{} and {path}", patterns[at]);
                }
            }
        }
    }

    #[test]
    fn a_long_path_has_few_candidates_among_ten_thousand_patterns() {
        for shape in ["/**/item#/*", "/api/*/files/**/#.json", "/api/x#*", "/*/*/*v#*/**"] {
            let glob = |number: usize| Glob::new(&shape.replace('#', &number.to_string()), Dialect::Wide(b'/'));
            let globs: Vec<_> = (0..10_000).map(|number| glob(number).unwrap()).collect();
            let path = format!("/api/{}item77/77.json", "files/".repeat(340));
            assert!(index(&globs).candidates(&path).count() < 10, "{shape}");
        }
    }
}
