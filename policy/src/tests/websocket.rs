//! These tests cover the rules on the messages of a WebSocket session.

use weir_l7::websocket::TextMessage;
use weir_limits::Limits;

use super::{
    CURL, UPGRADE, grant, parse, policy_with_endpoint, policy_with_endpoints, rest_policy, url,
};
use crate::DenyReason::{
    BinaryMessage, DenyRule, InvalidContent, NoOperationRule, NoRule, UnregisteredQuery,
};
use crate::Verdict::{Allow, Audit, Deny};
use crate::{MessageRules, Policy, Verdict};

const ALLOW_UPGRADE: &str = "{ allow: { method: GET, path: '/**' } }";

fn websocket_policy(fields: &str) -> Policy {
    parse(&policy_with_endpoint(&format!(
        "protocol: websocket, enforcement: enforce, {fields}"
    )))
    .unwrap()
}

/// Asserts that an upgrade to `to` is allowed, and returns the rules for its messages.
fn message_rules(policy: &Policy, to: &str) -> Option<MessageRules> {
    let grant = grant(policy, to);
    let target = url(to).target;
    assert_eq!(
        grant.evaluate_request("GET", &target, UPGRADE).verdict,
        Allow,
        "the upgrade to {to}"
    );
    grant.message_rules(&target)
}

fn text_verdict(policy: &Policy, to: &str, message: &str) -> Verdict {
    let limits = Limits::default();
    let text = TextMessage::new(message.into(), &limits).unwrap();
    let (verdict, _) = message_rules(policy, to)
        .unwrap()
        .evaluate_text(&text, &limits);
    verdict
}

/// Wraps a GraphQL document in a `subscribe` message of the graphql-ws protocol.
fn subscribe(document: &str) -> String {
    format!(r#"{{"id":"1","type":"subscribe","payload":{{"query":"{document}"}}}}"#)
}

#[test]
fn text_is_evaluated_with_the_path_and_query_of_the_upgrade() {
    // A text message is evaluated as a request with the method `WEBSOCKET_TEXT`. On a WebSocket
    // endpoint, `read-only` allows only the GET of the upgrade.
    for (access, expected) in [
        ("read-only", Deny(NoRule)),
        ("read-write", Allow),
        ("full", Allow),
    ] {
        assert_eq!(
            text_verdict(&websocket_policy(&format!("access: {access}")), "/", "hi"),
            expected
        );
    }
    let policy = websocket_policy(&format!(
        "rules: [{ALLOW_UPGRADE}, {{ allow: {{ method: WEBSOCKET_TEXT, path: '/chat/**', \
         query: {{ room: a }} }} }}], \
         deny_rules: [{{ method: WEBSOCKET_TEXT, path: /chat/admin }}]"
    ));
    for (to, expected) in [
        ("/chat/x?room=a", Allow),
        ("/chat/x?room=b", Deny(NoRule)),
        // A server may read this path as `/chat/admin`.
        ("/chat/x/../%61dmin?room=a", Deny(DenyRule)),
    ] {
        assert_eq!(text_verdict(&policy, to, "hi"), expected, "{to}");
    }
    // Without operation rules, binary messages are allowed, which `None` stands for.
    assert!(
        policy.warnings().is_empty()
            && message_rules(&policy, "/")
                .unwrap()
                .evaluate_binary()
                .is_none()
    );
    let audited = parse(&policy_with_endpoint(
        "protocol: websocket, enforcement: audit, access: read-only",
    ))
    .unwrap();
    assert_eq!(text_verdict(&audited, "/", "hi"), Audit(NoRule));
    // A REST endpoint has no rules on messages.
    assert!(message_rules(&rest_policy("access: read-only"), "/").is_none());
}

#[test]
fn operation_rules_apply_to_each_graphql_message() {
    let policy = websocket_policy(&format!(
        "rules: [{ALLOW_UPGRADE}, {{ allow: {{ operation_type: subscription, fields: ['on*'] }} }}], \
         deny_rules: [{{ operation_type: '*', fields: [onSecret] }}]"
    ));
    for (message, expected) in [
        (subscribe("subscription { onPush }"), Allow),
        // `start` is the older protocol's name for `subscribe`.
        (
            subscribe("subscription { onPush }").replace("subscribe", "start"),
            Allow,
        ),
        (subscribe("mutation { onPush }"), Deny(NoOperationRule)),
        // `onPush` is only an alias here, and the field is `onSecret`.
        (
            subscribe("subscription { onPush: onSecret }"),
            Deny(DenyRule),
        ),
        (
            r#"{"id":"1","type":"subscribe","payload":{"id":"stored"}}"#.into(),
            Deny(UnregisteredQuery),
        ),
    ] {
        assert_eq!(text_verdict(&policy, "/", &message), expected, "{message}");
    }
    // These messages only manage the session, and run no operation.
    for kind in [
        "connection_init",
        "connection_terminate",
        "ping",
        "pong",
        "complete",
        "stop",
    ] {
        assert_eq!(
            text_verdict(&policy, "/", &format!(r#"{{"type":"{kind}"}}"#)),
            Allow
        );
    }
    // A message must be an object with one unambiguous `type` that clients send, which `next` is
    // not. A `subscribe` also needs a string as its id, and an object as its payload.
    for unreadable in [
        "hi",
        "[]",
        r#"{"type":"next"}"#,
        r#"{"type":"ping","Type":"subscribe"}"#,
        r#"{"type":"subscribe","id":"1","payload":[]}"#,
        &subscribe("subscription { onPush }").replace(r#""1""#, "1"),
    ] {
        assert!(
            matches!(
                text_verdict(&policy, "/", unreadable),
                Deny(InvalidContent(_))
            ),
            "{unreadable}"
        );
    }
    assert!(policy.warnings().is_empty());
    // Many GraphQL servers read a binary message as text, which would bypass the operation rules.
    let (binary_verdict, _) = message_rules(&policy, "/")
        .unwrap()
        .evaluate_binary()
        .unwrap();
    assert_eq!(binary_verdict, Deny(BinaryMessage));
}

#[test]
fn text_rules_and_operation_rules_both_apply() {
    let no_mutations = "deny_rules: [{ operation_type: mutation }]";
    let query = subscribe("{ a }");
    let mutation = subscribe("mutation { a }");
    let ping = r#"{"type":"ping"}"#.to_owned();
    let queries = format!("rules: [{ALLOW_UPGRADE}, {{ allow: {{ operation_type: query }} }}]");
    for (fields, expected) in [
        // With only deny rules on operations, the rules on text decide what is allowed.
        // `read-write` allows text, and `read-only` does not.
        (
            format!("access: read-write, {no_mutations}"),
            [Allow, Deny(DenyRule), Allow],
        ),
        (
            format!("access: read-only, {no_mutations}"),
            [Deny(NoRule), Deny(DenyRule), Deny(NoRule)],
        ),
        // A deny rule on text wins over any operation rule.
        (
            format!("{queries}, deny_rules: [{{ method: WEBSOCKET_TEXT }}]"),
            [Deny(DenyRule); 3],
        ),
        // The method `*` allows text, but each operation still needs one of the operation rules.
        (
            queries.replace("GET", "'*'"),
            [Allow, Deny(NoOperationRule), Allow],
        ),
    ] {
        let verdicts = [&query, &mutation, &ping]
            .map(|message| text_verdict(&websocket_policy(&fields), "/", message));
        assert_eq!(verdicts, expected, "{fields}");
    }
    // A REST endpoint that allows every method does not open the socket beside it to every
    // operation.
    let common = "host: a.test, port: 443, enforcement: enforce";
    let both = [
        format!("{common}, protocol: rest, access: full"),
        format!("{common}, protocol: websocket, path: /ws, {queries}"),
    ];
    assert_eq!(
        text_verdict(
            &parse(&policy_with_endpoints(&[&both[0], &both[1]])).unwrap(),
            "/ws",
            &mutation
        ),
        Deny(NoOperationRule)
    );
}

#[test]
fn the_allow_flag_allows_every_message_that_no_deny_rule_matches() {
    // The messages always come from curl, so the endpoint is either its own or another program's.
    for program in [CURL, "/bin/other"] {
        let with_allow_flag = |denied: &str| {
            let fields = format!(
                "protocol: websocket, enforcement: enforce, access: read-only, deny_rules: [{denied}]"
            );
            let mut policy =
                parse(&policy_with_endpoint(&fields).replace("\"/**\"", program)).unwrap();
            policy.add_allow_flag("a.test".parse().unwrap());
            policy
        };
        let policy = with_allow_flag("{ method: WEBSOCKET_TEXT, path: '/no/**' }");
        for (to, expected) in [
            ("/yes", Allow),
            ("/no/x", Deny(DenyRule)),
            ("/no%2Fx", Deny(DenyRule)),
        ] {
            assert_eq!(text_verdict(&policy, to, "hi"), expected, "{program} {to}");
        }
        let policy = with_allow_flag("{ operation_type: mutation }");
        assert_eq!(
            text_verdict(&policy, "/", &subscribe("{ a }")),
            Allow,
            "{program}"
        );
        assert_eq!(
            text_verdict(&policy, "/", &subscribe("mutation { a }")),
            Deny(DenyRule),
            "{program}"
        );
    }
}
