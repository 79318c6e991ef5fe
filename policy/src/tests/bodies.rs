//! Decisions that need the body.

use serde_json::{Value, json};
use weir_l7::ContentError;
use weir_l7::http::{Fields, Framing, Method, Request};
use weir_limits::Limits;

use super::{CURL, decide, endpoint, file, grant, parse, url};
use crate::Policy;
use crate::Reason::{Content, DenyRule, NoMethodRule, NoOperationRule, NoToolRule, Revision, UnregisteredQuery};
use crate::Verdict::{self, Allow, Audit, Deny};

const SEARCH: &str = "{ allow: { method: tools/call, tool: search } }";

fn enforcing(protocol: &str, fields: &str) -> Policy {
    parse(&endpoint(&format!("protocol: {protocol}, enforcement: enforce, {fields}"))).unwrap()
}

fn send(policy: &Policy, (method, to): (&str, &str), headers: &[(&str, &str)], body: &str) -> Verdict {
    let mut fields = Fields::default();
    headers.iter().for_each(|(name, value)| fields.append(name, value.as_bytes()).unwrap());
    let request = Request::new(Method::parse(method).unwrap(), url(to).target, fields, Framing::Chunked);
    let head = decide(policy, method, to);
    let judge = |inspection| grant(policy, to).body(&inspection, &request, body.as_bytes(), &Limits::default()).verdict;
    head.inspection.map_or(head.verdict, judge)
}

fn post(policy: &Policy, body: &Value) -> Verdict {
    send(policy, ("POST", "/rpc"), &[], &body.to_string())
}

fn call(method: &str) -> Value {
    json!({ "jsonrpc": "2.0", "id": 1, "method": method })
}

/// Without an id, which must make no difference.
fn tool(name: &str, arguments: Value) -> Value {
    json!({ "jsonrpc": "2.0", "method": "tools/call", "params": { "name": name, "arguments": arguments } })
}

#[test]
fn naming_only_tools_lets_a_client_connect() {
    let tools = enforcing("mcp", &format!("rules: [{SEARCH}], deny_rules: [{{ method: ping }}]"));
    let spelt_out = enforcing("mcp", &format!("rules: [{SEARCH}, {{ allow: {{ method: initialize }} }}]"));
    for (method, verdicts) in [
        ("initialize", [Allow, Allow]),
        ("server/discover", [Allow, Allow]),
        ("tools/list", [Allow, Deny(NoMethodRule)]),
        ("ping", [Deny(DenyRule), Deny(NoMethodRule)]),
        ("resources/list", [Deny(NoMethodRule); 2]),
    ] {
        assert_eq!([&tools, &spelt_out].map(|policy| post(policy, &call(method))), verdicts, "{method}");
    }
    assert_eq!(send(&tools, ("DELETE", "/"), &[("Mcp-Session-Id", "1")], ""), Allow);
    for method in ["DELETE", "GET", "PUT"] {
        assert!(matches!(send(&tools, (method, "/"), &[], ""), Deny(Content(ContentError::Method(_)))), "{method}");
    }
}

#[test]
fn responses_pass_in_mcp_and_not_in_json_rpc() {
    let response = json!({ "jsonrpc": "2.0", "id": 1, "result": {} });
    assert_eq!(post(&enforcing("mcp", &format!("rules: [{SEARCH}]")), &response), Allow);
    let plain = enforcing("json-rpc", "rules: [{ allow: { method: a } }]");
    assert!(matches!(post(&plain, &response), Deny(Content(_))));
    assert_eq!(post(&plain, &call("initialize")), Deny(NoMethodRule));
}

#[test]
fn allowing_all_methods_does_not_widen_tool_rules() {
    let all = "mcp: { allow_all_known_mcp_methods: true }";
    assert_eq!(post(&enforcing("mcp", all), &tool("wipe", json!({}))), Allow);
    let policy = enforcing("mcp", &format!("{all}, rules: [{SEARCH}]"));
    assert_eq!((post(&policy, &call("x/y")), post(&policy, &tool("wipe", json!({})))), (Allow, Deny(NoToolRule)));
}

#[test]
fn an_argument_in_doubt_is_never_allowed_and_always_denied() {
    let policy = enforcing(
        "mcp",
        "rules: [{ allow: { method: tools/call, tool: open, arguments: { repo.name: 'acme/*' } } },
                 { allow: { method: tools/call, tool: 'read*' } }],
         deny_rules: [{ method: tools/call, tool: read, arguments: { path: '/etc/*' } },
                      { method: tools/call, tool: read_all }]",
    );
    for (name, arguments, verdict) in [
        ("open", json!({ "repo": { "name": "acme/a.b" } }), Allow),
        ("open", json!({ "repo": { "name": "acme/a/b" } }), Deny(NoToolRule)),
        ("open", json!({ "repo": { "name": ["acme/a"] } }), Deny(NoToolRule)),
        ("open", json!({ "repo": { "name": "acme/a", "Name": "b" } }), Deny(NoToolRule)),
        ("open", json!({ "repo": { "name": "acme/.." } }), Deny(NoToolRule)),
        ("open", json!({ "repo": { "name": "acme/a..b" } }), Allow),
        ("read", json!({ "path": "/tmp/../etc/passwd" }), Deny(DenyRule)),
        ("open", json!({}), Deny(NoToolRule)),
        ("read", json!({ "path": "/tmp/a" }), Allow),
        ("read", json!({ "path": "/etc/a/b" }), Deny(DenyRule)),
        ("read", json!({ "path": ["/tmp/a"] }), Deny(DenyRule)),
        ("read", Value::Null, Deny(DenyRule)),
    ] {
        assert_eq!(post(&policy, &tool(name, arguments.clone())), verdict, "{name} {arguments}");
    }
    let inspection = decide(&policy, "POST", "/").inspection.unwrap();
    let offered =
        ["open", "read", "read_all", "read it", "wipe"].map(|name| grant(&policy, "/").offers(&inspection, name));
    assert_eq!(offered, [true, true, false, false, false]);
}

#[test]
fn a_request_must_be_of_a_listed_revision() {
    let policy = enforcing("mcp", &format!("mcp: {{ versions: ['2025-06-18'] }}, rules: [{SEARCH}]"));
    let list = call("tools/list").to_string();
    let declaring = |date| send(&policy, ("POST", "/"), &[("MCP-Protocol-Version", date)], &list);
    assert_eq!((declaring("2025-06-18"), declaring("2026-07-28")), (Allow, Deny(Revision)));
    assert_eq!((post(&policy, &call("initialize")), post(&policy, &call("tools/list"))), (Allow, Deny(Revision)));
}

#[test]
fn audit_mode_forgives_a_call_but_not_a_body_in_doubt() {
    let policy = parse(&endpoint(&format!("protocol: mcp, enforcement: audit, rules: [{SEARCH}]"))).unwrap();
    assert_eq!(post(&policy, &json!([call("ping"), tool("wipe", json!({}))])), Audit(NoToolRule));
    assert_eq!(send(&policy, ("POST", "/"), &[], "{"), Deny(Content(ContentError::Json)));
}

#[test]
fn a_rest_endpoint_can_deny_a_call_but_not_allow_it() {
    let at = "host: a.test, port: 443, enforcement: enforce";
    let rest = format!("{at}, protocol: rest, access: full, deny_rules: [{{ path: /rpc/old }}]");
    let policy = parse(&file(&[&rest, &format!("{at}, path: /rpc/**, protocol: mcp, rules: [{SEARCH}]")])).unwrap();
    let to = |path, name| send(&policy, ("POST", path), &[], &tool(name, json!({})).to_string());
    assert_eq!((to("/x/../rpc", "wipe"), to("/other", "wipe")), (Deny(NoToolRule), Allow));
    assert_eq!((to("/rpc/new", "search"), to("/rpc/old", "search")), (Allow, Deny(DenyRule)));
}

#[test]
fn every_graphql_endpoint_must_allow_the_operation() {
    let at = "host: a.test, port: 443, enforcement: enforce, protocol: graphql";
    let policy = parse(&file(&[&format!("{at}, access: full"), &format!("{at}, access: read-only")])).unwrap();
    assert_eq!(post(&policy, &json!({ "query": "{ a }" })), Allow);
    assert_eq!(post(&policy, &json!({ "query": "mutation { a }" })), Deny(NoOperationRule));
}

#[test]
fn a_persisted_query_is_judged_by_its_entry() {
    let fields = "access: read-only, deny_rules: [{ operation_type: '*', fields: [secrets] }],
        graphql_persisted_queries: { a: { operation_type: query, fields: [viewer] }, b: { operation_type: query },
                                     c: { operation_type: mutation, fields: [wipe] } }";
    let policy = enforcing("graphql", &format!("persisted_queries: allow_registered, {fields}"));
    let verdicts = ["a", "b", "c", "d"].map(|id| post(&policy, &json!({ "id": id })));
    assert_eq!(verdicts, [Allow, Deny(DenyRule), Deny(NoOperationRule), Deny(UnregisteredQuery)]);
    assert_eq!(post(&enforcing("graphql", fields), &json!({ "id": "a" })), Deny(UnregisteredQuery));
}

#[test]
fn deny_rules_on_bodies_win_over_the_flag_whichever_program_calls() {
    for program in [CURL, "/bin/other"] {
        let beside_flag = |fields: &str| {
            let text = endpoint(&format!("path: /rpc, enforcement: enforce, {fields}"));
            let mut policy = parse(&text.replace("\"/**\"", program)).unwrap();
            policy.allow("a.test".parse().unwrap());
            policy
        };
        let tools = format!("protocol: mcp, rules: [{SEARCH}]");
        assert_eq!(send(&beside_flag(&tools), ("PUT", "/rpc"), &[], "anything"), Allow);

        let policy = beside_flag(&format!("{tools}, deny_rules: [{{ method: tools/call, tool: wipe }}]"));
        assert_eq!(["other", "wipe"].map(|name| post(&policy, &tool(name, json!({})))), [Allow, Deny(DenyRule)]);
        assert_eq!(send(&policy, ("POST", "/%2Frpc"), &[], &tool("wipe", json!({})).to_string()), Deny(DenyRule));
        assert_eq!(send(&policy, ("POST", "/rpc"), &[], "anything"), Deny(Content(ContentError::Json)));
        assert_eq!(
            (send(&policy, ("POST", "/x"), &[], "anything"), send(&policy, ("GET", "/rpc"), &[], "")),
            (Allow, Allow)
        );

        let policy =
            beside_flag("protocol: graphql, access: read-only, deny_rules: [{ operation_type: subscription }]");
        let bodies =
            [json!({ "query": "mutation { a }" }), json!({ "query": "subscription { a }" }), json!({ "id": "x" })];
        assert_eq!(bodies.map(|body| post(&policy, &body)), [Allow, Deny(DenyRule), Deny(DenyRule)]);
    }
}
