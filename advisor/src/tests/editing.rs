//! These tests cover how rules are added to the text of an existing policy.

use super::*;

const ENDPOINT: &str = "host: a.test, port: 443, protocol: rest, enforcement: enforce";

/// Returns `policy` with a rule added for one request. `entry` names the entry that allowed the
/// connection.
fn amend_to_allow(policy: &str, entry: Option<&str>, line: &str, body: &str) -> String {
    let (advisor, _) = new_advisor(policy, &[]);
    assert!(policy.is_empty() || !allows(policy, line, body));
    advisor.learn(&missing_rule_for("/bin/agent", entry, line, body));
    let learned = advisor.learned_policy().unwrap();
    assert!(
        allows(&learned.text, line, body),
        "{:?}\n{}",
        learned.warnings,
        learned.text
    );
    learned.text
}

/// Returns a policy whose one entry, `ours`, has these endpoints.
fn policy_with(endpoints: &str) -> String {
    format!(
        "version: 1
network_policies:
  ours:
    binaries: [{{ path: /bin/agent }}]
    endpoints:
{endpoints}"
    )
}

#[test]
fn a_rule_is_added_to_its_endpoint_and_the_other_text_is_unchanged() {
    // The `@` marks the line where the new rule belongs.
    let policy = "# Ours, é.
version: 1
network_policies:
    ours:  # why
        endpoints:
        -   host: a.test
            port: 443
            protocol: REST
            enforcement: enforce
            rules:
            # reading
            - allow:
                method: GET
                path: /x  # só
@
            # the end
        binaries: [{path: /bin/agent}]";
    for newline in ["\n", "\r\n"] {
        let text = |rule| policy.replace("@\n", rule).replace('\n', newline);
        let expected = text("            - allow: { method: PUT, path: /x }\n");
        assert_eq!(
            amend_to_allow(&text(""), Some("ours"), "PUT a.test/x", ""),
            expected
        );
    }
}

#[test]
fn an_entry_can_be_added_to_any_yaml_layout() {
    let other = "{ binaries: [{ path: /bin/b }], endpoints: [{ host: b.test, port: 1 }] }";
    for policy in [
        "version: 1",
        "---\nversion: 1 # one\n...\n",
        "  version: 1\n  network_policies: # none yet\n  limits: {}\n",
        "version: 1\nnetwork_policies:",
        "version: 1\nnetwork_policies: ~ # none\n",
        "network_policies: {}\nversion: 1\n",
        "{ version: 1, network_policies: null, }",
        "{ version: 1, # one\n }",
        &format!("version: 1\nnetwork_policies: {{ agent: {other}, }} # flow\n"),
        &format!("version: 1\nnetwork_policies:\n b: &b {other}\n c: *b\n# last\n"),
        "network_policies:\n  b:\n    name: |\n      two\n      lines\n\nversion: 1\n",
        "network_policies:\n  b:\n    name:\n# between\nversion: 1\n",
    ] {
        let text = amend_to_allow(policy, None, "GET a.test/x", "");
        for (_, comment) in policy.lines().filter_map(|line| line.split_once('#')) {
            assert!(text.contains(comment), "{text}");
        }
    }

    // A policy that was written as JSON stays valid JSON.
    for json in [
        r#"{"version": 1}"#,
        "{\n \"version\": 1,\n \"network_policies\": {}\n}",
    ] {
        serde_json::from_str::<serde_json::Value>(&amend_to_allow(json, None, "GET a.test/x", ""))
            .unwrap();
    }
}

#[test]
fn a_new_rule_applies_to_no_other_destination() {
    let rules = "rules: [{ allow: { method: GET, path: /x } }]";
    // The existing endpoint is a wildcard, has another port, or shares its rules through an anchor.
    for endpoints in [
        format!("    - {{ {ENDPOINT}, {rules} }}\n").replace("a.test,", "'*.a.test',"),
        format!("    - {{ {ENDPOINT}, {rules} }}\n")
            .replace("a.test, port: 443", "w.a.test, ports: [443, 8443]"),
        format!(
            "    - {{ {ENDPOINT}, {} }}\n",
            rules.replace("[", "&same [")
        )
        .replace("a.test", "w.a.test")
            + &format!("    - {{ {ENDPOINT}, rules: *same }}\n").replace("a.test", "v.a.test"),
    ] {
        let text = amend_to_allow(&policy_with(&endpoints), Some("ours"), "PUT w.a.test/x", "");
        assert!(
            !allows(&text, "PUT v.a.test/x", "") && !allows(&text, "PUT w.a.test:8443/x", ""),
            "{text}"
        );
    }
}

#[test]
fn a_new_endpoint_agrees_with_those_that_it_overlaps() {
    // An `access` preset cannot take more rules, so the new rule needs a second endpoint. The
    // policy loads only if that endpoint repeats these settings of the first.
    let settings = "allowed_ips: [10.1.0.0/16], allow_encoded_slash: true, \
        request_body_credential_rewrite: true";
    let text = amend_to_allow(
        &policy_with(&format!(
            "    - {{ {ENDPOINT}, access: read-only, {settings} }}\n"
        )),
        Some("ours"),
        "PUT a.test/x",
        "",
    );
    assert!(allows(&text, "GET a.test/other", "") && !allows(&text, "PUT a.test/other", ""));

    // The new endpoint must inherit `max_body_bytes`. It must not inherit
    // `allow_all_known_mcp_methods`, which would open every tool to `/bin/agent`.
    let mcp = "{ host: a.test, port: 443, path: /mcp, protocol: mcp, enforcement: enforce, \
        mcp: { max_body_bytes: 1MiB, allow_all_known_mcp_methods: true } }";
    let policy = policy_with(&format!("    - {mcp}\n")).replace("/bin/agent", "/bin/other");
    let text = amend_to_allow(
        &policy,
        None,
        "POST a.test/mcp",
        &mcp_call("resources/list", ""),
    );
    assert!(!allows(
        &text,
        "POST a.test/mcp",
        &mcp_call("tools/call", "send")
    ));
}

#[test]
fn a_graphql_preset_becomes_its_rules() {
    // Every GraphQL endpoint on a path must allow an operation, so a second endpoint would not
    // help. An endpoint cannot have both `access` and `rules`, so the preset is rewritten as a rule
    // that allows every query.
    let policy = policy_with(
        "    - host: a.test
      port: 443
      protocol: graphql
      access: read-only # ro
      enforcement: enforce
",
    );
    let text = amend_to_allow(
        &policy,
        Some("ours"),
        "POST a.test/graphql",
        r#"{"query":"mutation { star }"}"#,
    );
    assert!(
        allows(&text, "POST a.test/graphql", r#"{"query":"{ any }"}"#) && text.contains("# ro")
    );
    assert!(!allows(
        &text,
        "POST a.test/graphql",
        r#"{"query":"mutation { drop }"}"#
    ));
}
