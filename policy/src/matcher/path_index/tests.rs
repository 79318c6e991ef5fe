//! These tests check that the path index never misses a pattern, and that it returns few that do
//! not match.

use super::PathIndex;
use crate::matcher::glob::{Dialect, Glob};

/// Indexes each glob under its position.
fn index(globs: &[Glob]) -> PathIndex<usize> {
    PathIndex::new(globs.iter().map(Some).zip(0..))
}

/// Returns every text that is a slash followed by up to `max_pieces` of the `pieces`.
fn all_combinations(pieces: &[&str], max_pieces: usize) -> Vec<String> {
    let mut all = vec!["/".to_owned()];
    let mut longest = all.clone();
    for _ in 0..max_pieces {
        longest = longest
            .iter()
            .flat_map(|text| pieces.iter().map(move |piece| format!("{text}{piece}")))
            .collect();
        all.extend_from_slice(&longest);
    }
    all
}

#[test]
fn every_matching_pattern_is_a_candidate() {
    let patterns = all_combinations(
        &[
            "a",
            "bcdefghi",
            "/",
            "*",
            "/**",
            "?",
            "{a,/bcdefghi}",
            "{,a}",
        ],
        3,
    );
    for dialect in [
        Dialect::Narrow(b'/'),
        Dialect::Wide(b'/'),
        Dialect::Selector,
    ] {
        let globs: Vec<_> = patterns
            .iter()
            .map(|pattern| Glob::new(pattern, dialect).unwrap())
            .collect();
        let index = index(&globs);
        for path in all_combinations(&["a", "bcdefghi", "/"], 4) {
            let candidates: Vec<_> = index.candidates(&path).collect();
            for position in (0..globs.len()).filter(|&position| globs[position].matches(&path)) {
                assert!(
                    candidates.contains(&position),
                    "{} and {path}",
                    patterns[position]
                );
            }
        }
    }
}

#[test]
fn a_long_path_has_few_candidates_among_ten_thousand_patterns() {
    // Each `#` is replaced with the pattern's number.
    for template in [
        "/**/item#/*",
        "/api/*/files/**/#.json",
        "/api/x#*",
        "/*/*/*v#*/**",
    ] {
        let glob = |number: usize| {
            Glob::new(
                &template.replace('#', &number.to_string()),
                Dialect::Wide(b'/'),
            )
        };
        let globs: Vec<_> = (0..10_000).map(|number| glob(number).unwrap()).collect();
        let path = format!("/api/{}item77/77.json", "files/".repeat(340));
        assert!(index(&globs).candidates(&path).count() < 10, "{template}");
    }
}
