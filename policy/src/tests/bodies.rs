//! These tests cover the rules on JSON-RPC, MCP and GraphQL bodies.

use serde_json::{Value, json};
use weir_l7::ContentError;
use weir_l7::http::{Fields, Framing, Method, Request};
use weir_limits::Limits;

use super::{CURL, decide, grant, parse, policy_with_endpoint, policy_with_endpoints, url};
use crate::DenyReason::{
    DenyRule, InvalidContent, NoMethodRule, NoOperationRule, NoToolRule, RevisionNotListed,
    UnregisteredQuery,
};
use crate::Policy;
use crate::Verdict::{self, Allow, Audit, Deny};

const ALLOW_SEARCH: &str = "{ allow: { method: tools/call, tool: search } }";

fn enforcing_policy(protocol: &str, fields: &str) -> Policy {
    parse(&policy_with_endpoint(&format!(
        "protocol: {protocol}, enforcement: enforce, {fields}"
    )))
    .unwrap()
}

/// Evaluates the head of a request, and then its body if the policy inspects it.
fn send(policy: &Policy, method: &str, to: &str, headers: &[(&str, &str)], body: &str) -> Verdict {
    let mut fields = Fields::default();
    for (name, value) in headers {
        fields.append(name, value.as_bytes()).unwrap();
    }
    let request = Request::new(
        Method::parse(method).unwrap(),
        url(to).target,
        fields,
        Framing::Chunked,
    );
    let head = decide(policy, method, to);
    let evaluate = |inspection| {
        grant(policy, to)
            .evaluate_body(&inspection, &request, body.as_bytes(), &Limits::default())
            .verdict
    };
    head.inspection.map_or(head.verdict, evaluate)
}

fn post(policy: &Policy, body: &Value) -> Verdict {
    send(policy, "POST", "/rpc", &[], &body.to_string())
}

fn rpc_call(method: &str) -> Value {
    json!({ "jsonrpc": "2.0", "id": 1, "method": method })
}

/// Returns a `tools/call` without an id, whose absence must not affect the decision.
fn tool_call(name: &str, arguments: Value) -> Value {
    json!({ "jsonrpc": "2.0", "method": "tools/call", "params": { "name": name, "arguments": arguments } })
}

#[test]
fn naming_only_tools_lets_a_client_connect() {
    let tools = enforcing_policy(
        "mcp",
        &format!("rules: [{ALLOW_SEARCH}], deny_rules: [{{ method: ping }}]"),
    );
    let explicit = enforcing_policy(
        "mcp",
        &format!("rules: [{ALLOW_SEARCH}, {{ allow: {{ method: initialize }} }}]"),
    );
    // MCP's handshake never needs a rule. `ping` needs none either, nor does `tools/list` beside a
    // rule on a tool, unless the policy lists `initialize`. Its author is then taken to have listed
    // every method that they want.
    for (method, verdicts) in [
        ("initialize", [Allow, Allow]),
        ("server/discover", [Allow, Allow]),
        ("tools/list", [Allow, Deny(NoMethodRule)]),
        ("ping", [Deny(DenyRule), Deny(NoMethodRule)]),
        ("resources/list", [Deny(NoMethodRule); 2]),
    ] {
        assert_eq!(
            [&tools, &explicit].map(|policy| post(policy, &rpc_call(method))),
            verdicts,
            "{method}"
        );
    }
    // A request without a body is MCP only as a DELETE that names a session, or as a GET that
    // accepts an event stream.
    assert_eq!(
        send(&tools, "DELETE", "/", &[("Mcp-Session-Id", "1")], ""),
        Allow
    );
    for method in ["DELETE", "GET", "PUT"] {
        assert!(
            matches!(
                send(&tools, method, "/", &[], ""),
                Deny(InvalidContent(ContentError::Method(_)))
            ),
            "{method}"
        );
    }
}

#[test]
fn responses_pass_in_mcp_and_not_in_json_rpc() {
    // An MCP server sends requests of its own, which the client answers with a POST.
    let response = json!({ "jsonrpc": "2.0", "id": 1, "result": {} });
    assert_eq!(
        post(
            &enforcing_policy("mcp", &format!("rules: [{ALLOW_SEARCH}]")),
            &response
        ),
        Allow
    );
    let plain = enforcing_policy("json-rpc", "rules: [{ allow: { method: a } }]");
    assert!(matches!(post(&plain, &response), Deny(InvalidContent(_))));
    assert_eq!(post(&plain, &rpc_call("initialize")), Deny(NoMethodRule));
}

#[test]
fn allowing_all_methods_does_not_widen_tool_rules() {
    let all = "mcp: { allow_all_known_mcp_methods: true }";
    // The setting covers `tools/call` only as long as no rule names a tool.
    assert_eq!(
        post(&enforcing_policy("mcp", all), &tool_call("wipe", json!({}))),
        Allow
    );
    let policy = enforcing_policy("mcp", &format!("{all}, rules: [{ALLOW_SEARCH}]"));
    assert_eq!(
        (
            post(&policy, &rpc_call("x/y")),
            post(&policy, &tool_call("wipe", json!({})))
        ),
        (Allow, Deny(NoToolRule))
    );
}

#[test]
fn an_ambiguous_argument_matches_deny_rules_and_no_allow_rule() {
    let policy = enforcing_policy(
        "mcp",
        "rules: [{ allow: { method: tools/call, tool: open, arguments: { repo.name: 'acme/*' } } },
                 { allow: { method: tools/call, tool: 'read*' } }],
         deny_rules: [{ method: tools/call, tool: read, arguments: { path: '/etc/*' } },
                      { method: tools/call, tool: read_all }]",
    );
    // An argument is ambiguous if it is missing, is a list, has a key that differs only in case, or
    // has a `..` segment where the pattern names a directory. `*` stops at `/` in an allow rule,
    // and crosses it in a deny rule.
    for (name, arguments, verdict) in [
        ("open", json!({ "repo": { "name": "acme/a.b" } }), Allow),
        (
            "open",
            json!({ "repo": { "name": "acme/a/b" } }),
            Deny(NoToolRule),
        ),
        (
            "open",
            json!({ "repo": { "name": ["acme/a"] } }),
            Deny(NoToolRule),
        ),
        (
            "open",
            json!({ "repo": { "name": "acme/a", "Name": "b" } }),
            Deny(NoToolRule),
        ),
        (
            "open",
            json!({ "repo": { "name": "acme/.." } }),
            Deny(NoToolRule),
        ),
        ("open", json!({ "repo": { "name": "acme/a..b" } }), Allow),
        (
            "read",
            json!({ "path": "/tmp/../etc/passwd" }),
            Deny(DenyRule),
        ),
        ("open", json!({}), Deny(NoToolRule)),
        ("read", json!({ "path": "/tmp/a" }), Allow),
        ("read", json!({ "path": "/etc/a/b" }), Deny(DenyRule)),
        ("read", json!({ "path": ["/tmp/a"] }), Deny(DenyRule)),
        ("read", Value::Null, Deny(DenyRule)),
    ] {
        assert_eq!(
            post(&policy, &tool_call(name, arguments.clone())),
            verdict,
            "{name} {arguments}"
        );
    }
    // A tool is offered if some arguments would be allowed, as they would for `open` and `read`.
    // `read_all` is always denied, `read it` is not a valid name, and no rule allows `wipe`.
    let inspection = decide(&policy, "POST", "/").inspection.unwrap();
    let offered = ["open", "read", "read_all", "read it", "wipe"]
        .map(|name| grant(&policy, "/").may_call_tool(&inspection, name));
    assert_eq!(offered, [true, true, false, false, false]);
}

#[test]
fn a_request_must_be_of_a_listed_revision() {
    let policy = enforcing_policy(
        "mcp",
        &format!("mcp: {{ versions: ['2025-06-18'] }}, rules: [{ALLOW_SEARCH}]"),
    );
    let list = rpc_call("tools/list").to_string();
    let with_version = |date| {
        send(
            &policy,
            "POST",
            "/",
            &[("MCP-Protocol-Version", date)],
            &list,
        )
    };
    assert_eq!(
        (with_version("2025-06-18"), with_version("2026-07-28")),
        (Allow, Deny(RevisionNotListed))
    );
    // Neither call declares a revision. `initialize` is exempt, because it only proposes one, and
    // any other such call counts as older than 2025-06-18.
    assert_eq!(
        (
            post(&policy, &rpc_call("initialize")),
            post(&policy, &rpc_call("tools/list"))
        ),
        (Allow, Deny(RevisionNotListed))
    );
}

#[test]
fn audit_mode_lets_a_violation_through_but_not_a_malformed_body() {
    let policy = parse(&policy_with_endpoint(&format!(
        "protocol: mcp, enforcement: audit, rules: [{ALLOW_SEARCH}]"
    )))
    .unwrap();
    assert_eq!(
        post(
            &policy,
            &json!([rpc_call("ping"), tool_call("wipe", json!({}))])
        ),
        Audit(NoToolRule)
    );
    assert_eq!(
        send(&policy, "POST", "/", &[], "{"),
        Deny(InvalidContent(ContentError::Json))
    );
}

#[test]
fn a_rest_endpoint_can_deny_a_call_but_not_allow_it() {
    let common = "host: a.test, port: 443, enforcement: enforce";
    let rest =
        format!("{common}, protocol: rest, access: full, deny_rules: [{{ path: /rpc/old }}]");
    let policy = parse(&policy_with_endpoints(&[
        &rest,
        &format!("{common}, path: /rpc/**, protocol: mcp, rules: [{ALLOW_SEARCH}]"),
    ]))
    .unwrap();
    let call_at = |path, name| {
        send(
            &policy,
            "POST",
            path,
            &[],
            &tool_call(name, json!({})).to_string(),
        )
    };
    // `/x/../rpc` resolves to `/rpc`, which selects the MCP endpoint. There the body decides,
    // whatever the REST endpoint allows.
    assert_eq!(
        (call_at("/x/../rpc", "wipe"), call_at("/other", "wipe")),
        (Deny(NoToolRule), Allow)
    );
    assert_eq!(
        (call_at("/rpc/new", "search"), call_at("/rpc/old", "search")),
        (Allow, Deny(DenyRule))
    );
}

#[test]
fn every_graphql_endpoint_must_allow_the_operation() {
    let common = "host: a.test, port: 443, enforcement: enforce, protocol: graphql";
    let policy = parse(&policy_with_endpoints(&[
        &format!("{common}, access: full"),
        &format!("{common}, access: read-only"),
    ]))
    .unwrap();
    assert_eq!(post(&policy, &json!({ "query": "{ a }" })), Allow);
    assert_eq!(
        post(&policy, &json!({ "query": "mutation { a }" })),
        Deny(NoOperationRule)
    );
}

#[test]
fn a_persisted_query_is_evaluated_by_its_registry_entry() {
    let fields = "access: read-only, deny_rules: [{ operation_type: '*', fields: [secrets] }],
        graphql_persisted_queries: { a: { operation_type: query, fields: [viewer] },
                                     b: { operation_type: query },
                                     c: { operation_type: mutation, fields: [wipe] } }";
    let policy = enforcing_policy(
        "graphql",
        &format!("persisted_queries: allow_registered, {fields}"),
    );
    // `b` lists no fields, so it might select `secrets`, and the deny rule matches. `c` is a
    // mutation, which `read-only` does not allow, and `d` is not registered.
    let verdicts = ["a", "b", "c", "d"].map(|id| post(&policy, &json!({ "id": id })));
    assert_eq!(
        verdicts,
        [
            Allow,
            Deny(DenyRule),
            Deny(NoOperationRule),
            Deny(UnregisteredQuery)
        ]
    );
    // Without `allow_registered`, the registry is ignored.
    assert_eq!(
        post(&enforcing_policy("graphql", fields), &json!({ "id": "a" })),
        Deny(UnregisteredQuery)
    );
}

#[test]
fn body_deny_rules_override_the_allow_flag_for_every_program() {
    // The request always comes from curl, so the endpoint is either its own or another program's.
    for program in [CURL, "/bin/other"] {
        let with_allow_flag = |fields: &str| {
            let text = policy_with_endpoint(&format!("path: /rpc, enforcement: enforce, {fields}"));
            let mut policy = parse(&text.replace("\"/**\"", program)).unwrap();
            policy.add_allow_flag("a.test".parse().unwrap());
            policy
        };
        let tools = format!("protocol: mcp, rules: [{ALLOW_SEARCH}]");
        // Under `--allow`, a body is parsed only where a deny rule could match it.
        assert_eq!(
            send(&with_allow_flag(&tools), "PUT", "/rpc", &[], "anything"),
            Allow
        );

        let policy = with_allow_flag(&format!(
            "{tools}, deny_rules: [{{ method: tools/call, tool: wipe }}]"
        ));
        assert_eq!(
            ["other", "wipe"].map(|name| post(&policy, &tool_call(name, json!({})))),
            [Allow, Deny(DenyRule)]
        );
        // A server that decodes `%2F` and merges slashes reads this path as `/rpc`.
        assert_eq!(
            send(
                &policy,
                "POST",
                "/%2Frpc",
                &[],
                &tool_call("wipe", json!({})).to_string()
            ),
            Deny(DenyRule)
        );
        assert_eq!(
            send(&policy, "POST", "/rpc", &[], "anything"),
            Deny(InvalidContent(ContentError::Json))
        );
        // The first path is outside the endpoint, and the second request carries nothing to match.
        assert_eq!(
            (
                send(&policy, "POST", "/x", &[], "anything"),
                send(&policy, "GET", "/rpc", &[], "")
            ),
            (Allow, Allow)
        );

        let policy = with_allow_flag(
            "protocol: graphql, access: read-only, deny_rules: [{ operation_type: subscription }]",
        );
        // The flag allows the mutation. An unregistered persisted query could be any operation, so
        // every deny rule matches it.
        let bodies = [
            json!({ "query": "mutation { a }" }),
            json!({ "query": "subscription { a }" }),
            json!({ "id": "x" }),
        ];
        assert_eq!(
            bodies.map(|body| post(&policy, &body)),
            [Allow, Deny(DenyRule), Deny(DenyRule)]
        );
    }
}
