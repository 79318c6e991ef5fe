//! Rules on the messages of a WebSocket session.

use weir_l7::websocket::Text;
use weir_limits::Limits;

use super::{CURL, endpoint, file, grant, parse, rest, url};
use crate::Reason::{BinaryMessage, Content, DenyRule, NoOperationRule, NoRule, UnregisteredQuery};
use crate::Verdict::{Allow, Audit, Deny};
use crate::{MessageRules, Policy, Verdict};

const UPGRADE: &str = "{ allow: { method: GET, path: '/**' } }";

fn socket(fields: &str) -> Policy {
    parse(&endpoint(&format!("protocol: websocket, enforcement: enforce, {fields}"))).unwrap()
}

fn rules(policy: &Policy, to: &str) -> Option<MessageRules> {
    let (grant, target) = (grant(policy, to), url(to).target);
    assert_eq!(grant.request("GET", &target, true).verdict, Allow, "the upgrade to {to}");
    grant.message_rules(&target)
}

fn judge(policy: &Policy, to: &str, message: &str) -> Verdict {
    let limits = Limits::default();
    let text = Text::new(message.into(), &limits).unwrap();
    rules(policy, to).unwrap().text(&text, &limits).0
}

fn subscribe(document: &str) -> String {
    format!(r#"{{"id":"1","type":"subscribe","payload":{{"query":"{document}"}}}}"#)
}

#[test]
fn text_is_judged_with_the_path_and_query_of_the_upgrade() {
    for (access, expected) in [("read-only", Deny(NoRule)), ("read-write", Allow), ("full", Allow)] {
        assert_eq!(judge(&socket(&format!("access: {access}")), "/", "hi"), expected);
    }
    let policy = socket(&format!(
        "rules: [{UPGRADE}, {{ allow: {{ method: WEBSOCKET_TEXT, path: '/chat/**', query: {{ room: a }} }} }}], \
         deny_rules: [{{ method: WEBSOCKET_TEXT, path: /chat/admin }}]"
    ));
    for (to, expected) in
        [("/chat/x?room=a", Allow), ("/chat/x?room=b", Deny(NoRule)), ("/chat/x/../%61dmin?room=a", Deny(DenyRule))]
    {
        assert_eq!(judge(&policy, to, "hi"), expected, "{to}");
    }
    assert!(policy.warnings().is_empty() && rules(&policy, "/").unwrap().binary().is_none());
    let audited = parse(&endpoint("protocol: websocket, enforcement: audit, access: read-only")).unwrap();
    assert_eq!(judge(&audited, "/", "hi"), Audit(NoRule));
    assert!(rules(&rest("access: read-only"), "/").is_none());
}

#[test]
fn operation_rules_judge_each_graphql_message() {
    let policy = socket(&format!(
        "rules: [{UPGRADE}, {{ allow: {{ operation_type: subscription, fields: ['on*'] }} }}], \
         deny_rules: [{{ operation_type: '*', fields: [onSecret] }}]"
    ));
    for (message, expected) in [
        (subscribe("subscription { onPush }"), Allow),
        (subscribe("subscription { onPush }").replace("subscribe", "start"), Allow),
        (subscribe("mutation { onPush }"), Deny(NoOperationRule)),
        (subscribe("subscription { onPush: onSecret }"), Deny(DenyRule)),
        (r#"{"id":"1","type":"subscribe","payload":{"id":"stored"}}"#.into(), Deny(UnregisteredQuery)),
    ] {
        assert_eq!(judge(&policy, "/", &message), expected, "{message}");
    }
    for kind in ["connection_init", "connection_terminate", "ping", "pong", "complete", "stop"] {
        assert_eq!(judge(&policy, "/", &format!(r#"{{"type":"{kind}"}}"#)), Allow);
    }
    for unreadable in [
        "hi",
        "[]",
        r#"{"type":"next"}"#,
        r#"{"type":"ping","Type":"subscribe"}"#,
        r#"{"type":"subscribe","id":"1","payload":[]}"#,
        &subscribe("subscription { onPush }").replace(r#""1""#, "1"),
    ] {
        assert!(matches!(judge(&policy, "/", unreadable), Deny(Content(_))), "{unreadable}");
    }
    assert!(policy.warnings().is_empty());
    assert_eq!(rules(&policy, "/").unwrap().binary().unwrap().0, Deny(BinaryMessage));
}

#[test]
fn rules_on_text_and_on_operations_both_bind() {
    let no_mutations = "deny_rules: [{ operation_type: mutation }]";
    let (query, mutation, ping) = (subscribe("{ a }"), subscribe("mutation { a }"), r#"{"type":"ping"}"#.to_owned());
    let queries = format!("rules: [{UPGRADE}, {{ allow: {{ operation_type: query }} }}]");
    for (fields, expected) in [
        (format!("access: read-write, {no_mutations}"), [Allow, Deny(DenyRule), Allow]),
        (format!("access: read-only, {no_mutations}"), [Deny(NoRule), Deny(DenyRule), Deny(NoRule)]),
        (format!("{queries}, deny_rules: [{{ method: WEBSOCKET_TEXT }}]"), [Deny(DenyRule); 3]),
        (queries.replace("GET", "'*'"), [Allow, Deny(NoOperationRule), Allow]),
    ] {
        let verdicts = [&query, &mutation, &ping].map(|message| judge(&socket(&fields), "/", message));
        assert_eq!(verdicts, expected, "{fields}");
    }
    // A REST endpoint that allows every method does not open the socket beside it to every operation.
    let site = "host: a.test, port: 443, enforcement: enforce";
    let both =
        [format!("{site}, protocol: rest, access: full"), format!("{site}, protocol: websocket, path: /ws, {queries}")];
    assert_eq!(judge(&parse(&file(&[&both[0], &both[1]])).unwrap(), "/ws", &mutation), Deny(NoOperationRule));
}

#[test]
fn the_flag_allows_every_message_that_no_deny_rule_forbids() {
    for program in [CURL, "/bin/other"] {
        let beside = |denied: &str| {
            let fields =
                format!("protocol: websocket, enforcement: enforce, access: read-only, deny_rules: [{denied}]");
            let mut policy = parse(&endpoint(&fields).replace("\"/**\"", program)).unwrap();
            policy.allow("a.test".parse().unwrap());
            policy
        };
        let policy = beside("{ method: WEBSOCKET_TEXT, path: '/no/**' }");
        for (to, expected) in [("/yes", Allow), ("/no/x", Deny(DenyRule)), ("/no%2Fx", Deny(DenyRule))] {
            assert_eq!(judge(&policy, to, "hi"), expected, "{program} {to}");
        }
        let policy = beside("{ operation_type: mutation }");
        assert_eq!(judge(&policy, "/", &subscribe("{ a }")), Allow, "{program}");
        assert_eq!(judge(&policy, "/", &subscribe("mutation { a }")), Deny(DenyRule), "{program}");
    }
}
