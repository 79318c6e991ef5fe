//! These tests check which upgrade requests and responses are accepted, and how their extensions
//! are changed.

use super::*;

/// Builds header fields, with `Sec-WebSocket-` put before each name.
fn fields(pairs: &[(&str, &str)]) -> Fields {
    let mut fields = Fields::default();
    for (name, value) in pairs {
        fields
            .append(&format!("Sec-WebSocket-{name}"), value.as_bytes())
            .unwrap();
    }
    fields
}

// The key and its answer are the example in RFC 6455, section 1.3.
const NONCE: (&str, &str) = ("Key", "dGhlIHNhbXBsZSBub25jZQ==");
const VERSION: (&str, &str) = ("Version", "13");
const ACCEPT: (&str, &str) = ("Accept", "s3pPLMBiTxaQ9kYGzzhZRbK+xOo=");
const DEFAULT_OFFER: &str = "permessage-deflate; client_max_window_bits";
const NO_TAKEOVER_OFFER: &str = "permessage-deflate; client_no_context_takeover";

#[test]
fn only_inspectable_extension_offers_are_forwarded() {
    // The relay can decode only permessage-deflate with the parameters of RFC 7692. Every other
    // offer is removed, including the `x-first` that each request starts with.
    let windows = "permessage-deflate;server_max_window_bits=9 ;client_max_window_bits=\"10\"";
    for (offered, sent) in [
        (DEFAULT_OFFER, Some(DEFAULT_OFFER)),
        (windows, Some(windows)),
        ("permessage-deflate; x-unknown", None),
        ("x-other; client_no_context_takeover", None),
        (
            &format!("x-other, {DEFAULT_OFFER}, {NO_TAKEOVER_OFFER}"),
            Some(&format!("{DEFAULT_OFFER}, {NO_TAKEOVER_OFFER}")),
        ),
    ] {
        let mut request = fields(&[
            NONCE,
            VERSION,
            ("Extensions", "x-first"),
            ("Extensions", offered),
        ]);
        UpgradeOffer::from_request(&mut request).unwrap();
        assert!(
            request
                .get_all("sec-websocket-extensions")
                .eq(sent.map(str::as_bytes)),
            "{offered}"
        );
    }
    // A request needs exactly one key of 16 bytes, and version 13.
    for bad in [
        &[VERSION][..],
        &[NONCE, ("Version", "8")],
        &[NONCE, NONCE, VERSION],
        &[("Key", "short=="), VERSION],
    ] {
        assert_eq!(
            UpgradeOffer::from_request(&mut fields(bad)).err(),
            Some(HandshakeError::Request)
        );
    }
}

#[test]
fn the_101_must_answer_what_was_offered() {
    use HandshakeError::*;
    let check = |offered, response: &[(&str, &str)]| {
        let mut request = fields(&[
            NONCE,
            VERSION,
            ("Protocol", "a, b"),
            ("Extensions", offered),
        ]);
        UpgradeOffer::from_request(&mut request)
            .unwrap()
            .check_response(&request, &mut fields(response))
    };
    // An accepted response yields whether permessage-deflate was negotiated.
    for (response, expected) in [
        (&[ACCEPT, ("Protocol", "b")][..], Ok(false)),
        (&[ACCEPT, ("Extensions", NO_TAKEOVER_OFFER)], Ok(true)),
        (
            &[
                ACCEPT,
                (
                    "Extensions",
                    &format!("{NO_TAKEOVER_OFFER}; server_max_window_bits=12"),
                ),
            ],
            Ok(true),
        ),
        (&[], Err(AcceptKey)),
        (&[("Accept", "dGhlIHNhbXBsZSBub25jZQ==")], Err(AcceptKey)),
        (&[ACCEPT, ("Protocol", "c")], Err(Subprotocol)),
        // The server must select one of the subprotocols, and not repeat the list.
        (&[ACCEPT, ("Protocol", "a, b")], Err(Subprotocol)),
        (
            &[ACCEPT, ("Extensions", "permessage-deflate; x-unknown")],
            Err(Extension),
        ),
        (
            &[
                ACCEPT,
                ("Extensions", NO_TAKEOVER_OFFER),
                ("Extensions", "x-other"),
            ],
            Err(Extension),
        ),
    ] {
        assert_eq!(check(NO_TAKEOVER_OFFER, response), expected, "{response:?}");
    }
    // The relay removed the only offer, so the server may not accept any extension.
    assert_eq!(
        check("x-other", &[ACCEPT, ("Extensions", NO_TAKEOVER_OFFER)]),
        Err(Extension)
    );
}

#[test]
fn a_client_is_always_asked_to_compress_each_message_alone() {
    // `client_no_context_takeover` is added to a response that lacks it, so that the relay need not
    // keep a compression window between messages.
    let small_window = "permessage-deflate; client_max_window_bits=12";
    for (agreed, forwarded) in [
        (NO_TAKEOVER_OFFER, NO_TAKEOVER_OFFER),
        (
            small_window,
            &format!("{small_window}; client_no_context_takeover"),
        ),
    ] {
        let mut request = fields(&[NONCE, VERSION, ("Extensions", DEFAULT_OFFER)]);
        let mut response = fields(&[ACCEPT, ("Extensions", agreed)]);
        assert_eq!(
            UpgradeOffer::from_request(&mut request)
                .unwrap()
                .check_response(&request, &mut response),
            Ok(true)
        );
        assert_eq!(
            response.get("sec-websocket-extensions"),
            Some(forwarded.as_bytes())
        );
    }
}
