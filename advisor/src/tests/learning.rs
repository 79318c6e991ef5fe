//! These tests cover `--learn`, from the traffic of a run to the policy that allows it.

use super::*;
use crate::learn::path_patterns::{PathPatterns, generalize_path};

const ACCEPT_SSE: &str = "\nAccept: text/event-stream";

/// Returns the policy learned from `traffic`, after checking that it has no warnings and allows all
/// of that traffic.
fn learn_policy(traffic: &[(impl AsRef<str>, impl AsRef<str>)]) -> String {
    let (advisor, _) = new_advisor("", &[]);
    for (line, body) in traffic {
        advisor.learn(&missing_rule(line.as_ref(), body.as_ref()));
    }

    let text = advisor.learned_policy().unwrap().text;
    assert!(load(&text).unwrap().warnings().is_empty(), "{text}");
    for (line, body) in traffic {
        assert!(
            allows(&text, line.as_ref(), body.as_ref()),
            "{}\n{text}",
            line.as_ref()
        );
    }
    text
}

#[test]
fn ids_versions_and_secrets_become_wildcards_and_words_are_kept() {
    let digest = "5f".repeat(30);
    for (path, pattern) in [
        ("/", "/"),
        ("/simple/requests/", "/simple/requests/"),
        (
            "/v1/oauth2/authenticationMethods",
            "/v1/oauth2/authenticationMethods",
        ),
        (
            "/acme/app.git/git-upload-pack",
            "/acme/app.git/git-upload-pack",
        ),
        ("/@types%2Fnode", "/@types%2Fnode"),
        ("/db/issues/42/comments", "/db/issues/*/comments"),
        ("/jobs/3f2b8c1e-9d4a-4b6f-8e2a-1c5d7f9b0a3e", "/jobs/*"),
        ("/commit/9fceb02", "/commit/*"),
        ("/crates/serde/1.0.200/download", "/crates/serde/*/download"),
        // Two-digit hex directories in front of a digest vary with the digest.
        (
            &format!("/packages/7c/e4/{digest}/requests-2.32.3-py3-none-any.whl"),
            "/packages/*/*/*/*",
        ),
        (
            "/hooks/T0123ABCD/B0456EFGH/qWeRtYuIoPaSdFgHjKlZxCvB",
            "/hooks/*/*/*",
        ),
        ("/bot123456:ABC-DEF/getMe", "/*/getMe"),
        ("/users/ann@example.com/key=abc", "/users/*/*"),
        // This is the placeholder that a sandbox has in place of a secret.
        ("/k/openshell:resolve:env:KEY", "/k/*"),
        // A pattern keeps at most 12 segments.
        (&"/a/b/z".repeat(9), "/a/b/z/a/b/z/a/b/z/a/b/z/**"),
    ] {
        assert_eq!(generalize_path(path), pattern);
    }
}

#[test]
fn many_paths_become_few_patterns_and_the_rest_stay_exact() {
    // These two-letter names look like neither numbers nor hex.
    let name = |n: usize| {
        format!(
            "{}{}",
            char::from(b"ghijklmnop"[n % 10]),
            char::from(b"qrstuvwxyz"[n / 10 % 10])
        )
    };
    let mut paths = PathPatterns::default();
    paths.insert("/login");
    // Eight siblings stay exact, beside `/login`. The ninth merges them into one wildcard.
    (0..8).for_each(|n| paths.insert(&format!("/simple/{}/", name(n))));
    assert_eq!(paths.patterns().len(), 9);
    paths.insert("/simple/ninth/");
    // These differ in more than one segment, so they are not siblings. Once there are more than 16
    // patterns, their whole directory becomes one.
    (0..100).for_each(|n| paths.insert(&format!("/docs/{0}/{0}/{0}", name(n))));
    assert_eq!(paths.patterns(), ["/docs/**", "/login", "/simple/*/"]);
}

#[test]
fn the_learned_policy_is_minimal_and_contains_no_request_values() {
    let query = r#"{"query":"query Me { viewer(token: \"hush\") { login } }"}"#;
    let text = learn_policy(&[
        ("GET a.test/repos/7?token=hush", ""),
        ("POST a.test/repos", r#"{"name":"hush"}"#),
        ("POST a.test/mcp", &mcp_call("initialize", "")),
        (&format!("GET a.test/mcp{ACCEPT_SSE}"), ""),
        ("POST a.test/mcp", &mcp_call("tools/list", "")),
        ("POST a.test/mcp", &mcp_call("tools/call", "search")),
        ("POST a.test/graphql", query),
        ("POST b.test/rpc", &mcp_call("eth_call", "")),
    ]);
    // The first line of the text is a comment. `initialize`, `tools/list` and the GET of the event
    // stream get no rules, because an MCP endpoint with a rule on a tool allows them anyway.
    assert_eq!(
        text.split_once('\n').unwrap().1,
        r#"version: 1
network_policies:
  agent:
    binaries:
      - path: /bin/agent
    endpoints:
      - host: a.test
        port: 443
        protocol: rest
        enforcement: enforce
        rules:
          - allow: { method: GET, path: "/repos/*" }
          - allow: { method: POST, path: /repos }
      - host: a.test
        port: 443
        path: /graphql
        protocol: graphql
        enforcement: enforce
        rules:
          - allow: { operation_type: query, operation_name: Me, fields: [viewer] }
      - host: a.test
        port: 443
        path: /mcp
        protocol: mcp
        enforcement: enforce
        rules:
          - allow: { method: tools/call, tool: search }
      - host: b.test
        port: 443
        path: /rpc
        protocol: json-rpc
        enforcement: enforce
        rules:
          - allow: { method: eth_call }
"#
    );
    assert!(!allows(&text, "DELETE a.test/repos/7", ""));
    assert!(!allows(
        &text,
        "POST a.test/mcp",
        &mcp_call("tools/call", "send")
    ));
    assert!(!allows(
        &text,
        "POST a.test/graphql",
        &query.replace("viewer", "secrets")
    ));
}

#[test]
fn the_learned_policy_allows_unusual_traffic() {
    // This call exceeds the default body limit of 64 KiB, so its endpoint must raise that limit.
    let large = mcp_call("tools/call", "write").replace("hush", &"x".repeat(100_000));
    let text = learn_policy(&[
        // The first path needs `allow_encoded_slash`. Servers read the second in several ways, all
        // of which need a rule, and the third has characters that are special in globs and YAML.
        ("GET npm.test/@a%2fb", ""),
        ("GET a.test/a//b/../%63;v=1/%5c%5b2J", ""),
        ("GET a.test/star*/%22:%20%23", ""),
        ("POST large.test/mcp", &large),
        // A path that takes both calls and other bodies can have only a REST rule.
        ("POST mixed.test/api", &mcp_call("tools/call", "search")),
        ("POST mixed.test/api", "{}"),
        // MCP's older transport has one path for its event stream and another for its calls.
        (&format!("GET old.test/sse{ACCEPT_SSE}"), ""),
        (
            "POST old.test/messages/?session_id=1",
            &mcp_call("tools/call", "search"),
        ),
        // This event stream has no calls beside it, so it is not MCP.
        (&format!("GET events.test/feed{ACCEPT_SSE}"), ""),
        // `initialize` needs no rule, but an MCP endpoint needs at least one rule in order to load.
        ("POST quiet.test/", &mcp_call("initialize", "")),
        // A persisted query does not show its operation, so it gets a REST rule.
        ("POST stored.test/graphql", r#"{"id":"abc"}"#),
        ("GET [2001:db8::1]/", ""),
    ]);
    assert!(!allows(
        &text,
        "POST large.test/mcp",
        &mcp_call("tools/call", "send")
    ));
    assert!(!allows(
        &text,
        "POST old.test/messages/",
        &mcp_call("tools/call", "send")
    ));
}

#[test]
fn a_query_parameter_is_not_mistaken_for_graphql() {
    // `%7Bhush%7D` is `{hush}`, which is valid GraphQL. A request without a body is taken for
    // GraphQL here only if its path contains `graphql`.
    assert!(!learn_policy(&[("GET a.test/search?query=%7Bhush%7D", "")]).contains("hush"));
    assert!(learn_policy(&[("GET a.test/graphql?query=%7Bviewer%7D", "")]).contains("viewer"));
}

#[test]
fn a_call_that_opens_every_tool_gets_a_warning() {
    let (advisor, _) = new_advisor("", &[]);
    // No rule can name the second tool, so the path falls back to a rule on its HTTP method.
    for tool in ["good", "my tool"] {
        advisor.learn(&missing_rule(
            "POST a.test/mcp",
            &mcp_call("tools/call", tool),
        ));
    }
    let warnings = advisor.learned_policy().unwrap().warnings;
    assert!(
        warnings
            .iter()
            .any(|warning| warning.starts_with("a.test/mcp took a request")),
        "{warnings:?}"
    );
}

#[test]
fn an_oversized_batch_gets_a_rule_on_method_and_path() {
    // By default, the rules for one request may have at most 64 names.
    let batch = |n| {
        format!(
            "[{}]",
            (0..n)
                .map(|n| mcp_call(&format!("m{n}"), ""))
                .collect::<Vec<_>>()
                .join(",")
        )
    };
    assert!(learn_policy(&[("POST a.test/rpc", batch(64))]).contains("m63"));
    assert!(
        learn_policy(&[("POST a.test/rpc", batch(65))]).contains("{ method: POST, path: /rpc }")
    );
}

#[test]
fn programs_that_needed_the_same_share_an_entry() {
    let (advisor, _) = new_advisor("", &[]);
    // The second path would add a key to the policy if it were not quoted.
    for program in ["/bin/a", "/bin/b\n  evil: {}"] {
        advisor.learn(&missing_rule_for(program, None, "GET a.test/", ""));
    }
    // This connection carries no HTTP request, so its endpoint can have no rules.
    advisor.learn(&MissingRule::new(
        None,
        &Authority::parse("db.test:5432", None).unwrap(),
        None,
    ));
    let learned = advisor.learned_policy().unwrap();
    assert!(
        learned
            .text
            .contains("- path: /bin/a\n      - path: \"/bin/b\\u000a  evil: {}\"\n"),
        "{}",
        learned.text
    );
    assert_eq!(
        load(&learned.text).unwrap().destinations(),
        ["a.test:443", "db.test:5432"]
    );
    assert_eq!(
        learned.warnings,
        ["no rule applies to what is sent to db.test"]
    );
}

#[test]
fn learning_is_bounded_and_warns_of_skipped_requests() {
    let (advisor, _) = new_advisor(
        "",
        &[
            ("advisor.learnt_destinations", "2"),
            ("advisor.learnt_rules", "3"),
        ],
    );
    let learn = |line: &str| advisor.learn(&missing_rule(line, ""));
    ["GET a.test/x", "GET b.test/x", "GET b.test/z/1"]
        .into_iter()
        .for_each(learn);
    // These all match the pattern `/z/*` that is already stored, so they use up no more of the
    // limit.
    (0..1000).for_each(|n| learn(&format!("GET b.test/z/{n}")));
    assert_eq!(
        advisor.learned_policy().unwrap().warnings,
        Vec::<String>::new()
    );

    // The first of these is a third destination, and the second is a fourth rule.
    ["GET c.test/x", "PUT a.test/x"].into_iter().for_each(learn);
    let learned = advisor.learned_policy().unwrap();
    // The two skipped requests were let through as well, although no rule was added for them.
    assert_eq!(learned.requests_allowed, 3 + 1000 + 2);
    assert_eq!(learned.rules_added, 3);
    assert!(learned.warnings[0].contains("2 requests: see the limits advisor.learnt_destinations"));
}
