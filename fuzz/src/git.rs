//! These fuzz targets cover the two git formats that weir parses: the ref updates of a push, and
//! the configuration file.

use weir_git_guard::config::Config;
use weir_l7::git::{PushRequest, PushScanner};

use crate::{LIMITS, splits, within};

/// The largest pkt-line that git's protocol allows.
const MAX_PACKET_BYTES: usize = 65520;

/// Checks that a push parses the same wherever reads divide it, and that the parser sees the refs
/// that git would.
pub(crate) fn push(input: &[u8]) {
    let whole = within(0, || PushRequest::parse(input, &LIMITS));
    for ends in splits(input) {
        let mut scanner = PushScanner::default();
        let enough = ends
            .into_iter()
            .find(|&end| scanner.is_complete(&input[..end], &LIMITS) != Ok(false));
        let parsed = PushRequest::parse(&input[..enough.unwrap_or(input.len())], &LIMITS);
        assert_eq!(parsed, whole);
    }
    let Ok(push) = whole else { return };

    // This reads the input as receive-pack does: any packet before the flush that is not `shallow`
    // names a ref.
    let mut rest = input;
    let mut names = Vec::new();
    while let Some(length @ 1..) = rest
        .get(..4)
        .map(|digits| usize::from_str_radix(str::from_utf8(digits).unwrap(), 16).unwrap())
    {
        let line = rest[4..length]
            .split(|byte| b"\0\n".contains(byte))
            .next()
            .unwrap();
        names.extend(line.split(|byte| *byte == b' ').nth(2));
        rest = &rest[length..];
    }
    assert_eq!(
        push.commands()
            .map(|command| command.name.as_bytes())
            .collect::<Vec<_>>(),
        names
    );
    assert!(
        push.rejection_report(|_| "no".into())
            .into_iter()
            .flatten()
            .all(|piece| piece.len() <= MAX_PACKET_BYTES)
    );
}

/// Splits the input at a NUL into two configuration files, applies the second's settings to the
/// first, and checks that they read back.
pub(crate) fn config(input: &[u8]) {
    let mut files = input.split(|byte| *byte == 0).filter_map(Config::parse);
    let Some(file) = files.next() else { return };
    let mut changes = files
        .next()
        .map(|other| other.settings())
        .unwrap_or_default();
    changes
        .values_mut()
        .filter(|values| values[0].is_none())
        .for_each(Vec::clear);
    let mut expected = file.settings();
    expected.extend(changes.clone());
    expected.retain(|_, values| !values.is_empty());
    assert_eq!(
        Config::parse(&file.with_changes(&changes))
            .unwrap()
            .settings(),
        expected
    );
}
