//! Fuzz checks for request targets, hosts and DNS messages. Each name has one canonical form, which
//! parses back to itself.

use std::net::Ipv4Addr;

use bytes::Bytes;
use hickory_proto::op::Message;
use weir_l7::dns::{DnsMessage, DnsReply};
use weir_l7::{Authority, Host, Target, Url};

use crate::support::{LIMITS, within};

/// Checks that a target's canonical path has no dot segments or empty segments, and is stable when
/// parsed again.
pub(crate) fn target(input: &[u8]) {
    let memory = 1024 + 16 * input.len();
    let url = || Url::parse(input, &LIMITS).ok().map(|url| url.target);
    let Some(target) = within(memory, || {
        Target::parse(Bytes::copy_from_slice(input), &LIMITS)
            .ok()
            .or_else(url)
    }) else {
        return;
    };
    assert!(
        !target
            .as_str()
            .bytes()
            .any(|byte| byte <= b' ' || byte == 0x7f),
        "it would not stay one word"
    );
    within(memory, || target.query_pairs().count());
    if let Ok(readings) = within(memory + (1 << 20), || target.readings()) {
        // Code that uses only the canonical path relies on the rules having evaluated that path.
        let canonical = target.canonical().unwrap();
        assert!(
            readings
                .for_allow_rules()
                .any(|path| path == canonical.as_str()),
            "{canonical:?}"
        );
    }
    if let Ok(evaluated) = within(memory, || target.canonical()) {
        let path = evaluated.as_str();
        assert!(
            !path.contains("//") && !path.split('/').any(|segment| matches!(segment, "." | "..")),
            "{path}"
        );
        let sent = target.with_path(path);
        assert_eq!((sent.path(), sent.query()), (path, target.query()));
        // Percent-encoding can make the target exceed the length limit.
        if let Ok(read) = Target::parse(Bytes::copy_from_slice(sent.as_str().as_bytes()), &LIMITS) {
            assert_eq!(
                read.canonical()
                    .map(|again| again.as_str().to_owned())
                    .as_deref(),
                Ok(path)
            );
        }
    }
}

/// Checks that a host and an authority parse back from their display form, and that no name is also
/// an IP address.
pub(crate) fn host(input: &[u8]) {
    let Ok(text) = str::from_utf8(input) else {
        return;
    };
    if let Ok(host) = within(1024 + 2 * input.len(), || Host::parse(text)) {
        assert_eq!(Host::parse(&host.to_string()).as_ref(), Ok(&host));
        assert_eq!(
            host.as_str().parse().ok(),
            host.ip(),
            "a name that is also an address"
        );
        assert!(
            host.as_str()
                .bytes()
                .all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'_' | b'.' | b':'))
        );
    }
    if let Ok(authority) = Authority::parse(text, Some(443)) {
        assert_eq!(
            Authority::parse(&authority.to_string(), None).as_ref(),
            Ok(&authority)
        );
        assert!(authority.matches_host_header(input, 443));
    }
}

/// Checks that a DNS answer fits a datagram, matches its query, and would not itself be answered.
pub(crate) fn dns(input: &[u8]) {
    let mut queried_name = None;
    let answer = within(256 * 1024, || match DnsMessage::parse(input, &LIMITS) {
        DnsMessage::Question(question) => {
            queried_name = Some(question.name.clone());
            question.encode_response(DnsReply::address(Ipv4Addr::LOCALHOST))
        }
        DnsMessage::Answered(answer) => Some(answer),
        DnsMessage::Ignored => None,
    });
    let Some(answer) = answer else { return };
    assert!(answer.len() <= 512 && answer[..2] == input[..2]);
    assert!(
        matches!(DnsMessage::parse(&answer, &LIMITS), DnsMessage::Ignored),
        "two servers could talk for ever"
    );
    let records = Message::from_vec(&answer).unwrap().answers;
    assert_eq!(
        records
            .first()
            .map(|record| Host::parse(&record.name.to_ascii()).unwrap()),
        queried_name
    );
}
