//! These tests cover what each glob dialect and each host pattern matches.

use super::*;
use crate::matcher::glob::{Dialect, Glob};
use crate::matcher::host_pattern::HostPattern;
use weir_l7::Host;

/// Checks a table whose rows hold a pattern, texts that it matches, and texts that it does not
/// match.
#[track_caller]
fn assert_matches_table(dialect: Dialect, table: &[(&str, &[&str], &[&str])]) {
    for (pattern, matched, unmatched) in table {
        let glob = Glob::new(pattern, dialect).unwrap();
        for text in *matched {
            assert!(glob.matches(text), "{pattern} misses {text}");
        }
        for text in *unmatched {
            assert!(!glob.matches(text), "{pattern} matches {text}");
        }
    }
}

#[test]
fn wildcards_in_allow_paths_stop_at_a_slash() {
    assert_matches_table(
        Dialect::Narrow(b'/'),
        &[
            ("/a/*", &["/a/", "/a/b"], &["/a", "/a/b/c", "/A/b"]),
            ("/a/**", &["/a/", "/a/b/c"], &["/a", "/ab"]),
            ("/a/**/x", &["/a/x", "/a/b/c/x"], &["/ax", "/a/bx"]),
            // `**` crosses slashes only as a whole segment, and otherwise acts like `*`.
            ("/a**", &["/a", "/ab"], &["/a/b"]),
            ("**", &["/", "/a/b"], &[]),
            ("/**", &["/", "/a/b"], &[]),
            ("/a?c", &["/abc"], &["/a/c", "/ac"]),
            ("/[a-c][!a]", &["/bb"], &["/ba", "/db"]),
            ("/{a,b/{c,d}}/x", &["/a/x", "/b/d/x"], &["/b/x"]),
            ("/a{,/**}", &["/a", "/a/b/c"], &["/ab"]),
            ("/a\\*", &["/a*"], &["/ab"]),
        ],
    );
}

#[test]
fn wildcards_in_allow_names_stop_at_a_dot() {
    assert_matches_table(
        Dialect::Narrow(b'.'),
        &[
            ("*", &["", "a/b"], &["a.b"]),
            ("v1.*", &["v1.2"], &["v1.2.3"]),
            ("**", &["", "a.b/c"], &[]),
        ],
    );
}

#[test]
fn wildcards_in_deny_rules_cross_separators() {
    assert_matches_table(
        Dialect::Wide(b'/'),
        &[
            ("/a/*", &["/a/", "/a/b/c"], &["/a"]),
            ("/a/**", &["/a", "/a/", "/a/b/c"], &["/ab"]),
            (
                "/r/*/keys/**",
                &["/r/a/b/keys", "/r/a/keys/1"],
                &["/r/a/keysmith"],
            ),
            ("/{a/**,b}", &["/a", "/a/x", "/b"], &["/b/x"]),
        ],
    );
    assert_matches_table(
        Dialect::Wide(b'.'),
        &[("*", &["a.b"], &[]), ("v1.*", &["v1.2.3"], &["v2.1"])],
    );
}

#[test]
fn endpoint_paths_select_in_a_dialect_of_their_own() {
    // Here `*` crosses slashes, and braces are literal text.
    assert_matches_table(
        Dialect::Selector,
        &[
            ("/a/*", &["/a/b/c"], &["/a"]),
            ("/{a,b}", &["/{a,b}"], &["/a"]),
        ],
    );
    // An endpoint's `path` of the form `/a/**` is compiled as this subtree.
    let tree = Glob::subtree("/a");
    assert!(tree.matches("/a") && tree.matches("/a/b/c") && !tree.matches("/ab"));
}

#[test]
fn host_patterns_match_whole_labels() {
    let table: [(&str, &[&str], &[&str]); 5] = [
        (
            "*.x.com",
            &["a.x.com", "A.X.com"],
            &["x.com", "a.b.x.com", "ax.com"],
        ),
        ("**.X.com", &["a.x.com", "a.b.x.com"], &["x.com"]),
        (
            "*-api.x.com",
            &["eu-api.x.com"],
            &["api.x.com", "a.b-api.x.com"],
        ),
        ("a.*.x.com", &["a.b.x.com"], &["a.x.com"]),
        ("a.example.*", &["a.example.org"], &["a.example.co.uk"]),
    ];
    for (pattern, matched, unmatched) in table {
        let policy = parse(&policy_with_endpoints(&[&format!(
            "host: \"{pattern}\", port: 443"
        )]))
        .unwrap();
        matched.iter().for_each(|host| {
            assert!(
                policy.lists_host(&Host::parse(host).unwrap()),
                "{pattern} {host}"
            )
        });
        unmatched.iter().for_each(|host| {
            assert!(
                !policy.lists_host(&Host::parse(host).unwrap()),
                "{pattern} {host}"
            )
        });
    }
}

#[test]
fn middleware_selectors_take_a_double_star_anywhere() {
    let matches = |pattern, host| {
        HostPattern::parse_selector(pattern)
            .unwrap()
            .matches(&Host::parse(host).unwrap())
    };
    // `**` stands for one or more labels, and `*` for exactly one.
    assert!(matches("**", "a") && matches("*.com", "a.com") && matches("a.**.com", "a.b.c.com"));
    assert!(
        matches("a?.[b-c].com", "a1.b.com")
            && !matches("a.**.com", "a.com")
            && !matches("*.com", "a.b.com")
    );
    // A DNS name has at most 127 labels.
    let longest = vec!["a"; 127].join(".");
    assert!(matches(&longest.replace('a', "*"), &longest));
}

#[test]
fn a_pathological_pattern_does_not_backtrack() {
    let glob = Glob::new(&format!("{}b", "*a".repeat(500)), Dialect::Wide(b'/')).unwrap();
    assert!(!glob.matches("a".repeat(4096)));
    assert!(glob.matches(format!("{}b", "a".repeat(4096))));
}

#[test]
fn random_patterns_agree_with_globset() {
    let pieces = [
        "a",
        "b",
        "/",
        "/",
        "*",
        "?",
        "**",
        "/**/",
        "[ab]",
        "[!a]",
        "[+-a]",
        "[]-a]",
        "{a,b/}",
        "{a*,{b,/**}}",
        "\\*",
    ];
    let mut random = Random(1);
    for _ in 0..1500 {
        let pattern = format!("/{}", random.join(&pieces, 0, 6, ""));
        let other = Glob::new(
            &format!("/{}", random.join(&pieces, 0, 3, "")),
            Dialect::Narrow(b'/'),
        )
        .unwrap();
        let oracle = globset::GlobBuilder::new(&pattern)
            .literal_separator(true)
            .build()
            .unwrap()
            .compile_matcher();
        let [narrow, wide] = [Dialect::Narrow, Dialect::Wide]
            .map(|dialect| Glob::new(&pattern, dialect(b'/')).unwrap());
        for _ in 0..60 {
            let text = format!("/{}", random.join(&["a", "a", "b", "/", "*"], 0, 6, ""));
            let matched = narrow.matches(&text);
            assert_eq!(matched, oracle.is_match(&text), "{pattern} on {text}");
            // Whatever a pattern matches in an allow rule (narrow), it must match in a deny rule
            // (wide).
            assert!(
                !matched || wide.matches(&text),
                "the wide {pattern} misses {text}"
            );
            // `may_overlap` may have false positives, but must be true if one text matches both
            // globs.
            assert!(
                !(matched && other.matches(&text)) || narrow.may_overlap(&other),
                "{pattern} overlaps on {text}"
            );
        }
    }
}

#[test]
fn arbitrary_patterns_compile_or_fail_without_a_panic() {
    let mut random = Random(2);
    let mut compiled = 0;
    for _ in 0..20_000 {
        let pattern = random.join(
            &[
                "*", "**", "/", "{", "}", ",", "[", "]", "-", "!", "\\", "é", "a",
            ],
            1,
            8,
            "",
        );
        if let [Ok(narrow), Ok(wide)] =
            [Dialect::Narrow, Dialect::Wide].map(|dialect| Glob::new(&pattern, dialect(b'/')))
        {
            let text = random.join(&["/", "a", ",", "é"], 0, 4, "");
            assert!(
                !narrow.matches(&text) || wide.matches(&text),
                "the wide {pattern} misses {text}"
            );
            compiled += 1;
        }
    }
    assert!(
        compiled > 5000,
        "too few of the patterns were well-formed to test anything"
    );
}
