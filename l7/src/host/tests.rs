//! These tests check how hosts and authorities are normalized, and which ones are rejected.

use super::*;

#[test]
fn hosts_are_normalized() {
    for (text, normalized) in [
        ("API.Example.com.", "api.example.com"),
        ("_dmarc.a-b.test", "_dmarc.a-b.test"),
        ("1e100.net", "1e100.net"),
        ("192.0.2.1.", "192.0.2.1"),
        ("[2001:DB8:0::1]", "[2001:db8::1]"),
        ("::1", "[::1]"),
        ("[::ffff:192.0.2.1]", "192.0.2.1"),
    ] {
        assert_eq!(Host::parse(text).unwrap().to_string(), normalized);
    }
}

#[test]
fn hosts_that_resolvers_parse_differently_are_rejected() {
    for (text, error) in [
        ("", HostError::Empty),
        (".", HostError::Empty),
        ("a.test..", HostError::EmptyLabel),
        ("a..test", HostError::EmptyLabel),
        ("a b.test", HostError::Character),
        ("a\0.test", HostError::Character),
        ("bücher.test", HostError::Character),
        // `inet_aton` reads these as addresses, in hex, decimal or octal, while other resolvers
        // take them for names.
        ("0x7f.1", HostError::Numeric),
        ("2130706433", HostError::Numeric),
        ("0177.0.0.1", HostError::Numeric),
        ("1.2.3.0x4", HostError::Numeric),
        ("[fe80::1%eth0]", HostError::Ipv6),
        ("[192.0.2.1]", HostError::Ipv6),
    ] {
        assert_eq!(Host::parse(text), Err(error), "{text}");
    }
}

#[test]
fn names_are_bounded_as_in_dns() {
    let label = "a".repeat(63);
    // With its dots, this name has 253 bytes.
    let name = format!("{label}.{label}.{label}.{}", "a".repeat(61));
    assert!(Host::parse(&name).is_ok());
    assert_eq!(Host::parse(&format!("{name}a")), Err(HostError::TooLong));
    assert_eq!(
        Host::parse(&format!("{label}a.test")),
        Err(HostError::TooLong)
    );
}

#[test]
fn authorities_need_a_valid_port() {
    assert_eq!(
        Authority::parse("[::1]:8080", None).unwrap().to_string(),
        "[::1]:8080"
    );
    assert_eq!(Authority::parse("a.test", Some(443)).unwrap().port, 443);
    for (text, error) in [
        ("a.test", HostError::MissingPort),
        ("a.test:", HostError::Port),
        ("a.test:0", HostError::Port),
        ("a.test:+80", HostError::Port),
        ("a.test:65536", HostError::Port),
        ("me@a.test:80", HostError::UserInfo),
        // Without brackets, the last group of an IPv6 address could be a port.
        ("2001:db8::1", HostError::Ipv6),
        ("[::1]80", HostError::Ipv6),
    ] {
        assert_eq!(Authority::parse(text, None), Err(error), "{text}");
    }
}

#[test]
fn a_host_header_must_name_host_and_port() {
    let authority = Authority::parse("a.test:443", None).unwrap();
    // The second argument is the port that a header without one stands for.
    assert!(authority.matches_host_header(b"a.test", 443));
    assert!(authority.matches_host_header(b"A.Test.:443", 80));
    assert!(!authority.matches_host_header(b"a.test", 80));
    assert!(!authority.matches_host_header(b"b.test", 443));
    assert!(!authority.matches_host_header(b"x@a.test", 443));
    assert!(!authority.matches_host_header(b"", 443));
    assert!(
        Authority::parse("[::1]:80", None)
            .unwrap()
            .matches_host_header(b"[0:0::1]", 80)
    );
}
