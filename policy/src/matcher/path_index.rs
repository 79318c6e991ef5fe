//! This module finds the few path patterns, among thousands, that could match a request's path.
//!
//! Patterns are keyed by a hash of the whole literal segments that they start with. Where many
//! patterns share a key, as with `/**/item1` and `/**/item2`, a second index finds each by a rare
//! n-gram of its literal text.

#[cfg(test)]
mod tests;

use std::collections::HashMap;

use super::glob::Glob;

/// Up to this many patterns with the same key are tried one by one. More are indexed by n-gram.
const MAX_LINEAR_BUCKET: usize = 16;
/// An n-gram has at most this many bytes, so that it fits in a `u64` together with its length.
const MAX_NGRAM_BYTES: usize = 7;
/// The table that estimates how common each n-gram is has this many counters for each pattern.
const COUNTERS_PER_PATTERN: usize = 32;

/// FNV-1a is used because it yields the hash of every prefix on the way to the hash of the whole.
const FNV_OFFSET_BASIS: u64 = 0xcbf2_9ce4_8422_2325;
const FNV_PRIME: u64 = 0x0100_0000_01b3;

/// Maps path patterns to values of type `T`.
///
/// Only hashes are stored. A collision merely adds a candidate, and the caller tests every
/// candidate.
#[derive(Debug)]
pub(super) struct PathIndex<T> {
    /// Holds each pattern's key and value, sorted by key.
    entries: Box<[(u64, T)]>,
    /// Holds, sorted by key, the patterns that are not in `entries` because too many share their
    /// key.
    large_buckets: Box<[(u64, NgramIndex<T>)]>,
    /// Gives the length of the longest hashed prefix. A lookup need not hash more of the path than
    /// this.
    max_prefix_len: usize,
}

/// One pattern while the index is being built.
struct KeyedPattern<'a, T> {
    key: u64,
    value: T,
    glob: Option<&'a Glob>,
}

impl<T: Copy + Ord> PathIndex<T> {
    /// Builds the index. A pattern of `None` matches every path.
    pub(super) fn new<'a>(patterns: impl Iterator<Item = (Option<&'a Glob>, T)>) -> Self {
        let mut max_prefix_len = 0;
        let mut keyed = Vec::new();
        for (glob, value) in patterns {
            let prefix = glob.map_or(&[][..], whole_segment_prefix);
            max_prefix_len = max_prefix_len.max(prefix.len());
            keyed.push(KeyedPattern {
                key: fnv1a(FNV_OFFSET_BASIS, prefix),
                value,
                glob,
            });
        }
        keyed.sort_unstable_by_key(|pattern| (pattern.key, pattern.value));

        let mut entries = Vec::new();
        let mut large_buckets = Vec::new();
        for bucket in keyed.chunk_by(|a, b| a.key == b.key) {
            let key = bucket[0].key;
            if bucket.len() <= MAX_LINEAR_BUCKET {
                entries.extend(bucket.iter().map(|pattern| (key, pattern.value)));
                continue;
            }

            let counts = NgramCounts::new(bucket);
            let mut ngram_index = NgramIndex {
                values_by_ngram: HashMap::new(),
                ngram_lengths: Vec::new(),
            };
            for pattern in bucket {
                match pattern.glob.and_then(|glob| counts.rarest(glob)) {
                    Some(ngram) => ngram_index.insert(ngram, pattern.value),
                    None => entries.push((key, pattern.value)),
                }
            }
            large_buckets.push((key, ngram_index));
        }
        Self {
            entries: entries.into(),
            large_buckets: large_buckets.into(),
            max_prefix_len,
        }
    }

    /// Returns whether the index has no patterns.
    pub(super) fn is_empty(&self) -> bool {
        self.entries.is_empty() && self.large_buckets.is_empty()
    }

    /// Returns the values of all patterns that match `path`, and possibly of some that do not.
    pub(super) fn candidates(&self, path: &str) -> impl Iterator<Item = T> {
        let hashed_part = &path.as_bytes()[..path.len().min(self.max_prefix_len)];
        let prefix_keys = hashed_part.split_inclusive(|&byte| byte == b'/').scan(
            FNV_OFFSET_BASIS,
            |hash, segment| {
                *hash = fnv1a(*hash, segment);
                Some(*hash)
            },
        );
        std::iter::once(FNV_OFFSET_BASIS)
            .chain(prefix_keys)
            .flat_map(move |key| self.bucket_candidates(key, path))
    }

    fn bucket_candidates(&self, key: u64, path: &str) -> impl Iterator<Item = T> {
        let start = self.entries.partition_point(|&(other, _)| other < key);
        let listed = self.entries[start..]
            .iter()
            .take_while(move |&&(other, _)| other == key);
        let by_ngram = match self
            .large_buckets
            .binary_search_by_key(&key, |(other, _)| *other)
        {
            Ok(position) => self.large_buckets[position].1.candidates(path.as_bytes()),
            Err(_) => Vec::new(),
        };
        listed.map(|&(_, value)| value).chain(by_ngram)
    }
}

/// Returns the literal prefix of `glob` up to its last `/`, or all of a literal glob.
fn whole_segment_prefix(glob: &Glob) -> &[u8] {
    let prefix = glob.prefix();
    if glob.is_literal() {
        return prefix;
    }
    let end = prefix
        .iter()
        .rposition(|&byte| byte == b'/')
        .map_or(0, |slash| slash + 1);
    &prefix[..end]
}

fn fnv1a(hash: u64, bytes: &[u8]) -> u64 {
    bytes.iter().fold(hash, |hash, &byte| {
        (hash ^ u64::from(byte)).wrapping_mul(FNV_PRIME)
    })
}

/// A short byte string, packed into an integer with its length in the top byte.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Ngram(u64);

impl Ngram {
    fn new(bytes: &[u8]) -> Self {
        let packed = bytes
            .iter()
            .fold(0, |packed, &byte| (packed << 8) | u64::from(byte));
        Self(packed | ((bytes.len() as u64) << (8 * MAX_NGRAM_BYTES)))
    }

    fn len(self) -> usize {
        self.0.to_be_bytes()[0].into()
    }

    /// Returns the n-grams that every match of `glob` contains.
    fn required_by(glob: &Glob) -> Vec<Self> {
        let substrings = glob.required_substrings();
        substrings
            .iter()
            .flat_map(|text| text.windows(text.len().min(MAX_NGRAM_BYTES)).map(Self::new))
            .collect()
    }
}

/// Stores each pattern under one n-gram that every path it matches must contain.
#[derive(Debug)]
struct NgramIndex<T> {
    values_by_ngram: HashMap<Ngram, Vec<T>>,
    /// Lists the distinct lengths of the stored n-grams.
    ngram_lengths: Vec<usize>,
}

impl<T: Copy + Ord> NgramIndex<T> {
    fn insert(&mut self, ngram: Ngram, value: T) {
        self.values_by_ngram.entry(ngram).or_default().push(value);
        if !self.ngram_lengths.contains(&ngram.len()) {
            self.ngram_lengths.push(ngram.len());
        }
    }

    /// Returns the values whose n-gram occurs in `path`. They are sorted, so a caller that wants
    /// the first match can skip the rest.
    fn candidates(&self, path: &[u8]) -> Vec<T> {
        let path_ngrams = self
            .ngram_lengths
            .iter()
            .flat_map(|&length| path.windows(length).map(Ngram::new));
        let mut present: Vec<_> = path_ngrams
            .filter(|ngram| self.values_by_ngram.contains_key(ngram))
            .collect();
        present.sort_unstable();
        present.dedup();

        let mut values: Vec<T> = present
            .iter()
            .flat_map(|ngram| &self.values_by_ngram[ngram])
            .copied()
            .collect();
        values.sort_unstable();
        values
    }
}

/// Estimates how often each n-gram occurs in a set of patterns. N-grams may share a counter, which
/// bounds the memory.
struct NgramCounts(Vec<u32>);

impl NgramCounts {
    fn new<T>(patterns: &[KeyedPattern<'_, T>]) -> Self {
        let mut counts = Self(vec![0; COUNTERS_PER_PATTERN * patterns.len()]);
        for ngram in patterns
            .iter()
            .filter_map(|pattern| pattern.glob)
            .flat_map(Ngram::required_by)
        {
            let counter = counts.counter_index(ngram);
            counts.0[counter] += 1;
        }
        counts
    }

    /// Returns the least common n-gram of `glob`, preferring a longer one, or `None` if it has no
    /// literal text.
    fn rarest(&self, glob: &Glob) -> Option<Ngram> {
        let ngrams = Ngram::required_by(glob).into_iter();
        ngrams.min_by_key(|&ngram| (self.0[self.counter_index(ngram)], std::cmp::Reverse(ngram)))
    }

    fn counter_index(&self, ngram: Ngram) -> usize {
        let index = fnv1a(FNV_OFFSET_BASIS, &ngram.0.to_le_bytes()) % self.0.len() as u64;
        usize::try_from(index).unwrap_or_default()
    }
}
