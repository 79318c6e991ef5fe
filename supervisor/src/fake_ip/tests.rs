//! These tests check that a fake IP never leads to the wrong name, through evictions, restarts and
//! changes of range.

use std::collections::HashMap;

use weir_limits::egress::ALLOWED_NAMES;
use weir_limits::{Layer, Settings};

use super::*;

fn host(n: u32) -> Host {
    Host::parse(&format!("h{n}.test")).unwrap()
}

fn small_range() -> FakeIpRange {
    "10.9.0.0/16".parse().unwrap()
}

/// Returns a table that holds at most this many allowed names.
fn table(allowed_names: &str) -> FakeIpTable {
    let mut settings = Settings::default();
    settings
        .set(Layer::Operator, "dns.allowed_names", allowed_names)
        .unwrap();
    FakeIpTable::new(&Limits::new(&settings))
}

/// Assigns an address to the `n`th host, as a name that `pattern` allows.
fn allow(table: &FakeIpTable, n: u32, pattern: Option<&str>) -> Option<Ipv4Addr> {
    Some(
        table
            .assign_allowed(&host(n), &pattern.map(Arc::from), small_range())?
            .address,
    )
}

fn lookup(table: &FakeIpTable, address: impl Into<IpAddr>) -> FakeIpLookup {
    table.lookup(address.into(), small_range())
}

#[test]
fn a_full_table_evicts_from_the_largest_pattern() {
    // By default the table holds 8192 allowed names, and the names 0 to 8191 fill it exactly.
    let table = FakeIpTable::new(&Limits::default());
    // A name without a pattern is one that the policy lists exactly.
    let exact = allow(&table, 0, None).unwrap();
    let other = allow(&table, 1, Some("*.other")).unwrap();
    let flood: Vec<_> = (2..8192)
        .map(|n| allow(&table, n, Some("*.flood")).unwrap())
        .collect();
    assert_eq!(table.limits.reading(ALLOWED_NAMES).hits, 0);
    assert_eq!(lookup(&table, flood[0]), FakeIpLookup::Name(host(2)));

    // `*.flood` has the most names, so it loses its least recently used one. The lookup above
    // counted as a use of `flood[0]`. An address whose name has been evicted is `Stale`.
    assert!(allow(&table, 8192, Some("*.other")).is_some());
    assert_eq!(lookup(&table, flood[1]), FakeIpLookup::Stale);
    assert_eq!(
        lookup(&table, flood[0]),
        FakeIpLookup::Name(host(2)),
        "it has just been used"
    );
    assert!((9000..17_000).all(|n| allow(&table, n, Some("*.flood")).is_some()));
    assert_eq!(lookup(&table, exact), FakeIpLookup::Name(host(0)));
    assert_eq!(lookup(&table, other), FakeIpLookup::Name(host(1)));
    assert_eq!(table.limits.reading(ALLOWED_NAMES).peak, 8192);
}

#[test]
fn one_pattern_cannot_use_up_the_range() {
    let table = table("4");
    // Allowed names get the lower half of the /16, which has 32,767 addresses, and an evicted
    // name's address is not reused. A wildcard never takes more addresses than it leaves.
    let taken = (0..)
        .take_while(|n| allow(&table, *n, Some("*.flood")).is_some())
        .count();
    assert_eq!(
        taken, 16_383,
        "this is half of the addresses for allowed names"
    );
    assert!(allow(&table, 100_000, Some("*.other")).is_some());
    assert!(allow(&table, 100_001, None).is_some());
}

#[test]
fn a_denied_names_address_never_leads_to_another_host() {
    // By default the table remembers 1024 denied names.
    let table = FakeIpTable::new(&Limits::default());
    let deny = |n| table.assign_denied(&host(n), small_range()).unwrap();
    let first = deny(0);
    assert!((1..1024).all(|n| deny(n) != first));
    assert_eq!(lookup(&table, first), FakeIpLookup::Name(host(0)));
    assert_ne!(deny(1024), first);
    assert_eq!(lookup(&table, first), FakeIpLookup::Stale);

    // The addresses wrap around, so another name eventually gets the first one.
    // It is then `Ambiguous`: its name may explain a denial, but never opens a connection.
    let next_owner = (1025..).find(|n| deny(*n) == first).unwrap();
    assert_eq!(
        lookup(&table, first),
        FakeIpLookup::Ambiguous(host(next_owner))
    );
    assert_ne!(allow(&table, next_owner, None), Some(first));
}

#[test]
fn no_address_maps_to_two_names_across_evictions_restarts_and_range_changes() {
    let ranges: [FakeIpRange; 3] =
        ["10.8.0.0/15", "10.9.0.0/16", "10.8.0.0/16"].map(|range| range.parse().unwrap());
    let mut random = fastrand::Rng::with_seed(7);
    let mut current = table("8");
    let mut range = ranges[0];
    let mut first_owners = HashMap::new();

    // Each step restarts, changes the range, or assigns an address to a denied or an allowed name.
    for _ in 0..20_000 {
        let name = host(random.u32(..40));
        let address = match random.u32(..200) {
            0 => {
                let saved = current.snapshot();
                current = table("8");
                current.restore(saved.iter().map(String::as_str)).unwrap();
                None
            }
            1 => {
                range = ranges[random.usize(..3)];
                None
            }
            2..100 => current.assign_denied(&name, range),
            n => {
                let pattern = if n % 2 == 0 { Some("*.a".into()) } else { None };
                current
                    .assign_allowed(&name, &pattern, range)
                    .map(|assigned| assigned.address)
            }
        };
        if let Some(address) = address {
            let owner = first_owners.entry(address).or_insert_with(|| name.clone());
            match current.lookup(address.into(), range) {
                FakeIpLookup::Name(found) => {
                    assert_eq!(found, name);
                    assert_eq!(found, *owner);
                }
                other => assert_eq!(other, FakeIpLookup::Ambiguous(name)),
            }
        }
    }
    // An address that was once handed out must never be taken for a real (`Literal`) one, even if
    // it is outside the current range.
    assert!(
        first_owners
            .keys()
            .all(|address| current.lookup((*address).into(), range) != FakeIpLookup::Literal)
    );
}

#[tokio::test]
async fn a_journal_carries_addresses_over_restarts_and_a_torn_line_and_stays_small() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("names");
    let start = || -> io::Result<FakeIpTable> {
        let table = table("4");
        table.persist_to(&path, small_range())?;
        Ok(table)
    };

    // Each of three runs assigns 21 addresses, and leaves half a line at the end of the file.
    let mut assigned = Vec::new();
    for first in [0, 21, 42] {
        let table = start().unwrap();
        for n in first..first + 21 {
            let assign = || {
                table
                    .assign_allowed(&host(n), &Some("*.test".into()), small_range())
                    .unwrap()
            };
            assert!(assign().is_unsaved);
            table.save().await.unwrap();
            assert!(!assign().is_unsaved);
            assigned.push(assign().address);
        }
        let text = std::fs::read_to_string(&path).unwrap();
        // The file has at most a header, two `used` ranges, four names and four appended changes.
        assert!(text.lines().count() <= 11, "{text}");
        std::fs::write(&path, text + "name 10.9.0.200 half.of.a.na").unwrap();
    }

    // Only the last four of the 63 names, 59 to 62, are still in the table.
    let last = start().unwrap();
    for (n, address) in (0..).zip(assigned) {
        assert_eq!(
            lookup(&last, address),
            if n < 59 {
                FakeIpLookup::Stale
            } else {
                FakeIpLookup::Name(host(n))
            }
        );
    }

    // There is no version 3, and a name may appear only once. "Stand-in" is the stored format's
    // word for a fake IP.
    for (text, cause) in [
        ("weir stand-ins 3\n", "unknown"),
        ("weir stand-ins 1\na.test\na.test\n", "line 3"),
    ] {
        std::fs::write(&path, text).unwrap();
        assert!(start().err().unwrap().to_string().contains(cause));
    }
}

#[tokio::test]
async fn an_address_that_could_not_be_saved_is_saved_later() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("names");
    let table = table("4");
    table.persist_to(&path, small_range()).unwrap();

    // Appending to a missing file fails.
    std::fs::remove_file(&path).unwrap();
    let assign = || {
        table
            .assign_allowed(&host(0), &None, small_range())
            .unwrap()
    };
    assign();
    assert!(table.save().await.is_err());
    assert!(assign().is_unsaved);

    // The next save rewrites the whole file.
    table.save().await.unwrap();
    assert!(!assign().is_unsaved);
    assert!(std::fs::read_to_string(&path).unwrap().contains("h0.test"));
}

#[test]
fn version_1_keeps_its_addresses_in_a_journal_and_in_a_snapshot() {
    let journal = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&journal, "weir stand-ins 1\nh0.test\nh1.test\nhalf.of.a.na").unwrap();
    let tables = [table("8"), table("8"), table("8")];
    // The first table reads version 1 and rewrites the file, so the second reads version 2.
    tables[0].persist_to(journal.path(), small_range()).unwrap();
    tables[1].persist_to(journal.path(), small_range()).unwrap();
    tables[2]
        .restore(["h0.test", "h1.test"].into_iter())
        .unwrap();
    // Version 1 lists names whose addresses count up from 198.18.0.1, and it gave 198.19.0.0/16 to
    // denied names. Old names keep their addresses, and a new one gets the current range's first.
    for table in &tables {
        assert_eq!(lookup(table, [198, 18, 0, 2]), FakeIpLookup::Name(host(1)));
        assert_eq!(
            allow(table, 0, Some("*.test")),
            Some([198, 18, 0, 1].into())
        );
        assert_eq!(allow(table, 2, None), Some([10, 9, 0, 1].into()));
        assert_eq!(lookup(table, [198, 19, 0, 1]), FakeIpLookup::Stale);
    }
}
