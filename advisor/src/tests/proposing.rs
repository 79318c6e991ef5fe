//! These tests cover proposals, the policy entries that the AI agent in a sandbox asks for, from
//! their submission through `http://policy.local` to the operator's decision.

use serde_json::{Value, json};
use tokio::time::Instant;

use super::*;

/// Sends a request such as `GET /v1/denials` to policy.local, and returns the status and the JSON
/// body.
async fn request_local(advisor: &Advisor, line: &str, body: &str) -> (u16, Value) {
    let (_, request) = request(&line.replacen(' ', " policy.local", 1), body);
    let response = advisor
        .serve_local(
            request.method.as_str(),
            &request.target,
            body.as_bytes(),
            Some("/bin/agent".as_ref()),
        )
        .await;
    (
        response.status,
        serde_json::from_str(&response.body_chunks().collect::<String>()).unwrap(),
    )
}

/// Wraps an endpoint in an `addRule` operation.
fn operation(endpoint: &Value) -> Value {
    json!({ "addRule": { "ruleName": "wanted", "rule": { "endpoints": [endpoint] } } })
}

/// Proposes one endpoint. It returns the proposal's id, or the reason for rejection that the agent
/// was sent.
async fn propose(advisor: &Advisor, endpoint: Value) -> Result<String, String> {
    let body =
        json!({ "intent_summary": "to \u{1b}[2J\nfinish", "operations": [operation(&endpoint)] });
    let (_, response) = request_local(advisor, "POST /v1/proposals", &body.to_string()).await;
    let rejection = || {
        response["rejection_reasons"][0]
            .as_str()
            .or(response["detail"].as_str())
            .unwrap()
            .to_owned()
    };
    response["accepted_chunk_ids"][0]
        .as_str()
        .map(Into::into)
        .ok_or_else(rejection)
}

/// Returns an endpoint that allows `GET /x/*` on `host`.
fn get_endpoint(host: &str) -> Value {
    json!({ "host": host, "port": 443, "rules": [{ "allow": { "method": "GET", "path": "/x/*" } }] })
}

#[tokio::test]
async fn a_proposal_is_shown_in_words_and_waits_for_a_person() {
    let (advisor, store) = new_advisor("version: 1 # mine\n", &[]);
    let id = propose(&advisor, get_endpoint("a.test")).await.unwrap();
    // Hosts are compared in lower case, and a duplicate of a pending proposal gets the same id.
    assert_eq!(propose(&advisor, get_endpoint("A.test")).await.unwrap(), id);
    let shown = advisor.show(&id).await.unwrap().to_string();
    // The control characters in the agent's intent are escaped. "Take care" heads the warnings, of
    // which this proposal has none.
    assert!(
        shown.contains("  to \\u{1b}[2J\\nfinish\n") && !shown.contains("Take care"),
        "{shown}"
    );
    assert!(
        shown
            .contains("/bin/agent may reach a.test:443, to\n    send GET for any path like /x/*\n"),
        "{shown}"
    );
    assert!(!allows(&store.text(), "GET a.test/x/1", ""));

    let route = format!("GET /v1/proposals/{id}/wait");
    let ((_, state), _) =
        tokio::join!(biased; request_local(&advisor, &route, ""), advisor.approve(&id));
    assert_eq!(
        (&state["status"], &state["policy_reloaded"]),
        (&json!("approved"), &json!(true))
    );
    assert!(
        allows(&store.text(), "GET a.test/x/1", "") && !allows(&store.text(), "PUT a.test/x/1", "")
    );
    assert!(
        advisor
            .reject(&id, "")
            .unwrap_err()
            .to_string()
            .contains("approved already")
    );
    let (destination, _) = request("GET a.test/", "");
    let grant = load(&store.text())
        .unwrap()
        .evaluate_connection(&destination, Caller::Unchecked)
        .unwrap();
    // Only a host that counts as named exactly may resolve to an internal address by default. A
    // proposed name never counts, because it could resolve elsewhere after its approval.
    assert!(
        !grant.is_named_exactly(),
        "a proposed name may not have an internal address"
    );

    let id = propose(&advisor, get_endpoint("b.test")).await.unwrap();
    advisor.reject(&id, "use a.test").unwrap();
    let (_, state) = request_local(&advisor, &format!("GET /v1/proposals/{id}"), "").await;
    assert_eq!(
        (&state["status"], &state["rejection_reason"]),
        (&json!("rejected"), &json!("use a.test"))
    );
}

#[tokio::test]
async fn new_access_to_credentials_and_internal_addresses_is_flagged() {
    let (advisor, _) = new_advisor("", &[]);
    let with_setting = |host, key: &str, value: Value| {
        let mut endpoint = get_endpoint(host);
        endpoint[key] = value;
        endpoint
    };
    // `MockPolicyStore` has the credential `work` for `*.vault.test`, and pins `pinned.test` to
    // 10.0.0.1.
    for (endpoint, expected) in [
        (
            get_endpoint("api.vault.test"),
            "a credential: requests to api.vault.test can carry that of work",
        ),
        (get_endpoint("**.vault.test"), "a credential"),
        (get_endpoint("10.1.2.3"), "an internal address"),
        (
            get_endpoint("pinned.test"),
            "an internal address: the operator file pins pinned.test to 10.0.0.1",
        ),
        (
            with_setting("a.test", "allowed_ips", json!(["10.0.0.0/8"])),
            "an internal address",
        ),
        (
            with_setting("a.test", "enforcement", json!("audit")),
            "only audited",
        ),
        (
            with_setting("a.test", "tls", json!("skip")),
            "no rule applies",
        ),
    ] {
        let id = propose(&advisor, endpoint).await.unwrap();
        let warnings = advisor.show(&id).await.unwrap().review.warnings;
        assert!(
            warnings.iter().any(|warning| warning.contains(expected)),
            "{warnings:?}"
        );
    }
}

#[tokio::test]
async fn loopback_and_blocked_addresses_cannot_be_proposed() {
    let (advisor, _) = new_advisor("", &[]);
    // Inside a sandbox, `host.openshell.internal` names the loopback of weir's host.
    let names = [
        "localhost",
        "LOCALHOST.",
        "a.localhost",
        "host.openshell.internal",
        "*.openshell.internal",
    ];
    for host in names.into_iter().chain([
        "127.0.0.2",
        "[::1]",
        "[::ffff:127.0.0.1]",
        "169.254.0.1",
        "0.0.0.0",
    ]) {
        assert!(
            propose(&advisor, get_endpoint(host))
                .await
                .unwrap_err()
                .contains("no proposal opens"),
            "{host}"
        );
    }
    // These are not valid hosts or patterns. The first is 127.0.0.1 as one number, and the next two
    // are too wide.
    for host in ["2130706433", "*", "*.com", "a.test/x", "a.test\nb: c"] {
        assert!(
            propose(&advisor, get_endpoint(host)).await.is_err(),
            "{host}"
        );
    }
    // The range 64.0.0.0/2 ends with the loopback block, 127.0.0.0/8.
    for range in ["127.0.0.1", "0.0.0.0/0", "64.0.0.0/2", "::/0", "nonsense"] {
        assert!(
            propose(
                &advisor,
                json!({ "host": "a.test", "port": 1, "allowed_ips": [range] })
            )
            .await
            .is_err()
        );
    }
    assert!(advisor.proposals().is_empty());
}

#[tokio::test]
async fn a_proposal_whose_effect_changed_must_be_reviewed_again() {
    let (advisor, store) = new_advisor("", &[]);
    let id = propose(&advisor, get_endpoint("a.test")).await.unwrap();
    // Endpoints that overlap must agree on `tls: skip`. The proposed endpoint would now inherit it
    // and lose its rule, which is not what the stored review says.
    let other = "{ binaries: [{ path: /bin/b }], \
        endpoints: [{ host: a.test, port: 443, tls: skip }] }";
    store
        .apply(format!("version: 1\nnetwork_policies:\n  b: {other}\n"))
        .await
        .unwrap();
    assert!(
        advisor
            .approve(&id)
            .await
            .unwrap_err()
            .to_string()
            .contains("weir proposals show")
    );
    // Showing a proposal updates its review, after which it can be approved.
    assert!(
        advisor
            .show(&id)
            .await
            .unwrap()
            .to_string()
            .contains("send anything, unseen")
    );
    advisor.approve(&id).await.unwrap();
}

#[tokio::test]
async fn each_invalid_request_has_its_error_code() {
    // The comment needs escaping in JSON, and is long enough to be sent in several chunks.
    let policy = format!("version: 1 # {}\n", "\"é\\".repeat(3000));
    let (enabled, _) = new_advisor(&policy, &[]);
    assert_eq!(
        request_local(&enabled, "GET /v1/policy/current", "").await,
        (200, json!({ "format": "yaml", "policy_yaml": policy }))
    );
    let query = json!({ "host": "a.test", "port": 1, "rules": [{ "allow": { "method": "GET", "path": "/?a=b" } }] });
    let body_with = |operation: Value| json!({ "operations": [operation] }).to_string();
    let unnamed = json!({ "addRule": { "rule": { "endpoints": [get_endpoint("a.test")] } } });
    // In order, these have a query in a rule's path, no port, no `ruleName`, and no `addRule`.
    let invalid_operations = [
        operation(&query),
        operation(&json!({ "host": "a.test" })),
        unnamed,
        json!({ "removeRule": {} }),
    ];
    for body in invalid_operations
        .map(body_with)
        .into_iter()
        .chain(["{".into(), r#"{"operations":[]}"#.into()])
    {
        let (status, response) = request_local(&enabled, "POST /v1/proposals", &body).await;
        assert_eq!(
            (status, &response["error"]),
            (400, &json!("invalid_proposal")),
            "{body}"
        );
    }
    // A limit of zero turns policy.local off.
    let (disabled, _) = new_advisor("", &[("advisor.pending_proposals", "0")]);
    for (advisor, line, error) in [
        // The API calls a proposal a chunk.
        (&enabled, "GET /v1/proposals/none", "chunk_not_found"),
        (&enabled, "GET /v1/proposals/none/wait", "chunk_not_found"),
        // There is no route by which an agent could approve its own proposal.
        (&enabled, "POST /v1/proposals/none/approve", "not_found"),
        (&enabled, "DELETE /v1/denials", "not_found"),
        (&disabled, "GET /v1/denials", "feature_disabled"),
    ] {
        let (status, response) = request_local(advisor, line, "").await;
        assert_eq!((status, &response["error"]), (404, &json!(error)));
    }
}

#[tokio::test(start_paused = true)]
async fn a_long_poll_is_clamped() {
    let (advisor, _) = new_advisor("", &[]);
    let id = propose(&advisor, get_endpoint("a.test")).await.unwrap();
    // The timeout is 60 seconds by default, and is clamped to between 1 and 300.
    for (timeout, seconds) in [
        ("", 60),
        ("x", 60),
        ("0", 1),
        ("7", 7),
        ("300", 300),
        ("301", 300),
    ] {
        let started = Instant::now();
        let (status, state) = request_local(
            &advisor,
            &format!("GET /v1/proposals/{id}/wait?timeout={timeout}"),
            "",
        )
        .await;
        assert_eq!(
            (status, &state["timed_out"], started.elapsed().as_secs()),
            (200, &json!(true), seconds)
        );
    }
}

#[tokio::test]
async fn proposals_are_bounded() {
    let (advisor, _) = new_advisor("", &[]);
    let many = |count| {
        let operations: Vec<_> = (0..count)
            .map(|n| operation(&get_endpoint(&format!("h{n}.test"))))
            .collect();
        json!({ "operations": operations }).to_string()
    };
    // By default, a request may have 16 operations, and 16 proposals may be pending.
    let (_, too_many) = request_local(&advisor, "POST /v1/proposals", &many(17)).await;
    assert_eq!(too_many["limit"], "advisor.proposal_operations");
    let (_, accepted) = request_local(&advisor, "POST /v1/proposals", &many(16)).await;
    assert_eq!(accepted["accepted_chunks"], 16);
    assert!(
        propose(&advisor, get_endpoint("a.test"))
            .await
            .unwrap_err()
            .contains("advisor.pending_proposals")
    );

    let first = advisor.proposals();
    for proposal in &first {
        advisor.reject(&proposal.id, "").unwrap();
    }
    // A proposal may have 64 parts, and its one program counts as a part beside the ports.
    let ports = |count: u16| json!({ "host": "a.test", "ports": (1..=count).collect::<Vec<_>>() });
    assert!(
        propose(&advisor, ports(64))
            .await
            .unwrap_err()
            .contains("advisor.proposal_parts")
    );

    // The oldest decided proposal is kept until a 33rd is decided.
    for decided in 16..33 {
        assert!(advisor.show(&first[0].id).await.is_ok(), "{decided}");
        advisor
            .reject(&propose(&advisor, ports(63)).await.unwrap(), "")
            .unwrap();
    }
    assert_eq!(
        (
            advisor.proposals().len(),
            advisor.show(&first[0].id).await.is_ok()
        ),
        (32, false)
    );
}
