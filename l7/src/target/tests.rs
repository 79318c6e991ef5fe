//! These tests check how request targets and URLs are parsed, and how paths are canonicalized.

use bytes::Bytes;
use weir_limits::Limits;

use super::*;
use crate::host::HostError;

fn parse(text: &str) -> Result<Target, TargetError> {
    Target::parse(Bytes::copy_from_slice(text.as_bytes()), &Limits::default())
}

#[test]
fn malformed_targets_are_rejected() {
    for (text, error) in [
        ("/a b", TargetError::Character),
        ("/a?\u{7f}", TargetError::Character),
        // UTF-8 is accepted only in the query, and even there a Unicode space such as U+00A0 is
        // not.
        ("/é", TargetError::Character),
        ("/a?é\u{a0}b", TargetError::Character),
        ("/a#b", TargetError::Fragment),
        ("a/b", TargetError::Relative),
        ("", TargetError::Relative),
    ] {
        assert_eq!(parse(text), Err(error), "{text}");
    }
}

#[test]
fn path_is_bounded_without_its_query() {
    // With its slash, this path has 4096 bytes, which is the default limit.
    let path = format!("/{}", "a".repeat(4095));
    assert_eq!(parse(&format!("{path}?q=1")).unwrap().path(), path);
    assert!(matches!(
        parse(&format!("{path}a")),
        Err(TargetError::TooLong(_))
    ));
}

#[test]
fn paths_are_canonicalized() {
    for (text, expected) in [
        ("/", Ok("/")),
        ("*", Ok("*")),
        ("/a/..data/b..c/", Ok("/a/..data/b..c/")),
        ("/a%20b", Ok("/a%20b")),
        ("//a///b", Ok("/a/b")),
        ("/a/./b/../c", Ok("/a/c")),
        ("/a/b/..", Ok("/a/")),
        ("/a/%2e%2E/b", Ok("/b")),
        // The `;` parameters of a segment are dropped first, which turns `..;x` into `..`.
        ("/a/..;x/b;v=1", Ok("/b")),
        // An escape is kept only where it is needed, in upper case, and is never decoded twice.
        ("/%61%c3%a9[]", Ok("/a%C3%A9%5B%5D")),
        ("/%252e%252F", Ok("/%252e%252F")),
        ("/a/../..", Err(TargetError::AboveRoot)),
        ("/a%2", Err(TargetError::Escape)),
        ("/a%+1", Err(TargetError::Escape)),
        ("/a;%00", Err(TargetError::EncodedControl)),
        ("/a%2fb", Ok("/a%2Fb")),
    ] {
        let target = parse(text).unwrap();
        let canonical = target.canonical();
        assert_eq!(
            canonical
                .as_ref()
                .map(CanonicalPath::as_str)
                .map_err(|error| *error),
            expected,
            "{text}"
        );
    }
}

#[test]
fn an_encoded_slash_is_kept_unless_a_dot_segment_touches_it() {
    assert_eq!(
        parse("/@scope%2fname")
            .unwrap()
            .canonical()
            .unwrap()
            .as_str(),
        "/@scope%2Fname"
    );
    for text in ["/a/..%2Fb", "/a%2F%2e%2e", "/a%2F.%2Fb"] {
        assert_eq!(
            parse(text).unwrap().canonical(),
            Err(TargetError::DotBesideEncodedSlash),
            "{text}"
        );
    }
}

#[test]
fn queries_decode_as_forms_and_survive_a_new_path() {
    let target = parse("/a?x=1+2&&%79=%C3%A9=&z").unwrap();
    let pairs: Vec<_> = target.query_pairs().map(Result::unwrap).collect();
    assert_eq!(
        pairs,
        [
            ("x".into(), "1 2".into()),
            ("y".into(), "é=".into()),
            ("z".into(), "".into())
        ]
    );
    assert_eq!(
        target.with_path("/b c?").as_str(),
        "/b%20c%3F?x=1+2&&%79=%C3%A9=&z"
    );
    assert_eq!(
        parse("/?q=é+").unwrap().query_pairs().next(),
        Some(Ok(("q".into(), "é ".into())))
    );
    for text in ["/?a=%ff", "/?a=100%"] {
        assert_eq!(
            parse(text).unwrap().query_pairs().next(),
            Some(Err(TargetError::Query))
        );
    }
}

#[test]
fn absolute_urls_are_parsed() {
    let parse = |text: &str| Url::parse(text.as_bytes(), &Limits::default());
    let url = parse("HTTPS://A.test?q").unwrap();
    assert_eq!(
        (
            url.tls,
            url.authority.to_string().as_str(),
            url.target.as_str()
        ),
        (true, "a.test:443", "/?q")
    );
    assert_eq!(parse("ws://a.test/x").unwrap().authority.port, 80);
    assert_eq!(parse("ftp://a.test/"), Err(UrlError::Scheme));
    // Parsers disagree on whether the host of these two URLs is a.test or b.test.
    assert_eq!(
        parse("http://a.test@b.test/"),
        Err(HostError::UserInfo.into())
    );
    assert_eq!(
        parse("http://a.test#@b.test/"),
        Err(TargetError::Fragment.into())
    );
}
