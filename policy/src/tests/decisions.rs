//! These tests cover decisions on connections and on the heads of requests.

use weir_l7::{Host, TargetError};

use super::*;
use crate::DenyReason::{self, *};
use crate::Verdict::{Audit, Deny};
use crate::{AllowFlag, ConnectionMode, RuleSource};

const OK: Verdict = Verdict::Allow;

/// Checks a table of methods, URLs and expected verdicts.
#[track_caller]
fn assert_verdicts(policy: &Policy, table: &[(&str, &str, Verdict)]) {
    for &(method, to, expected) in table {
        assert_eq!(verdict(policy, method, to), expected, "{method} {to}");
    }
}

fn with_allow_flag(mut policy: Policy, flag: &str) -> Policy {
    policy.add_allow_flag(flag.parse().unwrap());
    policy
}

#[test]
fn a_connection_needs_host_port_and_program_in_one_entry() {
    let mut policy = parse(
        "version: 1
network_policies:
  z: { binaries: [{ path: /usr/bin/python3 }, { path: '/opt/*/bin/*' }], endpoints: [{ host: a.test, port: 443 }] }
  b: { name: zz, binaries: [{ path: /usr/bin/python3 }], endpoints: [{ host: a.test, ports: [443, 80] }] }
  nobody: { endpoints: [{ host: b.test, port: 443 }] }
  all: { binaries: [{ path: '/**' }], endpoints: [{ host: c.test, port: 443 }] }",
    )
    .unwrap();
    // This pretends that `/usr/bin/python3` is a symbolic link to `/usr/bin/python3.13`.
    policy.resolve_binaries(|path| Some(path.with_extension("13")));
    let connect = |to, caller| {
        policy
            .evaluate_connection(&url(to).authority, caller)
            .map(|grant| grant.source().clone())
    };
    let reason = |to, caller| connect(to, caller).unwrap_err().reason;
    let curl_under_python = [CURL.into(), "/usr/bin/python3.13".into()];
    let curl = [CURL.into()];

    // A caller matches if it or one of its ancestors is listed. Both `z` and `b` match, and the
    // entry with the smallest key is reported, whatever its `name`.
    assert_eq!(
        connect("/", Caller::Programs(&curl_under_python)),
        Ok(RuleSource::named("b").at_line(4))
    );
    assert_eq!(verdict_for(&policy, "/opt/x/bin/y", "GET", "/"), OK);
    // Port 80 is only in `b`, and this program is only in `z`.
    assert_eq!(
        verdict_for(&policy, "/opt/x/bin/y", "GET", "http://a.test"),
        Deny(BinaryNotListed)
    );
    assert_eq!(reason("/", Caller::Programs(&curl)), BinaryNotListed);
    // An entry without `binaries` matches no program.
    assert_eq!(
        reason("https://b.test", Caller::Programs(&curl)),
        BinaryNotListed
    );
    assert_eq!(reason("/", Caller::Unknown), CallerUnknown);
    assert_eq!(reason("https://a.test:1", Caller::Unchecked), PortNotListed);
    assert_eq!(reason("https://d.test", Caller::Unchecked), HostNotListed);
    // `/**` matches even a caller that could not be identified, and `Unchecked` skips `binaries`.
    assert!(
        connect("https://c.test", Caller::Unknown).is_ok()
            && connect("https://b.test", Caller::Unchecked).is_ok()
    );
    assert_eq!(policy.ports(), [80, 443]);
    assert_eq!(
        policy.destinations(),
        ["a.test:443", "a.test:80", "b.test:443", "c.test:443"]
    );
}

#[test]
fn a_grant_gives_the_connection_mode_and_the_allowed_addresses() {
    let policy = parse(&policy_with_endpoints(&[
        "host: skip.test, port: 443, tls: skip, protocol: rest, access: read-only, enforcement: enforce",
        "host: tcp.test, port: 443, protocol: tcp",
        "host: '*.wild.test', port: 443",
        "host: a.test, port: 443, protocol: rest, access: full",
        "port: 8443, allowed_ips: [10.1.2.3/16, '::ffff:192.0.2.1']",
    ]))
    .unwrap();
    // `Tunnel` relays bytes untouched, even if the endpoint has rules. `Sniff` applies where there
    // are no rules, and `Inspect` where there are. A host is named exactly if no wildcard matched
    // it.
    let mode_and_exactness = |to| {
        (
            grant(&policy, to).connection_mode(),
            grant(&policy, to).is_named_exactly(),
        )
    };
    assert_eq!(
        mode_and_exactness("https://skip.test"),
        (ConnectionMode::Tunnel, true)
    );
    assert_eq!(
        mode_and_exactness("https://tcp.test"),
        (ConnectionMode::Tunnel, true)
    );
    assert_eq!(
        mode_and_exactness("https://x.wild.test"),
        (ConnectionMode::Sniff, false)
    );
    assert_eq!(mode_and_exactness("/"), (ConnectionMode::Inspect, true));
    assert_eq!(
        mode_and_exactness("https://[2001:db8::1]:8443"),
        (ConnectionMode::Sniff, false)
    );
    // An endpoint without `host` matches every host. Its ranges lose their host bits, and an
    // IPv4-mapped address becomes IPv4.
    let ranges =
        ["10.1.0.0/16", "192.0.2.1/32"].map(|range| range.parse::<ipnet::IpNet>().unwrap());
    assert_eq!(
        grant(&policy, "https://any.test:8443").allowed_ips(),
        ranges
    );
}

#[test]
fn invalid_allowed_ips_deny_every_connection() {
    // The first is malformed. The others include loopback, link-local or unspecified addresses,
    // which no policy can allow.
    for entry in [
        "10.0.0",
        "127.0.0.1",
        "0.0.0.0/0",
        "169.254.169.254",
        "::1",
        "::ffff:127.0.0.1",
        "fe80::/64",
    ] {
        let policy = parse(&policy_with_endpoint(&format!(
            "allowed_ips: [10.1.0.0/16, '{entry}']"
        )))
        .unwrap();
        assert_eq!(
            verdict(&policy, "GET", "/"),
            Deny(InvalidAllowedIps),
            "{entry}"
        );
    }
}

#[test]
fn each_access_preset_allows_its_methods() {
    let allowed = |preset| {
        let policy = rest_policy(&format!("access: {preset}"));
        let methods = [
            "GET", "HEAD", "OPTIONS", "POST", "PUT", "PATCH", "DELETE", "PURGE",
        ];
        methods
            .into_iter()
            .filter(|method| verdict(&policy, method, "/x") == OK)
            .collect::<Vec<_>>()
            .join(" ")
    };
    assert_eq!(allowed("read-only"), "GET HEAD OPTIONS");
    assert_eq!(allowed("read-write"), "GET HEAD OPTIONS POST PUT PATCH");
    assert_eq!(
        allowed("full"),
        "GET HEAD OPTIONS POST PUT PATCH DELETE PURGE"
    );
    // A misspelt preset loads with a warning, and allows nothing.
    assert_eq!(allowed("readonly"), "");
}

#[test]
fn a_get_rule_covers_head_but_not_the_reverse() {
    let policy = rest_policy(
        "rules: [{ allow: { method: get, path: /a/* } }, { allow: { method: HEAD, path: /h } }], \
         deny_rules: [{ method: GET, path: /a/no }]",
    );
    assert_verdicts(
        &policy,
        &[
            ("HEAD", "/a/b", OK),
            ("get", "/a/b", OK),
            ("GET", "/h", Deny(NoRule)),
            ("HEAD", "/a/no", Deny(DenyRule)),
        ],
    );
}

#[test]
fn every_value_must_satisfy_an_allow_and_one_is_enough_for_a_deny() {
    let policy = rest_policy(
        "rules: [{ allow: { method: GET, path: /s, query: { q: { any: ['a *', b] } } } }], \
         deny_rules: [{ query: { force: 'y*' } }]",
    );
    assert_verdicts(
        &policy,
        &[
            // The query is decoded first, so `+` is a space and `%71` is `q`.
            ("GET", "/s?q=a+1&%71=b&other=x", OK),
            ("GET", "/s?q=b&q=c", Deny(NoRule)),
            // In a query value, an allow rule's `*` stops at a dot, and a deny rule's does not.
            ("GET", "/s?q=a+1.2", Deny(NoRule)),
            // Names are case-sensitive, and an allow rule needs its parameter to be present.
            ("GET", "/s?Q=b", Deny(NoRule)),
            ("GET", "/s?q=b&force=n&force=y.es", Deny(DenyRule)),
            (
                "GET",
                "/s?q=b&force=y%",
                Deny(InvalidTarget(TargetError::Query)),
            ),
        ],
    );
}

#[test]
fn a_deny_rule_matches_whatever_it_leaves_out() {
    let policy = rest_policy(
        "access: full, deny_rules: [{ method: DELETE }, { path: /admin/** }, { path: /r/*/keys }]",
    );
    assert_verdicts(
        &policy,
        &[
            ("DELETE", "/x", Deny(DenyRule)),
            // In a deny rule, `/admin/**` matches `/admin` too, and `*` crosses slashes.
            ("PUT", "/admin", Deny(DenyRule)),
            ("GET", "/r/a/b/keys", Deny(DenyRule)),
            // Some servers read this path as `/admin/y`, and one such reading is enough for a
            // denial.
            ("GET", "/x/../%61dmin;v=1//y", Deny(DenyRule)),
            ("GET", "/administer", OK),
        ],
    );
}

#[test]
fn a_malformed_pattern_fails_closed() {
    // A malformed pattern matches nothing in an allow rule, and everything in a deny rule.
    assert_eq!(
        verdict(
            &rest_policy("rules: [{ allow: { method: GET, path: '/[a' } }]"),
            "GET",
            "/[a"
        ),
        Deny(NoRule)
    );
    assert_eq!(
        verdict(
            &rest_policy("access: full, deny_rules: [{ path: '/{a' }]"),
            "GET",
            "/b"
        ),
        Deny(DenyRule)
    );
}

#[test]
fn dot_segments_are_resolved_only_where_a_path_rule_applies() {
    // This target has an encoded slash, a dot segment and a malformed query. Each part is checked
    // only if some rule matches on it, and a preset looks only at the method.
    let unusual_target = "/@a%2fb//c/./%7e;x?k=%zz";
    for policy in [
        rest_policy("access: read-only"),
        parse(&policy_with_endpoint("")).unwrap(),
    ] {
        let Decision {
            verdict,
            rewritten_target: rewritten,
            ..
        } = decide(&policy, "GET", unusual_target);
        assert_eq!((verdict, rewritten), (OK, None));
    }
    let rules = "rules: [{ allow: { method: GET, path: '/**' } }]";
    let reason = DenyReason::InvalidTarget(TargetError::EncodedSlash);
    assert_eq!(
        verdict(&rest_policy(rules), "GET", unusual_target),
        Deny(reason)
    );
    assert!(reason.to_string().contains("allow_encoded_slash"));
    assert_eq!(
        decide(&rest_policy(rules), "GET", "/plain?k=%7e").rewritten_target,
        None
    );

    let policy = rest_policy(&format!(
        "{rules}, allow_encoded_slash: true, deny_rules: [{{ path: /s/key }}]"
    ));
    // Only the `.` segment is removed, and the rest is forwarded as it was written.
    assert_eq!(
        decide(&policy, "GET", unusual_target)
            .rewritten_target
            .unwrap()
            .as_str(),
        "/@a%2fb//c/%7e;x?k=%zz"
    );
    // Deny rules also see the path with `%2F` decoded and its slashes merged.
    assert_verdicts(
        &policy,
        &[
            ("GET", "/s%2Fkey", Deny(DenyRule)),
            ("GET", "/s/%2fkey", Deny(DenyRule)),
        ],
    );
}

#[test]
fn a_path_is_forwarded_unchanged_if_every_reading_is_allowed() {
    // A reading is a path that some server may take the request's path for, by decoding escapes,
    // dropping `;` parameters, merging slashes, taking `\` for `/`, or resolving `..`. Allow rules
    // must cover every reading, including the path as written, and a deny rule needs to match one.
    let policy = rest_policy(
        "rules: [{ allow: { method: '*', path: '/files/**' } }, \
         { allow: { method: GET, path: '/repos/*/issues' } }, \
         { allow: { method: GET, path: '{/a+b,/a%2Bb}' } }, { allow: { method: GET, path: /c+d } }], \
         deny_rules: [{ path: /files/secret }]",
    );
    for path in [
        "/files/report%3Bv2.txt",
        "/files/a;year=1",
        "/files/https://x.test/y",
        "/files/a%5Cb",
        "/a%2Bb",
    ] {
        let Decision {
            verdict,
            rewritten_target: rewritten,
            ..
        } = decide(&policy, "GET", path);
        assert_eq!((verdict, rewritten), (OK, None), "{path}");
    }
    assert_verdicts(
        &policy,
        &[
            // These three would be allowed once normalized, but not as they are written.
            ("GET", "/c%2Bd", Deny(NoRule)),
            ("GET", "/%66iles/x", Deny(NoRule)),
            ("GET", "//files/x", Deny(NoRule)),
            // Each of these has a reading outside the rules, such as `/admin`, `/repos/a` or
            // `/repos/a/b/issues`.
            ("GET", "/files/..;/admin", Deny(NoRule)),
            ("GET", "/files/%2e%2e/admin", Deny(NoRule)),
            ("GET", "/admin/%2e%2e/files/x", Deny(NoRule)),
            ("GET", "/files/..\\admin", Deny(NoRule)),
            ("GET", "/repos/a;/issues", Deny(NoRule)),
            ("GET", "/repos/a%5Cb/issues", Deny(NoRule)),
            ("GET", "/files/secret;x", Deny(DenyRule)),
            ("GET", "/files/secret%3Bx", Deny(DenyRule)),
            ("GET", "/files//secret", Deny(DenyRule)),
            ("GET", "/files/%5Csecret", Deny(DenyRule)),
        ],
    );
}

#[test]
fn a_path_whose_readings_select_different_endpoints_is_denied() {
    let broad = "host: a.test, port: 443, protocol: rest, allow_encoded_slash: true, access: full";
    let specific =
        "host: a.test, port: 443, path: /mcp, protocol: mcp, rules: [{ allow: { method: ping } }]";
    // As written, the first four paths select the REST endpoint. A server may read each as `/mcp`,
    // which would bypass the rules on calls.
    let ambiguous = Deny(InvalidTarget(TargetError::AmbiguousEndpoint));
    assert_verdicts(
        &parse(&policy_with_endpoints(&[broad, specific])).unwrap(),
        &[
            ("POST", "/mcp;x", ambiguous),
            ("POST", "//mcp", ambiguous),
            ("POST", "/%2Fmcp", ambiguous),
            ("POST", "/%6Dcp", ambiguous),
            ("POST", "/a;x", OK),
        ],
    );
}

#[test]
fn rules_are_enforced_unless_the_endpoint_says_otherwise() {
    let policy = parse(&policy_with_endpoint(
        "protocol: rest, access: read-only, deny_rules: [{ path: /no }]",
    ))
    .unwrap();
    assert_verdicts(
        &policy,
        &[
            ("GET", "/", OK),
            ("DELETE", "/", Deny(NoRule)),
            ("GET", "/no", Deny(DenyRule)),
        ],
    );
}

#[test]
fn audit_mode_lets_violations_through_and_names_them() {
    let policy = parse(&policy_with_endpoint(
        "protocol: rest, enforcement: audit, access: read-only, deny_rules: [{ path: /no }]",
    ))
    .unwrap();
    assert_verdicts(
        &policy,
        &[
            ("GET", "/", OK),
            ("POST", "/", Audit(NoRule)),
            ("GET", "/no", Audit(DenyRule)),
            // An invalid path is denied in audit mode too.
            ("GET", "/../x", Deny(InvalidTarget(TargetError::AboveRoot))),
        ],
    );
}

#[test]
fn allows_add_up_any_deny_wins_and_a_sibling_without_rules_grants_nothing() {
    let policy = parse(&policy_with_endpoints(&[
        "host: api.a.test, port: 443",
        "host: api.a.test, port: 443, protocol: rest, enforcement: enforce, access: read-only",
        "host: '*.a.test', port: 443, protocol: rest, enforcement: enforce,
         rules: [{ allow: { method: PUT, path: /p } }],
         deny_rules: [{ path: /no }]",
    ]))
    .unwrap();
    // The endpoints start on lines 6, 7 and 8, and the rules of the third are on lines 9 and 10. If
    // no rule matches, the decision names the endpoint that handled the request.
    for (method, path, expected, line) in [
        ("GET", "/", OK, 7),
        ("PUT", "/p", OK, 9),
        ("GET", "/no", Deny(DenyRule), 10),
        ("POST", "/", Deny(NoRule), 7),
    ] {
        let Decision {
            verdict, source, ..
        } = decide(&policy, method, &format!("https://api.a.test{path}"));
        assert_eq!(
            (verdict, source.line),
            (expected, Some(line)),
            "{method} {path}"
        );
    }
}

#[test]
fn the_most_specific_path_picks_the_enforcement() {
    let broad = "host: a.test, port: 443, path: /v1/**, protocol: rest, enforcement: audit, access: read-only";
    let specific = "host: a.test, port: 443, path: /v1/pay/*, protocol: rest, enforcement: enforce, access: full";
    assert_verdicts(
        &parse(&policy_with_endpoints(&[broad, specific])).unwrap(),
        &[
            ("POST", "/v1/x", Audit(NoRule)),
            ("POST", "/v1/pay/1", OK),
            // The `*` of an endpoint's `path` crosses slashes when it selects the endpoint, but not
            // when it scopes the allow rules. So `specific` enforces here, and allows nothing.
            ("POST", "/v1/pay/1/2", Deny(NoRule)),
            // An endpoint's `/v1/**` selects `/v1` too, but its allow rules apply only below that.
            ("GET", "/v1", Audit(NoRule)),
            ("GET", "/v2", Deny(NoEndpointPath)),
        ],
    );
    // A path that selects no endpoint is denied, as above, unless there is only one endpoint. That
    // one's enforcement then applies.
    assert_eq!(
        verdict(
            &parse(&policy_with_endpoints(&[broad])).unwrap(),
            "GET",
            "/v2"
        ),
        Audit(NoEndpointPath)
    );
}

#[test]
fn a_websocket_endpoint_takes_only_upgrades_even_in_audit_mode() {
    let endpoint = "protocol: websocket, access: full, enforcement: audit";
    let sockets = parse(&policy_with_endpoint(endpoint)).unwrap();
    let upgrade = |policy: &Policy| {
        grant(policy, "/")
            .evaluate_request("GET", &url("/").target, UPGRADE)
            .verdict
    };
    assert_eq!(verdict(&sockets, "GET", "/"), Deny(UpgradeRequired));
    assert_eq!(upgrade(&sockets), OK);
    assert_eq!(upgrade(&rest_policy("access: read-only")), OK);
}

#[test]
fn the_allow_flag_opens_a_host_to_every_program_and_method() {
    let policy = with_allow_flag(Policy::deny_all(&Settings::default()), "A.test");
    let policy = with_allow_flag(with_allow_flag(policy, "*.b.test:8443"), "[2001:db8::1]:22");
    assert_verdicts(
        &policy,
        &[
            ("DELETE", "/a%2Fb", OK),
            // A flag without a port opens 443 and 80.
            ("GET", "http://a.test", OK),
            ("GET", "https://a.test:8443", Deny(PortNotListed)),
            ("GET", "https://x.b.test:8443", OK),
            ("GET", "https://[2001:db8::1]:22", OK),
        ],
    );
    let grant = policy
        .evaluate_connection(&url("/").authority, Caller::Unknown)
        .unwrap();
    assert_eq!(
        (
            grant.connection_mode(),
            grant.is_named_exactly(),
            grant.matches_policy_file()
        ),
        (ConnectionMode::Sniff, true, false)
    );
    assert_eq!(grant.source(), &RuleSource::named("--allow"));
    assert!(policy.lists_host(&Host::parse("y.b.test").unwrap()));
    // A flag takes no URL or path, no port 0, no pattern of fewer than three labels, and no IPv6
    // address without brackets.
    for flag in [
        "https://a.test",
        "a.test/x",
        "a.test:0",
        "*",
        "*.com",
        "",
        "::1:80",
    ] {
        assert!(flag.parse::<AllowFlag>().is_err(), "{flag}");
    }
}

#[test]
fn deny_rules_override_the_allow_flag_for_every_program() {
    let text = policy_with_endpoint(
        "protocol: rest, enforcement: enforce, access: read-only, deny_rules: [{ path: /no/** }]",
    );
    let policy = with_allow_flag(parse(&text.replace("\"/**\"", CURL)).unwrap(), "a.test");
    for program in [CURL, "/bin/other"] {
        for (path, expected) in [
            ("/yes", OK),
            ("/@a%2Fb", OK),
            ("/no/x", Deny(DenyRule)),
            ("/no%2Fx", Deny(DenyRule)),
        ] {
            assert_eq!(
                verdict_for(&policy, program, "POST", path),
                expected,
                "{program} {path}"
            );
        }
    }
    // The flag is named as the source only where the policy's own rules do not allow the request.
    assert_eq!(&*decide(&policy, "GET", "/").source.entry, "e");
    assert_eq!(&*decide(&policy, "POST", "/").source.entry, "--allow");
}
