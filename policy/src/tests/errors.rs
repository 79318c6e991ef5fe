//! These tests cover the errors that stop a policy from loading, and the warnings that do not.

use super::*;

#[test]
fn an_error_shows_its_location_the_source_line_and_a_suggestion() {
    let expected = "\
p.yaml:6:36: error: unknown key `protcol` in an endpoint
 6 |       - { host: a.test, port: 443, protcol: rest }
   |                                    ^^^^^^^
   = help: did you mean `protocol`?
";
    assert_eq!(
        parse(&policy_with_endpoint("protcol: rest")).unwrap_err(),
        expected
    );
}

#[test]
fn every_error_of_a_file_is_reported_once_and_in_order() {
    let text = policy_with_endpoints(&[
        "hots: a.test, port: 443",
        "host: b.test, port: 0",
        "host: c.test, port: 1, enforcement: enfroce",
    ]);
    let errors = Policy::parse("p.yaml", text.as_bytes(), &Settings::default()).unwrap_err();
    assert_eq!(
        errors.iter().map(Diagnostic::line).collect::<Vec<_>>(),
        [6, 7, 8]
    );
    assert!(errors[2].to_string().contains("did you mean `enforce`?"));
}

#[test]
fn a_diagnostic_is_short_and_escapes_control_characters() {
    let text = format!("{}\x1b[2J\u{202e}{}", "é".repeat(500), "b".repeat(500));
    // Each `é` takes two bytes, so the span is the `[2J` after the escape character.
    let rendered = Diagnostic::at("f", &text, 1001..1004, "bad \x07").to_string();
    assert!(
        rendered.len() < 400 && rendered.contains("\\u{1b}[2J\\u{202e}"),
        "{rendered}"
    );
    assert!(!rendered.contains(['\x1b', '\x07']));
}

#[test]
fn errors_in_top_level_sections() {
    for (text, cause) in [
        ("", "the file is empty"),
        ("# nothing\n", "the file is empty"),
        ("- a", "expected a policy"),
        ("network_policies: {}", "needs `version`"),
        ("version: 2", "only `version: 1`"),
        ("version: 1\nversion: 1", "also on line 1"),
        ("version: 1\n---\nversion: 1", "second YAML document"),
        ("version: [1", "not valid YAML"),
        ("version: !env 1", "tags"),
        ("version: &a [*a]", "its own anchor"),
    ] {
        assert_load_error(text, cause);
    }
    for (section, cause) in [
        ("network_policy: {}", "did you mean `network_policies`?"),
        ("<<: {}", "merge keys"),
        ("network_policies: { a: {}, a: {} }", "repeated"),
        ("network_policies: { _provider_x: {} }", "reserved"),
        (
            "network_policies: { a: { binaries: [/bin/sh] } }",
            "write `path: /bin/sh`",
        ),
        (
            "network_policies: { a: { binaries: [{ harness: true }] } }",
            "needs `path`",
        ),
        (
            "filesystem_policy: { read_only: [usr] }",
            "must be absolute",
        ),
        ("filesystem_policy: { read_only: [/a/../b] }", "`..`"),
        // This path is `/` once it is normalized.
        (
            "filesystem_policy: { read_write: [//.] }",
            "may not be writable",
        ),
        ("filesystem_policy: { read_only: /usr }", "expected a list"),
        (
            "filesystem_policy: { include_workdir: yes }",
            "`true` or `false`",
        ),
        ("process: { run_as_user: 0 }", "never runs as root"),
        ("process: { run_as_group: root }", "`sandbox` or an id"),
        (
            "limits: { egress.conections: 4 }",
            "did you mean `egress.connections`?",
        ),
        // A policy may only lower a limit, and this one is 2048 by default.
        (
            "limits: { egress.connections: 4096 }",
            "4096 is above the 2048",
        ),
        (
            "limits: { policy.yaml_depth: 20 }",
            "only in the operator file",
        ),
    ] {
        assert_load_error(&format!("version: 1\n{section}"), cause);
    }
}

#[test]
fn errors_in_a_destination() {
    for (fields, cause) in [
        ("host: a.test", "needs `port`"),
        ("host: a.test, port: 0", "a port from 1"),
        ("host: a.test, ports: [443, 65536]", "a port from 1"),
        ("host: a.test, port: 0443", "a port from 1"),
        ("port: 443", "needs `host`, or `allowed_ips`"),
        ("host: *.a.test, port: 443", "needs quotes"),
        ("host: '*.com', port: 443", "three labels"),
        ("host: 'a.**.com', port: 443", "whole first label"),
        ("host: 'a**.b.com', port: 443", "whole first label"),
        ("host: 'a.b*.com', port: 443", "must be a whole label"),
        (
            "port: 1, allowed_ips: [10.1.1.1], protocol: tcp",
            "needs `host`",
        ),
        ("host: 10.1.1.1, port: 1, protocol: tcp", "needs a DNS name"),
        ("host: a.test., port: 1, protocol: tcp", "needs a DNS name"),
        ("host: a b, port: 1, protocol: tcp", "only letters"),
        (
            "port: 1, allowed_ips: [10.1.1.1], protocol: mcp, rules: [{ allow: { method: ping } }]",
            "needs `host`",
        ),
    ] {
        assert_load_error(&policy_with_endpoints(&[fields]), cause);
    }
}

#[test]
fn errors_in_an_endpoint() {
    for (fields, cause) in [
        ("path: api", "start with `/`"),
        ("protocol: jsonrpc", "did you mean `json-rpc`?"),
        (
            "persisted_queries: allow",
            "not a value of `persisted_queries`",
        ),
        (
            "credential_signing: v4",
            "not a value of `credential_signing`",
        ),
        (
            "protocol: rest, access: full, rules: [{ allow: { method: GET, path: / } }]",
            "not both",
        ),
        ("protocol: rest, rules: []", "needs `access` or `rules`"),
        ("protocol: websocket", "needs `access` or `rules`"),
        ("protocol: graphql", "needs `access` or `rules`"),
        ("protocol: sql", "needs `access` or `rules`"),
        ("protocol: rest, rules: [{ allow: {} }]", "is empty"),
        (
            "protocol: rest, rules: [{ method: GET }]",
            "unknown key `method`",
        ),
        ("deny_rules: [{ path: /a }]", "need a protocol"),
        (
            "protocol: sql, access: full, enforcement: enforce",
            "cannot be enforced",
        ),
        (
            "protocol: tcp, enforcement: enforce",
            "cannot have `enforcement`",
        ),
        ("credential_signing: sigv4", "needs `signing_service`"),
        (
            "credential_signing: sigv4, signing_service: s3, request_body_credential_rewrite: true",
            "cannot be used",
        ),
        ("credential_binding: {}", "needs `provider`"),
        (
            "protocol: rest, access: full, mcp: { strict_tool_names: true }",
            "needs `protocol: mcp`",
        ),
        ("protocol: mcp, access: full", "presets do not exist"),
        ("protocol: json-rpc", "needs `rules`"),
        (
            "protocol: mcp, mcp: { allow_all_known_mcp_methods: true, versions: [latest] }",
            "date of an MCP revision",
        ),
        ("git: { push: ['refs/**'] }", "needs `protocol: rest`"),
        (
            "graphql_persisted_queries: { h: { operation_type: '*' } }",
            "not a value of `operation_type`",
        ),
        // Without strict names, nothing bounds what the pattern `a*` could match.
        (
            "protocol: mcp, mcp: { strict_tool_names: false }, \
             rules: [{ allow: { method: tools/call, tool: a* } }]",
            "strict",
        ),
    ] {
        assert_load_error(&policy_with_endpoint(fields), cause);
    }
}

#[test]
fn errors_in_rules() {
    let tool = "method: tools/call, tool: a";
    for (protocol, rules, cause) in [
        (
            "rest",
            &["method: GET, path: /, tool: a"][..],
            "needs `protocol: mcp`",
        ),
        (
            "json-rpc",
            &["method: a, params: { name: a }"],
            "needs `protocol: mcp`",
        ),
        (
            "rest",
            &["method: GET, path: /, query: { a: 1 }"],
            "not a number",
        ),
        (
            "rest",
            &["method: GET, path: /, query: { a: '' }"],
            "may not be empty",
        ),
        (
            "rest",
            &["method: GET, path: /, query: { a: { any: [] } }"],
            "at least one",
        ),
        (
            "rest",
            &["method: GET, path: /, query: { a: { glob: b } }"],
            "unknown key `glob`",
        ),
        ("json-rpc", &["method: a, path: /"], "cannot have `path`"),
        (
            "mcp",
            &["method: a, query: { a: b }"],
            "cannot have `query`",
        ),
        ("json-rpc", &["method: a", ""], "needs `method`"),
        ("json-rpc", &["method: a.*"], "exact name"),
        ("mcp", &["tool: a"], "needs `method`"),
        ("mcp", &["method: '*'"], "only below `tools/`"),
        (
            "mcp",
            &["method: tools/list, tool: a"],
            "needs `method: tools/call`",
        ),
        ("mcp", &["method: tools/call, tool: "], "found no value"),
        (
            "mcp",
            &["method: tools/call, params: { id: a }"],
            "unknown key `id`",
        ),
        (
            "mcp",
            &["method: tools/call, tool: a, arguments: { a..b: c }"],
            "dotted path",
        ),
        // `tools/*` would allow every tool, which makes the rule on one tool meaningless.
        ("mcp", &[tool, "method: tools/*"], "other rules name tools"),
        ("graphql", &["fields: [a]"], "needs `operation_type`"),
        (
            "graphql",
            &["operation_type: querry"],
            "did you mean `query`?",
        ),
        (
            "graphql",
            &["operation_type: query, fields: ['']"],
            "may not be empty",
        ),
        (
            "websocket",
            &["operation_type: query, path: /"],
            "cannot have `path`",
        ),
        (
            "websocket",
            &["operation_type: query", "method: WEBSOCKET_TEXT, path: /"],
            "every message",
        ),
    ] {
        let rules: Vec<_> = rules
            .iter()
            .map(|rule| format!("{{ allow: {{ {rule} }} }}"))
            .collect();
        assert_load_error(
            &policy_with_endpoint(&format!(
                "protocol: {protocol}, rules: [{}]",
                rules.join(", ")
            )),
            cause,
        );
    }
    let text = format!(
        "protocol: mcp, rules: [{{ allow: {{ {tool} }} }}], deny_rules: [{{ method: tools/call }}]"
    );
    assert_load_error(&policy_with_endpoint(&text), "other rules name tools");
}

#[test]
fn documented_forms_of_body_rules_load() {
    for fields in [
        "protocol: graphql, rules: [{ allow: { operation_type: '*' } }]",
        "protocol: graphql, access: full, persisted_queries: allow_registered, \
         graphql_persisted_queries: { h: { operation_type: query } }",
        "protocol: mcp, mcp: { allow_all_known_mcp_methods: true, versions: [2025-06-18] }, \
         rules: [{ allow: { tool: a } }]",
        "protocol: mcp, rules: [{ allow: { method: tools/call, tool: a, \
         arguments: { repo.owner: 'acme/*' } } }]",
    ] {
        let policy = parse(&policy_with_endpoint(&format!(
            "enforcement: enforce, {fields}"
        )))
        .unwrap();
        assert_eq!(render(policy.warnings()), "");
    }
}

#[test]
fn endpoints_that_overlap_must_agree() {
    let exact = "host: x.a.test, port: 1";
    let rest = "protocol: rest, access: full";
    let calls = "protocol: mcp, rules: [{ allow: { method: ping } }]";
    for (first, second, setting) in [
        ("protocol: tcp", "", "`protocol: tcp`"),
        ("tls: skip", "", "`tls: skip`"),
        (
            "allowed_ips: [10.1.1.1]",
            "allowed_ips: [10.1.1.2]",
            "`allowed_ips`",
        ),
        (rest, "protocol: graphql, access: full", "`protocol`"),
        // An endpoint that sets `tls` takes part in the comparison even without a protocol.
        (rest, "tls: terminate", "`protocol`"),
        (
            rest,
            &format!("{rest}, enforcement: audit"),
            "`enforcement`",
        ),
        // These paths are equally specific, with as many characters other than `*`, and both match
        // `/a/b`.
        (
            &format!("{rest}, path: /a/*"),
            &format!("{rest}, path: /*/b, enforcement: audit"),
            "`enforcement`",
        ),
        (
            rest,
            &format!("{rest}, allow_encoded_slash: true"),
            "`allow_encoded_slash`",
        ),
        (
            rest,
            &format!("{rest}, websocket_credential_rewrite: true"),
            "`websocket_credential_rewrite`",
        ),
        (
            rest,
            &format!("{rest}, credential_binding: {{ provider: p }}"),
            "`credential_binding`",
        ),
        (
            rest,
            &format!("{rest}, signing_region: r"),
            "how requests are signed",
        ),
        (
            calls,
            &format!("{calls}, mcp: {{ max_body_bytes: 9 }}"),
            "the largest body",
        ),
        (
            calls,
            &format!("{calls}, mcp: {{ strict_tool_names: false }}"),
            "`mcp.strict_tool_names`",
        ),
    ] {
        for other in [
            exact,
            "host: '*.a.test', ports: [1, 2]",
            "host: '**.a.test', port: 1",
            "host: 'x.*.test', port: 1",
        ] {
            let text = policy_with_endpoints(&[
                &format!("{exact}, {first}"),
                &format!("{other}, {second}"),
            ]);
            assert_load_error(
                &text,
                &format!("on line 6, but differs from it in {setting}"),
            );
        }
        // These differ from `exact` in the port or the host. `**` needs at least one label.
        for disjoint in [
            "host: x.a.test, port: 2",
            "host: 'y*.a.test', port: 1",
            "host: '**.x.a.test', port: 1",
        ] {
            parse(&policy_with_endpoints(&[
                &format!("{exact}, {first}"),
                &format!("{disjoint}, {second}"),
            ]))
            .unwrap();
        }
    }
    // An endpoint without a host overlaps every host on its port.
    assert_load_error(
        &policy_with_endpoints(&[exact, "port: 1, allowed_ips: [10.1.1.1]"]),
        "`allowed_ips`",
    );
    // Request settings are compared only where two paths overlap and are equally specific.
    for (first, second) in [
        ("/a/**", "/b/**"),
        ("/a/**", "/a/b/**"),
        ("/v1/**", "/v10*"),
    ] {
        let audited = format!("{exact}, {rest}, path: {second}, enforcement: audit");
        parse(&policy_with_endpoints(&[
            &format!("{exact}, {rest}, path: {first}"),
            &audited,
        ]))
        .unwrap();
    }
}

#[test]
fn what_can_never_apply_loads_with_a_warning_on_its_line() {
    let rule = |rule: &str| {
        policy_with_endpoint(&format!(
            "protocol: rest, enforcement: enforce, rules: [{{ allow: {{ {rule} }} }}]"
        ))
    };
    for (text, cause) in [
        (
            policy_with_endpoint("access: read-only"),
            "without `protocol`",
        ),
        (
            policy_with_endpoint("protocol: rest, access: read-only, tls: skip"),
            "`tls: skip` relays",
        ),
        (
            policy_with_endpoint("protocol: rest, enforcement: enforce, access: readonly"),
            "did you mean `read-only`?",
        ),
        (policy_with_endpoint("tls: terminate"), "deprecated"),
        (policy_with_endpoint("tls: skp"), "did you mean `skip`?"),
        (
            policy_with_endpoint("ports: [80]"),
            "ignored beside `ports`",
        ),
        (
            policy_with_endpoint("allowed_ips: [10.0.0.0/8]"),
            "very wide",
        ),
        (
            policy_with_endpoint("allowed_ips: [127.0.0.1]"),
            "always blocked",
        ),
        (
            policy_with_endpoints(&["host: 'https://a.test', port: 443"]),
            "name alone",
        ),
        (rule("method: GET"), "needs both"),
        (rule("method: GTE, path: /"), "did you mean `GET`?"),
        (
            rule("method: WEBSOCKET_TEXT, path: /"),
            "only `protocol: websocket`",
        ),
        (rule("method: GET, path: '/{a'"), "malformed"),
        (rule("method: GET, path: a/b"), "does not start with"),
        (rule("method: GET, path: '/s?q=1'"), "belong under `query`"),
        (rule("method: GET, path: /a%2fb"), "upper case"),
        (rule("method: GET, path: /a/../b"), "`.` or `..`"),
        (rule("method: GET, path: /, fields: [a]"), "is ignored"),
    ] {
        let warnings = render(parse(&text).unwrap().warnings());
        assert!(
            warnings.starts_with("p.yaml:6:") && warnings.contains(cause),
            "no `{cause}` in:\n{warnings}"
        );
    }
    // These get no warning. `access: full` restricts nothing, so it loses nothing without a
    // protocol.
    for fields in [
        "protocol: rest, access: full",
        "access: full",
        "protocol: rest, access: read-only, enforcement: audit",
    ] {
        assert_eq!(
            render(parse(&policy_with_endpoint(fields)).unwrap().warnings()),
            ""
        );
    }
}

#[test]
fn errors_in_middleware() {
    let entry = |fields: &str| {
        format!(
            "{}network_middlewares:\n  m: {{ {fields} }}\n",
            policy_with_endpoint("tls: skip")
        )
    };
    let other = "middleware: x, endpoints: { include: [b.test] }";
    for (text, cause) in [
        (
            entry("endpoints: { include: [b.test] }"),
            "needs `middleware`",
        ),
        (entry("middleware: x"), "needs `endpoints`"),
        (
            entry("middleware: x, endpoints: { include: [] }"),
            "at least one host",
        ),
        (
            entry("middleware: x, endpoints: { include: ['{a,b}.test'] }"),
            "braces",
        ),
        (
            entry("middleware: x, endpoints: { include: ['*..test'] }"),
            "empty label",
        ),
        (
            entry("middleware: x, endpoints: { include: ['a b'] }"),
            "only letters",
        ),
        (
            entry("middleware: x, endpoints: { include: ['**'] }"),
            "cannot see the `tls: skip` endpoint on line 6",
        ),
        (
            entry(&format!("{other}, on_error: open")),
            "not a value of `on_error`",
        ),
        // Both entries have the default `order` of 0.
        (
            entry(other) + &format!("  n: {{ {other} }}"),
            "the same `order`",
        ),
        (
            entry(&other.replace("x,", "openshell/regex, config: { mode: block },")),
            "not a value of `mode`",
        ),
    ] {
        assert_load_error(&text, cause);
    }
    // A middleware cannot see the `tls: skip` endpoint at a.test. That is accepted if it excludes
    // the host, or fails open.
    parse(&entry(
        "middleware: x, endpoints: { include: ['**'], exclude: [a.test] }",
    ))
    .unwrap();
    parse(&entry(
        "middleware: x, on_error: fail_open, endpoints: { include: ['**'] }",
    ))
    .unwrap();
}
