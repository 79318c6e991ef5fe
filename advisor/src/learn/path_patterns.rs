//! From the paths that were asked for to a few patterns that cover them.

/// So many paths may differ in one segment alone before that segment becomes `*`.
const SIBLINGS: usize = 8;
/// The patterns that one method keeps, so that a person can read them all.
const PATTERNS: usize = 16;
const SEGMENTS: usize = 12;
const PATTERN_BYTES: usize = 200;

/// Patterns of which none covers another.
#[derive(Clone, Debug, Default)]
pub(crate) struct PathPatterns(Vec<String>);

/// The pattern for one reading of a path, with `*` for each segment that looks like an id, a version or a secret.
pub(crate) fn generalize_path(path: &str) -> String {
    let segments: Vec<_> = path.split('/').skip(1).take(SEGMENTS + 3).collect();
    let mut pattern = String::new();
    for (place, segment) in segments.iter().enumerate() {
        // Stores spread files over folders that are named by the start of a digest.
        let after_shards = segments[place..].iter().find(|segment| !(segment.len() == 2 && is_hex(segment)));
        let is_shard = after_shards.is_some_and(|digest| digest.len() >= 32 && is_hex(digest));
        let segment = if is_shard || is_opaque(segment) { "*" } else { segment };
        if place == SEGMENTS || pattern.len() + segment.len() > PATTERN_BYTES {
            return pattern + "/**";
        }
        pattern.extend(["/", segment]);
    }
    pattern
}

fn is_hex(text: &str) -> bool {
    text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

fn is_opaque(segment: &str) -> bool {
    let digits = |text: &str| text.bytes().filter(u8::is_ascii_digit).count();
    let is_random = |word: &str| {
        let humps = word.as_bytes().windows(2).filter(|two| two[0].is_ascii_lowercase() && two[1].is_ascii_uppercase());
        (word.len() >= 7 && is_hex(word) && digits(word) > 0)
            || (word.len() >= 8 && digits(word) >= 3)
            || (word.len() >= 12 && humps.count() * 5 >= word.len())
            || word.len() >= 32
            || (word.len() >= 16 && !word.contains(|c: char| c.is_ascii_lowercase()))
    };
    let is_number = |text: &str| digits(text) > 0 && text.bytes().all(|b| b.is_ascii_digit() || b".-:,".contains(&b));
    is_number(segment)
        || segment.strip_prefix('v').is_some_and(|version| is_number(version) && version.matches('.').count() > 1)
        || segment.len() > 48
        || (segment.len() >= 20 && digits(segment) > 0)
        || segment.split(|c: char| !c.is_ascii_alphanumeric()).any(is_random)
        // A parameter, a mail address, a credential's placeholder, or what a pattern would read as a wildcard.
        || segment.contains(['=', '*'])
        || segment.rfind('@').is_some_and(|at| at > 0)
        || segment.matches(':').count() > 1
}

impl PathPatterns {
    pub(crate) fn patterns(&self) -> &[String] {
        &self.0
    }

    pub(crate) fn covers(&self, pattern: &str) -> bool {
        self.0.iter().any(|known| covers(known, pattern))
    }

    pub(crate) fn insert(&mut self, pattern: &str) {
        let mut next = Some(pattern.to_owned());
        while let Some(pattern) = next.filter(|pattern| !self.covers(pattern)) {
            self.0.retain(|known| !covers(&pattern, known));
            self.0.insert(self.0.partition_point(|known| *known < pattern), pattern.clone());
            next = self.merged_siblings(&pattern).or_else(|| self.subtree());
        }
    }

    fn covered_by(&self, wide: &str) -> usize {
        self.0.iter().filter(|known| covers(wide, known)).count()
    }

    fn merged_siblings(&self, pattern: &str) -> Option<String> {
        let segments: Vec<_> = pattern.split('/').collect();
        let places = (1..segments.len()).rev().filter(|&place| !segments[place].contains('*'));
        let mut wider = places.map(|place| [&segments[..place], &["*"], &segments[place + 1..]].concat().join("/"));
        wider.find(|wide| self.covered_by(wide) > SIBLINGS)
    }

    /// When there are too many: the deepest folder that holds a good part of them, or else that holds two.
    fn subtree(&self) -> Option<String> {
        if self.0.len() <= PATTERNS {
            return None;
        }
        let folders = self.0.iter().flat_map(|known| known.match_indices('/').map(|(end, _)| &known[..end]));
        let trees = folders.map(|folder| format!("{folder}/**")).map(|tree| (self.covered_by(&tree), tree));
        let rank = |(held, tree): &(usize, String)| (tree != "/**", *held > PATTERNS / 4, tree.matches('/').count());
        trees.filter(|(held, _)| *held > 1).max_by_key(rank).map(|(_, tree)| tree)
    }
}

fn covers(wide: &str, narrow: &str) -> bool {
    let (mut wide, mut narrow) = (wide.split('/'), narrow.split('/'));
    loop {
        match (wide.next(), narrow.next()) {
            (None, None) | (Some("**"), Some(_)) => return true,
            (Some("*"), Some(segment)) if segment != "**" => {}
            (ours, theirs) if ours == theirs => {}
            _ => return false,
        }
    }
}
