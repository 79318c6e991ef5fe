use super::*;

const ENDPOINT: &str = "host: a.test, port: 443, protocol: rest, enforcement: enforce";

/// The policy, with what the request needs. `entry` is the one that let it connect.
fn amend_to_allow(policy: &str, entry: Option<&str>, line: &str, body: &str) -> String {
    let (advisor, _) = new_advisor(policy, &[]);
    assert!(policy.is_empty() || !allows(policy, line, body));
    advisor.learn(&missing_rule_for("/bin/agent", entry, line, body));
    let learned = advisor.learned_policy().unwrap();
    assert!(allows(&learned.text, line, body), "{:?}\n{}", learned.warnings, learned.text);
    learned.text
}

fn policy_with(endpoints: &str) -> String {
    format!(
        "version: 1\nnetwork_policies:\n  ours:\n    binaries: [{{ path: /bin/agent }}]\n    endpoints:\n{endpoints}"
    )
}

#[test]
fn a_rule_is_added_to_its_endpoint_and_the_other_text_is_unchanged() {
    let policy = "# Ours, é.\nversion: 1\nnetwork_policies:\n    ours:  # why\n        endpoints:\n        \
        -   host: a.test\n            port: 443\n            protocol: REST\n            enforcement: enforce\n            \
        rules:\n            # reading\n            - allow:\n                method: GET\n                path: /x  # só\n@\n            \
        # the end\n        binaries: [{path: /bin/agent}]";
    for newline in ["\n", "\r\n"] {
        let text = |rule| policy.replace("@\n", rule).replace('\n', newline);
        let expected = text("            - allow: { method: PUT, path: /x }\n");
        assert_eq!(amend_to_allow(&text(""), Some("ours"), "PUT a.test/x", ""), expected);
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
        policy.lines().filter_map(|line| line.split_once('#')).for_each(|(_, comment)| assert!(text.contains(comment)));
    }
    for json in [r#"{"version": 1}"#, "{\n \"version\": 1,\n \"network_policies\": {}\n}"] {
        serde_json::from_str::<serde_json::Value>(&amend_to_allow(json, None, "GET a.test/x", "")).unwrap();
    }
}

#[test]
fn a_new_rule_applies_to_no_other_destination() {
    let rules = "rules: [{ allow: { method: GET, path: /x } }]";
    for endpoints in [
        format!("    - {{ {ENDPOINT}, {rules} }}\n").replace("a.test,", "'*.a.test',"),
        format!("    - {{ {ENDPOINT}, {rules} }}\n").replace("a.test, port: 443", "w.a.test, ports: [443, 8443]"),
        format!("    - {{ {ENDPOINT}, {} }}\n", rules.replace("[", "&same [")).replace("a.test", "w.a.test")
            + &format!("    - {{ {ENDPOINT}, rules: *same }}\n").replace("a.test", "v.a.test"),
    ] {
        let text = amend_to_allow(&policy_with(&endpoints), Some("ours"), "PUT w.a.test/x", "");
        assert!(!allows(&text, "PUT v.a.test/x", "") && !allows(&text, "PUT w.a.test:8443/x", ""), "{text}");
    }
}

#[test]
fn a_new_endpoint_agrees_with_those_that_it_overlaps() {
    let settings = "allowed_ips: [10.1.0.0/16], allow_encoded_slash: true, request_body_credential_rewrite: true";
    let text = amend_to_allow(
        &policy_with(&format!("    - {{ {ENDPOINT}, access: read-only, {settings} }}\n")),
        Some("ours"),
        "PUT a.test/x",
        "",
    );
    assert!(allows(&text, "GET a.test/other", "") && !allows(&text, "PUT a.test/other", ""));

    let mcp = "{ host: a.test, port: 443, path: /mcp, protocol: mcp, enforcement: enforce, \
        mcp: { max_body_bytes: 1MiB, allow_all_known_mcp_methods: true } }";
    let policy = policy_with(&format!("    - {mcp}\n")).replace("/bin/agent", "/bin/other");
    let text = amend_to_allow(&policy, None, "POST a.test/mcp", &mcp_call("resources/list", ""));
    assert!(!allows(&text, "POST a.test/mcp", &mcp_call("tools/call", "send")));
}

#[test]
fn a_graphql_preset_becomes_its_rules() {
    let policy = policy_with(
        "    - host: a.test\n      port: 443\n      protocol: graphql\n      access: read-only # ro\n      enforcement: enforce\n",
    );
    let text = amend_to_allow(&policy, Some("ours"), "POST a.test/graphql", r#"{"query":"mutation { star }"}"#);
    assert!(allows(&text, "POST a.test/graphql", r#"{"query":"{ any }"}"#) && text.contains("# ro"));
    assert!(!allows(&text, "POST a.test/graphql", r#"{"query":"mutation { drop }"}"#));
}
