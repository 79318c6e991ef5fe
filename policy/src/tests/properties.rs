//! These randomized tests compare the indexes with simple matchers that try everything in turn.

use weir_l7::Host;

use super::*;
use crate::DenyReason;
use crate::matcher::glob::{Dialect, Glob};
use crate::matcher::host_index::HostIndex;
use crate::matcher::host_pattern::HostPattern;

fn random_host(random: &mut Random) -> String {
    format!("{}.test", random.join(&["a", "b", "ab"], 1, 3, "."))
}

fn random_host_pattern(random: &mut Random) -> String {
    match random.pick(&["", "", "*", "**", "a*", "*b", "a*b", "?*", "a"]) {
        "" => random_host(random),
        first => format!(
            "{first}.{}.test",
            random.join(&["a", "b", "ab", "*"], 1, 2, ".")
        ),
    }
}

#[test]
fn the_host_index_finds_what_a_scan_finds() {
    for seed in 0..100 {
        let mut random = Random(seed);
        let mut index = HostIndex::default();
        let mut patterns = Vec::new();
        for _ in 0..25 {
            let pattern = HostPattern::parse_endpoint(&random_host_pattern(&mut random)).unwrap();
            // `insert` returns the pattern's id, which is the next position unless it is a
            // duplicate.
            if index.insert(&pattern) == patterns.len() {
                patterns.push(pattern);
            }
        }
        let scan = |test: &dyn Fn(&HostPattern) -> bool| {
            (0..patterns.len())
                .filter(|&n| test(&patterns[n]))
                .collect::<Vec<_>>()
        };
        let sorted = |mut found: Vec<usize>| {
            found.sort_unstable();
            found
        };
        for pattern in &patterns {
            let overlapping = scan(&|other| pattern.may_overlap(other));
            assert_eq!(
                sorted(index.overlapping(pattern).pattern_ids),
                overlapping,
                "seed {seed}: {pattern}"
            );
        }
        for _ in 0..40 {
            let host = Host::parse(&random_host(&mut random)).unwrap();
            let found = sorted(index.find(&host));
            assert_eq!(
                found,
                scan(&|pattern| pattern.matches(&host)),
                "seed {seed}: {host}"
            );
            // Patterns that match the same host must be reported as overlapping.
            assert!(
                found
                    .windows(2)
                    .all(|pair| patterns[pair[0]].may_overlap(&patterns[pair[1]])),
                "seed {seed}"
            );
        }
    }
}

struct ModelRule {
    method: &'static str,
    path: String,
}

/// A policy entry with one endpoint, in the form that the reference matcher reads.
struct ModelEntry {
    host: String,
    port: u16,
    program: &'static str,
    allow: Vec<ModelRule>,
    deny: Vec<ModelRule>,
}

/// Evaluates a request without any index, as the reference for the real policy.
fn linear_verdict(
    entries: &[ModelEntry],
    program: &str,
    host: &str,
    port: u16,
    method: &str,
    path: &str,
) -> Verdict {
    let host = Host::parse(host).unwrap();
    let mut entries: Vec<_> = entries.iter().collect();
    type Keep<'a> = &'a dyn Fn(&ModelEntry) -> bool;
    let filters: [(Keep<'_>, DenyReason); 3] = [
        (
            &|entry| {
                HostPattern::parse_endpoint(&entry.host)
                    .unwrap()
                    .matches(&host)
            },
            DenyReason::HostNotListed,
        ),
        (&|entry| entry.port == port, DenyReason::PortNotListed),
        (
            &|entry| {
                Glob::new(entry.program, Dialect::Narrow(b'/'))
                    .unwrap()
                    .matches(program)
            },
            DenyReason::BinaryNotListed,
        ),
    ];
    for (keep, reason) in filters {
        entries.retain(|entry| keep(entry));
        if entries.is_empty() {
            return Verdict::Deny(reason);
        }
    }
    // Deny rules match in the wide dialect, where `*` crosses slashes, and allow rules in the
    // narrow.
    let matches = |rule: &ModelRule, dialect| {
        (rule.method == "*" || rule.method == method)
            && Glob::new(&rule.path, dialect).unwrap().matches(path)
    };
    if entries
        .iter()
        .flat_map(|entry| &entry.deny)
        .any(|rule| matches(rule, Dialect::Wide(b'/')))
    {
        Verdict::Deny(DenyReason::DenyRule)
    } else if entries
        .iter()
        .flat_map(|entry| &entry.allow)
        .any(|rule| matches(rule, Dialect::Narrow(b'/')))
    {
        Verdict::Allow
    } else {
        Verdict::Deny(DenyReason::NoRule)
    }
}

#[test]
fn a_policy_decides_as_a_linear_matcher_does() {
    let mut seen = Vec::new();
    for seed in 0..60 {
        let mut random = Random(seed);
        let rule = |random: &mut Random| ModelRule {
            method: random.pick(&["GET", "POST", "*"]),
            path: format!(
                "/{}",
                random.join(&["x", "y", "xy", "x", "*", "**", "x*", "{x,y}"], 0, 3, "/")
            ),
        };
        let mut entry = |_| ModelEntry {
            host: random_host_pattern(&mut random),
            port: random.pick(&[443, 8443]),
            program: random.pick(&["/**", "/bin/a", "/bin/b", "/bin/*"]),
            allow: (0..=random.below(5)).map(|_| rule(&mut random)).collect(),
            deny: (0..random.below(2)).map(|_| rule(&mut random)).collect(),
        };
        let entries: Vec<_> = (0..30).map(&mut entry).collect();
        let mut text = "version: 1\nnetwork_policies:\n".to_owned();
        for (
            n,
            ModelEntry {
                host,
                port,
                program,
                allow,
                deny,
            },
        ) in entries.iter().enumerate()
        {
            let to_yaml = |ModelRule { method, path }: &ModelRule| {
                format!("{{ method: '{method}', path: '{path}' }}")
            };
            let allow: Vec<_> = allow
                .iter()
                .map(|rule| format!("{{ allow: {} }}", to_yaml(rule)))
                .collect();
            let deny: Vec<_> = deny.iter().map(to_yaml).collect();
            text += &format!("  e{n}:\n    binaries: [{{ path: '{program}' }}]\n    endpoints:\n");
            text += &format!(
                "      - {{ host: '{host}', port: {port}, protocol: rest, enforcement: enforce, "
            );
            text += &format!(
                "rules: [{}], deny_rules: [{}] }}\n",
                allow.join(", "),
                deny.join(", ")
            );
        }
        let policy = parse(&text).unwrap();
        for _ in 0..100 {
            let host = random_host(&mut random);
            let port = random.pick(&[443, 8443]);
            let program = random.pick(&["/bin/a", "/bin/b", "/opt/c"]);
            let method = random.pick(&["GET", "POST"]);
            let path = format!("/{}", random.join(&["x", "y", "xy"], 0, 4, "/"));
            let to = format!("https://{host}:{port}{path}");
            let expected = linear_verdict(&entries, program, &host, port, method, &path);
            assert_eq!(
                verdict_for(&policy, program, method, &to),
                expected,
                "seed {seed}: {program} {method} {to}"
            );
            if !seen.contains(&expected) {
                seen.push(expected);
            }
        }
    }
    // The outcomes are `Allow` and the five reasons for a denial in `linear_verdict`.
    assert_eq!(seen.len(), 6, "some outcome never came up: {seen:?}");
}
