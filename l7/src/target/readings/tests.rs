//! These tests check which readings a path has, and that their number is bounded. A reading is one
//! of the paths that a server may take the request's path for.

use bytes::Bytes;
use weir_limits::Limits;

use super::*;

fn target(text: &str) -> Target {
    Target::parse(Bytes::copy_from_slice(text.as_bytes()), &Limits::default()).unwrap()
}

fn allow_readings(text: &str) -> Result<Vec<String>, TargetError> {
    Ok(target(text)
        .readings()?
        .for_allow_rules()
        .map(str::to_owned)
        .collect())
}

#[test]
fn a_path_has_a_reading_for_each_server_behavior() {
    for (text, expected) in [
        // The first reading is the path as it arrives, spelled as rules spell it: escapes are in
        // upper case, and a byte that a path cannot hold, such as `[` or `\`, is escaped.
        ("/a/b%20c?x=%2B;y", &["/a/b%20c"][..]),
        ("/%c3%a9[]", &["/%C3%A9%5B%5D"]),
        // `%25` is never decoded, so a double escape adds no reading.
        ("/%252e%252F", &["/%252e%252F"]),
        ("/a%2Bb", &["/a%2Bb", "/a+b"]),
        // Servlet containers strip `;` parameters from each segment, and some routers end the path
        // at its first `;`.
        ("/report%3Bv2", &["/report%3Bv2", "/report;v2", "/report"]),
        ("/a;x/b", &["/a;x/b", "/a/b", "/a"]),
        (
            "/web/https://x.test",
            &["/web/https://x.test", "/web/https:/x.test"],
        ),
        ("/a\\b", &["/a%5Cb", "/a/b"]),
        ("/a%5Cb", &["/a%5Cb", "/a/b"]),
        ("/a/%2e%2e/b", &["/a/%2E%2E/b", "/a/../b", "/b"]),
        // For allow rules, `%2F` stays inside its segment.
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
        // The `..` removes `x` if the slashes are merged first, and otherwise the empty segment.
        ("/public/x//%2e%2e/admin", "/public/admin"),
        ("/public/x//%2e%2e/admin", "/public/x/admin"),
        ("/%61dmin%3Bx//y", "/admin/y"),
    ] {
        assert!(
            allow_readings(text).unwrap().contains(&hidden.to_owned()),
            "{text}"
        );
    }
    assert_eq!(allow_readings("/a\\..\\..\\b"), Err(TargetError::AboveRoot));
    // Allow rules never see `%2F` as a slash, so a path is rejected if decoding it could produce a
    // dot segment.
    for text in [
        "/a/b/x;%2F..%2F..%2Fc",
        "/a/b/x%3B%2F..;%2Fc",
        "/a/b/x%2F..%5Cc",
        "/a/b/x;%2F%2e%2e",
    ] {
        assert_eq!(
            allow_readings(text),
            Err(TargetError::DotBesideEncodedSlash),
            "{text}"
        );
    }
    // `all` adds the readings in which `%2F` is a slash, which deny rules are matched against.
    let encoded = target("/s/%2fkey");
    assert!(
        encoded
            .readings()
            .unwrap()
            .all()
            .eq(["/s/%2Fkey", "/s//key", "/s/key"])
    );
}

#[test]
fn only_literal_dot_segments_are_resolved_for_sending() {
    let sent = |text| {
        Ok(target(text)
            .without_dot_segments()?
            .map(|target| target.as_str().to_owned()))
    };
    assert_eq!(
        sent("/a//./b%3b;c/../%7e/.?x=/../"),
        Ok(Some("/a//%7e/?x=/../".to_owned()))
    );
    assert_eq!(sent("/a/.."), Ok(Some("/".to_owned())));
    // `None` means that the target is sent unchanged.
    assert_eq!(sent("/a/%2e%2e/..;/.b"), Ok(None));
    assert_eq!(sent("/a/../.."), Err(TargetError::AboveRoot));
}

#[test]
fn the_readings_of_a_path_are_bounded() {
    // This is `http.path_readings_bytes`, which counts every reading but the first.
    const MAX_TOTAL_BYTES: usize = 64 * 1024;

    // The path has several readings, and each `[` makes every one of them three bytes longer.
    let padded = |padding| target(&format!("/{}/%61//b;c/d;e", "[".repeat(padding)));
    let derived_lengths = |padding| {
        Ok(Vec::from_iter(
            padded(padding).readings()?.all().skip(1).map(str::len),
        ))
    };
    // A binary search finds the longest padding that is accepted.
    let max_padding =
        Vec::from_iter(0..4000).partition_point(|&padding| derived_lengths(padding).is_ok()) - 1;

    let lengths = derived_lengths(max_padding).unwrap();
    let total: usize = lengths.iter().sum();
    assert!(total <= MAX_TOTAL_BYTES, "{total}");
    assert!(
        total + "%5B".len() * lengths.len() > MAX_TOTAL_BYTES,
        "{total}"
    );
    assert_eq!(
        derived_lengths(max_padding + 1),
        Err(TargetError::TooManyReadings)
    );
}
