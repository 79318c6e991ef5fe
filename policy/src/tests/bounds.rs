//! These tests cover each limit that loading a policy enforces, at the limit and one past it.

use weir_limits::{Layer, Limit, policy};

use super::*;

fn operator_settings(limit: Limit, value: u64) -> Settings {
    let mut settings = Settings::default();
    settings.set_value(Layer::Operator, limit, value).unwrap();
    settings
}

/// Asserts that `text(max)` loads, and that `text(max + 1)` fails with an error that names `limit`.
#[track_caller]
fn assert_bound(limit: Limit, settings: &Settings, max: usize, text: impl Fn(usize) -> String) {
    parse_with_limits(&text(max), settings).unwrap();
    let errors = parse_with_limits(&text(max + 1), settings)
        .map(drop)
        .unwrap_err();
    assert!(errors.contains(limit.id()), "{errors}");
}

/// Returns a policy that has `value` under a middleware's `config`, where any YAML is accepted.
fn policy_with_config(value: &str) -> String {
    let entry = format!("middleware: x, endpoints: {{ include: [a] }}, config: {{ x: {value} }}");
    format!("version: 1\nnetwork_middlewares:\n  m: {{ {entry} }}\n")
}

fn comma_separated(count: usize, item: impl Fn(usize) -> String) -> String {
    (0..count).map(item).collect::<Vec<_>>().join(", ")
}

#[test]
fn a_file_is_bounded_before_and_after_expansion() {
    let padded = |size: usize| format!("version: 1\n#{}", "x".repeat(size - "version: 1\n#".len()));
    assert_bound(policy::FILE_BYTES, &Settings::default(), 16 << 20, padded);
    // The anchor and two aliases expand to 900 bytes, and a third alias takes that past 1024.
    let copies = |count| {
        policy_with_config(&format!(
            "[&a {}, {}]",
            "x".repeat(300),
            comma_separated(count, |_| "*a".into())
        ))
    };
    assert_bound(
        policy::FILE_BYTES,
        &operator_settings(policy::FILE_BYTES, 1024),
        2,
        copies,
    );
}

#[test]
fn nesting_is_bounded() {
    let nest =
        |depth: usize, inner: &str| format!("{}{inner}{}", "[".repeat(depth), "]".repeat(depth));
    // The policy around the value takes 4 of the 32 levels.
    assert_bound(policy::DEPTH, &Settings::default(), 28, |depth| {
        policy_with_config(&nest(depth, ""))
    });
    // With the outer list and the 20 levels of the anchor, 7 levels remain around the alias.
    let aliased =
        |depth| policy_with_config(&format!("[&a {}, {}]", nest(20, ""), nest(depth, "*a")));
    assert_bound(policy::DEPTH, &Settings::default(), 7, aliased);
    assert_load_error(&"[".repeat(100_000), "policy.yaml_depth");
    assert_load_error(&"- ".repeat(100_000), "policy.yaml_depth");
}

#[test]
fn aliases_are_counted() {
    let aliases = |count| {
        policy_with_config(&format!(
            "[&a 1, {}]",
            comma_separated(count, |_| "*a".into())
        ))
    };
    assert_bound(policy::ALIASES, &Settings::default(), 10_000, aliases);
}

#[test]
fn nodes_are_counted_with_aliases_expanded() {
    let items =
        |count| policy_with_config(&format!("[{}]", comma_separated(count, |_| "1".into())));
    // The policy around the items takes 18 of the 100 nodes.
    assert_bound(
        policy::NODES,
        &operator_settings(policy::NODES, 100),
        82,
        items,
    );
    // Each of the 20 levels repeats the one before it ten times, so a short text expands to 10^20
    // nodes.
    let level = |n: usize| {
        format!(
            "&a{} [{}]",
            n + 1,
            comma_separated(10, |_| format!("*a{n}"))
        )
    };
    assert_load_error(
        &policy_with_config(&format!("[&a0 [], {}]", comma_separated(20, level))),
        "policy.yaml_nodes",
    );
}

#[test]
fn indexing_work_is_bounded() {
    let ports = |count| {
        policy_with_endpoints(&[&format!(
            "host: a.test, ports: [{}]",
            comma_separated(count, |n| (n + 1).to_string())
        )])
    };
    // The host costs 16 steps and each port 64, so 15 ports fit in 1000 steps and 16 do not.
    assert_bound(
        policy::COMPILE_STEPS,
        &operator_settings(policy::COMPILE_STEPS, 1000),
        15,
        ports,
    );
}

#[test]
fn indexing_work_is_linear_in_the_number_of_endpoints() {
    // This allows 150 steps for each of the 2000 endpoints, which is far too few to compare every
    // pair.
    let settings = operator_settings(policy::COMPILE_STEPS, 2000 * 150);
    // Each `#` is replaced with the number of the endpoint.
    for host in ["h#.a.test", "*.h#.test", "**.h#.a.test", "same.test"] {
        let endpoint = |n: usize| {
            let rule = format!("rules: [{{ allow: {{ method: GET, path: /{n}/* }} }}]");
            format!(
                "host: '{}', port: 443, protocol: rest, enforcement: enforce, {rule}",
                host.replace('#', &n.to_string())
            )
        };
        let endpoints: Vec<_> = (0..2000).map(endpoint).collect();
        let policy = parse_with_limits(
            &policy_with_endpoints(&endpoints.iter().map(String::as_str).collect::<Vec<_>>()),
            &settings,
        )
        .unwrap();
        let to = format!(
            "https://{}/1999/x",
            host.replace('#', "1999").replace('*', "x")
        );
        // The endpoints start on line 6, so number 1999 is on line 2005.
        assert_eq!(decide(&policy, "GET", &to).source.line, Some(2005));
    }
}

#[test]
fn further_diagnostics_are_only_counted() {
    let errors = |count| {
        parse(&format!(
            "{{ version: 1, {} }}",
            comma_separated(count, |n| format!("k{n}: 1"))
        ))
        .unwrap_err()
    };
    assert_eq!(errors(100).matches(": error: ").count(), 100);
    // The first 100 errors are shown, and one more counts the rest.
    assert_eq!(errors(150).matches(": error: ").count(), 101);
    assert!(errors(150).contains("50 more are not shown: the limit policy.diagnostics is 100"));
}

#[test]
fn patterns_are_bounded() {
    // This is `/{,,,}` with `size` bytes from the opening brace on. Commas compile to the most
    // states.
    let path = |size: usize| format!("/{{{}}}", ",".repeat(size - 2));
    let rule = |size| format!("access: full, deny_rules: [{{ path: '{}' }}]", path(size));
    assert_bound(policy::PATTERN_BYTES, &Settings::default(), 1024, |size| {
        policy_with_endpoint(&format!("protocol: rest, {}", rule(size)))
    });
    // Every alternative is empty, so the pattern matches `/`.
    assert_eq!(
        verdict(&rest_policy(&rule(1024)), "GET", "/"),
        Verdict::Deny(crate::DenyReason::DenyRule)
    );
}

#[test]
fn filesystem_paths_are_bounded() {
    let section =
        |paths: String| format!("version: 1\nfilesystem_policy: {{ read_only: [{paths}] }}");
    assert_bound(
        policy::FILESYSTEM_PATHS,
        &Settings::default(),
        256,
        |count| section(comma_separated(count, |n| format!("/{n}"))),
    );
    // The leading slash makes the path one byte longer, and the limit is 4096.
    assert_bound(
        policy::FILESYSTEM_PATH_BYTES,
        &Settings::default(),
        4095,
        |size| section(format!("/{}", "a".repeat(size))),
    );
}

#[test]
fn middleware_entries_are_bounded() {
    let settings = Settings::default();
    let entry = |n| format!("m{n}: {{ middleware: x, order: {n}, endpoints: {{ include: [a] }} }}");
    let entries = |count| {
        format!(
            "version: 1\nnetwork_middlewares: {{ {} }}",
            comma_separated(count, entry)
        )
    };
    assert_bound(policy::MIDDLEWARE_CONFIGS, &settings, 10, entries);
    let hosts = |count| {
        policy_with_config("1").replace(
            "[a]",
            &format!(
                "[a], exclude: [{}]",
                comma_separated(count, |n| format!("h{n}"))
            ),
        )
    };
    // The limit is 32 hosts, of which `include` has one.
    assert_bound(policy::MIDDLEWARE_SELECTORS, &settings, 31, hosts);
    // The limit of 64 KiB applies to the config as JSON.
    assert_bound(
        policy::MIDDLEWARE_CONFIG_BYTES,
        &settings,
        65_536 - r#"{"x":""}"#.len(),
        |size| policy_with_config(&"a".repeat(size)),
    );
}

#[test]
fn body_sizes_are_capped_by_the_operators_limit() {
    for (limit, fields) in [
        (
            policy::GRAPHQL_BODY_BYTES,
            "protocol: graphql, access: full, graphql_max_body_bytes: #",
        ),
        (
            policy::JSON_RPC_BODY_BYTES,
            "protocol: json-rpc, rules: [{ allow: { method: a } }], json_rpc: { max_body_bytes: # }",
        ),
        (
            policy::MCP_BODY_BYTES,
            "protocol: mcp, rules: [{ allow: { method: a } }], mcp: { max_body_bytes: # }",
        ),
    ] {
        let with_size = |size: usize| policy_with_endpoint(&fields.replace('#', &size.to_string()));
        // An endpoint may ask for up to the ceiling of 4 MiB, unless the operator has set the
        // limit.
        assert_bound(limit, &Settings::default(), 4 << 20, with_size);
        assert_bound(
            limit,
            &operator_settings(limit, 1 << 20),
            1 << 20,
            with_size,
        );
        assert_load_error(
            &with_size(8 << 20),
            &format!(
                "a body of 8MiB is too large: the limit {} is 4MiB",
                limit.id()
            ),
        );
        // A size of 0 stands for the default, which is 64 KiB, or the operator's limit if that is
        // lower.
        let default = |settings| {
            parse_with_limits(&with_size(0), &settings)
                .unwrap()
                .index
                .hosts_by_id[0]
                .first
                .handling
                .max_body_bytes
        };
        assert_eq!(
            (
                default(Settings::default()),
                default(operator_settings(limit, 1024))
            ),
            (Some(65_536), Some(1024))
        );
    }
}
