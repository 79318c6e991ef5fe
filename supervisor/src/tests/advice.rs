//! These tests cover `--learn`, `--ask` and policy.local, from the point of view of a client.
//!
//! For traffic that has no rule, `--learn` allows it and records a rule, and `--ask` asks the user.
//! policy.local is the supervisor's own API, at which a client proposes rules. The advisor
//! implements all three.

use std::path::PathBuf;
use std::pin::Pin;
use std::sync::Arc;

use weir_advisor::{Advisor, AdvisorMode, Answer, OperatorContext, PolicyStore};

use super::harness::{Peer, TestHarness, get_request, run_until_idle, seconds_taken};
use crate::ListenerKind;

const ENDPOINTS: &str =
    "[{ host: rest.test, port: 80, protocol: rest, enforcement: enforce, access: read-only,
    deny_rules: [{ path: /secret }] }]";
const TOOL_CALL: &str =
    r#"{"jsonrpc":"2.0","id":7,"method":"tools/call","params":{"name":"send"}}"#;

/// This store has an empty policy, and rejects every change.
struct ReadOnlyPolicyStore;

impl PolicyStore for ReadOnlyPolicyStore {
    fn text(&self) -> Arc<str> {
        "".into()
    }

    fn file(&self) -> Option<PathBuf> {
        None
    }

    fn operator_context(&self) -> OperatorContext {
        OperatorContext::default()
    }

    fn validate(&self, _: &str) -> Result<(), weir_advisor::PolicyStoreError> {
        Ok(())
    }

    fn apply(
        &self,
        _: String,
    ) -> Pin<Box<dyn Future<Output = Result<(), weir_advisor::PolicyStoreError>> + Send + '_>> {
        Box::pin(async { Err("read-only".into()) })
    }
}

fn harness_with_advisor(
    mode: Option<AdvisorMode>,
    limits: &[(&str, &str)],
) -> (TestHarness, Arc<Advisor>) {
    let harness = TestHarness::with_endpoints(ENDPOINTS, limits);
    let advisor = Arc::clone(harness.supervisor.advisor());
    advisor.set_policy_store(ReadOnlyPolicyStore);
    if let Some(mode) = mode {
        advisor.set_mode(mode);
    }
    (harness, advisor)
}

/// Sends the proxy a request that declares a body of `length` bytes, followed by `body`, which may
/// be shorter.
async fn send_request(harness: &TestHarness, line: &str, length: usize, body: &str) -> Peer {
    let mut client = harness.open_connection(ListenerKind::Proxy);
    let host = line.split('/').nth(2).unwrap();
    let headers = format!(
        "Content-Type: application/json\r\nContent-Length: {length}\r\n\
         Connection: close"
    );
    client
        .send(format!(
            "{line} HTTP/1.1\r\nHost: {host}\r\n{headers}\r\n\r\n{body}"
        ))
        .await;
    run_until_idle().await;
    client
}

async fn answer_first_question(advisor: &Advisor, answer: Answer) -> Result<String, String> {
    run_until_idle().await;
    advisor
        .answer(&advisor.questions()[0].id, answer)
        .await
        .map_err(|error| error.to_string())
}

#[tokio::test(start_paused = true)]
async fn nothing_is_resolved_until_the_user_allows_it_and_once_covers_one_request() {
    let (mut harness, advisor) = harness_with_advisor(Some(AdvisorMode::Ask), &[]);
    let mut client = harness.connect("new.test").await;
    client.send(get_request("new.test")).await;
    // `Always` has to add a rule to the policy, which the store rejects, so the question stays
    // open.
    assert!(
        answer_first_question(&advisor, Answer::Always)
            .await
            .is_err()
    );
    assert!(!harness.has_dialed().await && harness.lookups.lock().unwrap().is_empty());
    answer_first_question(&advisor, Answer::Once).await.unwrap();
    let mut upstream = harness.accept_upstream().await;
    assert_eq!(upstream.read_head().await, get_request("new.test"));
    upstream.send("HTTP/1.1 204 No Content\r\n\r\n").await;
    assert!(client.read_head().await.starts_with("HTTP/1.1 204"));

    client.send(get_request("new.test")).await;
    answer_first_question(&advisor, Answer::No("use the mirror".into()))
        .await
        .unwrap();
    let (status, document) = client.read_error().await;
    assert!(
        status == 403
            && document["message"]
                .as_str()
                .unwrap()
                .contains("use the mirror"),
        "{document}"
    );
    // The user's reason goes to the client, and is not recorded.
    assert!(upstream.is_silent().await && !harness.summary().contains("mirror"));
}

#[tokio::test(start_paused = true)]
async fn a_question_ends_on_timeout_denial_or_disconnect() {
    let (harness, advisor) = harness_with_advisor(Some(AdvisorMode::Ask), &[]);
    // The endpoint is read-only, so both requests raise a question. The second one's client
    // disconnects, which withdraws its question.
    let mut waiting_client = send_request(&harness, "PUT http://rest.test/", 0, "").await;
    drop(send_request(&harness, "DELETE http://rest.test/", 0, "").await);
    run_until_idle().await;
    assert_eq!(advisor.questions().len(), 1);
    // The wait is 120 seconds, of which a few milliseconds have already passed.
    assert_eq!(
        seconds_taken(waiting_client.expect_limit_error(403, "advisor.answer_wait")).await,
        119
    );

    let mut caller = send_request(
        &harness,
        "POST http://new.test/mcp",
        TOOL_CALL.len(),
        TOOL_CALL,
    )
    .await;
    assert_eq!(
        advisor.questions()[0].request,
        "POST new.test:80/mcp, to call the tool send"
    );
    answer_first_question(&advisor, Answer::No("not today".into()))
        .await
        .unwrap();
    let reply = caller.read_to_end().await;
    // A denied tool call gets status 200 and a JSON-RPC error with the call's id.
    assert!(
        reply.starts_with("HTTP/1.1 200")
            && reply.contains("not today")
            && reply.contains(r#""id":7"#),
        "{reply}"
    );
    assert_eq!(harness.meter("advisor.body_bytes").in_use, 0);
}

#[tokio::test(start_paused = true)]
async fn neither_mode_bypasses_a_deny_rule_or_opens_loopback() {
    for mode in [AdvisorMode::Learn, AdvisorMode::Ask] {
        let (harness, advisor) = harness_with_advisor(Some(mode), &[]);
        // The first URL matches the deny rule. The others all lead to the host's loopback
        // interface.
        for url in [
            "rest.test/secret",
            "host.openshell.internal:8080/",
            "127.0.0.1:8080/",
            "localhost:8080/",
        ] {
            let mut client = send_request(&harness, &format!("GET http://{url}"), 0, "").await;
            assert!(advisor.questions().is_empty());
            assert_eq!(client.read_error_status().await, 403);
        }
        assert_eq!(
            (
                harness.has_dialed().await,
                advisor.learned_policy().unwrap().requests_allowed
            ),
            (false, 0)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_silent_client_is_asked_about_as_a_connection() {
    let (mut harness, advisor) = harness_with_advisor(Some(AdvisorMode::Ask), &[]);
    let mut client = harness.open_connection(ListenerKind::Proxy);
    client.send("CONNECT db.test:3306 HTTP/1.1\r\n\r\n").await;
    client.read_head().await;
    // After one second of silence (`advisor.first_bytes`), the server is assumed to speak first.
    assert_eq!(seconds_taken(advisor.changes().changed()).await, 1);
    answer_first_question(&advisor, Answer::Once).await.unwrap();
    harness.accept_upstream().await.send("hello").await;
    client.expect("hello").await;
}

#[tokio::test(start_paused = true)]
async fn a_slow_client_is_learned_by_its_request_and_a_silent_one_as_a_connection() {
    let (mut harness, advisor) = harness_with_advisor(Some(AdvisorMode::Learn), &[]);
    let mut connect = async |host: &str| {
        let client = harness.connect(host).await;
        (client, harness.accept_upstream().await)
    };
    // Both clients stay silent until their upstreams are dialed. A whole connection is learned,
    // with a warning, only if it is then relayed as something other than HTTP.
    let (mut silent_client, mut greeting_upstream) = connect("db.test:81").await;
    let (mut slow_client, _silent_upstream) = connect("slow.test:81").await;

    greeting_upstream.send("hello").await;
    silent_client.expect("hello").await;
    slow_client.send(get_request("slow.test:81")).await;
    assert_eq!(
        harness.accept_upstream().await.read_head().await,
        get_request("slow.test:81")
    );
    let learned = advisor.learned_policy().unwrap();
    assert_eq!(
        learned.warnings,
        ["no rule applies to what is sent to db.test"]
    );
    assert!(
        learned.text.contains("{ method: GET, path: / }"),
        "{}",
        learned.text
    );
}

#[tokio::test(start_paused = true)]
async fn advisor_bodies_have_their_own_memory_share() {
    let (harness, _) =
        harness_with_advisor(Some(AdvisorMode::Learn), &[("advisor.body_bytes", "4MiB")]);
    let mut first = send_request(&harness, "POST http://new.test/", 4 << 20, "{").await;
    let mut second = send_request(&harness, "POST http://new.test/", 1, "1").await;
    // The first body has reserved the whole share. One more byte keeps it from timing out before
    // the second does.
    tokio::time::sleep(std::time::Duration::from_secs(20)).await;
    first.send(" ").await;
    second.expect_limit_error(503, "advisor.body_bytes").await;
}

#[tokio::test(start_paused = true)]
async fn a_policy_local_body_is_bounded_in_size_and_time() {
    let (harness, _) = harness_with_advisor(None, &[]);
    let line = "POST http://policy.local/v1/proposals";
    // A body may have 64 KiB and take 15 seconds. This one is read, and fails only as a proposal.
    let mut full = send_request(&harness, line, 65_536, &" ".repeat(65_536)).await;
    assert_eq!(full.read_error_body().await["error"], "invalid_proposal");
    send_request(&harness, line, 65_537, "")
        .await
        .expect_limit_error(413, "advisor.local_body_bytes")
        .await;
    let stalled = async {
        send_request(&harness, line, 2, "{")
            .await
            .expect_limit_error(408, "advisor.local_read")
            .await
    };
    assert_eq!(seconds_taken(stalled).await, 15);
    // policy.local is served only on port 80 and without TLS.
    for line in [
        "GET http://policy.local:81/v1/denials",
        "GET https://policy.local/v1/denials",
    ] {
        assert_eq!(
            send_request(&harness, line, 0, "")
                .await
                .read_error_body()
                .await["error"],
            "invalid_policy_local_scheme"
        );
    }
    assert!(harness.lookups.lock().unwrap().is_empty());
}

#[tokio::test(start_paused = true)]
async fn pollers_and_local_requests_have_budgets_of_their_own() {
    let (harness, advisor) = harness_with_advisor(
        None,
        &[("advisor.pollers", "1"), ("advisor.local_requests", "1")],
    );
    let body = concat!(
        r#"{"operations":[{"addRule":{"ruleName":"a","#,
        r#""rule":{"endpoints":[{"host":"a.test","port":1}]}}}]}"#
    );
    let post = "POST http://policy.local/v1/proposals";
    assert_eq!(
        send_request(&harness, post, body.len(), body)
            .await
            .read_error_status()
            .await,
        202
    );
    let wait = format!(
        "GET http://policy.local/v1/proposals/{}/wait",
        advisor.proposals()[0].id
    );
    // A long poll counts only as a poller, so the stalled POST can take the one request permit.
    let poller = send_request(&harness, &wait, 0, "").await;
    let _slow = send_request(&harness, post, 2, "{").await;
    send_request(&harness, &wait, 0, "")
        .await
        .expect_limit_error(503, "advisor.pollers")
        .await;
    send_request(&harness, post, 0, "")
        .await
        .expect_limit_error(503, "advisor.local_requests")
        .await;
    drop(poller);
    run_until_idle().await;
    assert_eq!(harness.meter("advisor.pollers").in_use, 0);
}
