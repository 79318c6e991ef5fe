//! `--learn`, `--ask` and policy.local, as a client meets them.

use std::path::PathBuf;
use std::pin::Pin;
use std::sync::Arc;

use weir_advisor::{Advisor, Answer, Book, Mode, Surroundings};

use super::rig::{Peer, Rig, get, settle, timed};
use crate::listen::Door;

const ENDPOINTS: &str = "[{ host: rest.test, port: 80, protocol: rest, enforcement: enforce, access: read-only,
    deny_rules: [{ path: /secret }] }]";
const CALL: &str = r#"{"jsonrpc":"2.0","id":7,"method":"tools/call","params":{"name":"send"}}"#;

/// An empty policy that nobody may change.
struct Blank;

impl Book for Blank {
    fn text(&self) -> Arc<str> {
        "".into()
    }

    fn file(&self) -> Option<PathBuf> {
        None
    }

    fn surroundings(&self) -> Surroundings {
        Surroundings::default()
    }

    fn check(&self, _: &str) -> Result<(), String> {
        Ok(())
    }

    fn amend(&self, _: String) -> Pin<Box<dyn Future<Output = Result<(), String>> + Send + '_>> {
        Box::pin(async { Err("read-only".into()) })
    }
}

fn rig(mode: Option<Mode>, figures: &[(&str, &str)]) -> (Rig, Arc<Advisor>) {
    let rig = Rig::with_endpoints(ENDPOINTS, figures);
    let advisor = Arc::clone(rig.supervisor.advisor());
    advisor.open(Blank);
    mode.into_iter().for_each(|mode| advisor.begin(mode));
    (rig, advisor)
}

/// A client of the proxy that has sent a head with this length, and then `body`.
async fn sent(rig: &Rig, line: &str, length: usize, body: &str) -> Peer {
    let mut client = rig.enter(Door::Proxy);
    let host = line.split('/').nth(2).unwrap();
    let fields = format!("Content-Type: application/json\r\nContent-Length: {length}\r\nConnection: close");
    client.send(format!("{line} HTTP/1.1\r\nHost: {host}\r\n{fields}\r\n\r\n{body}")).await;
    settle().await;
    client
}

async fn answer(advisor: &Advisor, answer: Answer) -> Result<String, String> {
    settle().await;
    advisor.answer(&advisor.questions()[0].id, answer).await
}

#[tokio::test(start_paused = true)]
async fn nothing_is_resolved_until_a_person_allows_it_and_once_is_once() {
    let (mut rig, advisor) = rig(Some(Mode::Ask), &[]);
    let mut client = rig.connect("new.test").await;
    client.send(get("new.test")).await;
    assert!(answer(&advisor, Answer::Always).await.is_err());
    assert!(!rig.has_dialled().await && rig.lookups.lock().unwrap().is_empty());
    answer(&advisor, Answer::Once).await.unwrap();
    let mut origin = rig.origin().await;
    assert_eq!(origin.head().await, get("new.test"));
    origin.send("HTTP/1.1 204 No Content\r\n\r\n").await;
    assert!(client.head().await.starts_with("HTTP/1.1 204"));

    client.send(get("new.test")).await;
    answer(&advisor, Answer::No("use the mirror".into())).await.unwrap();
    let (status, document) = client.refusal().await;
    assert!(status == 403 && document["message"].as_str().unwrap().contains("use the mirror"), "{document}");
    assert!(origin.is_quiet().await && !rig.supervisor.summary().to_string().contains("mirror"));
}

#[tokio::test(start_paused = true)]
async fn a_question_ends_as_a_denial_or_with_its_client() {
    let (rig, advisor) = rig(Some(Mode::Ask), &[]);
    let mut patient = sent(&rig, "PUT http://rest.test/", 0, "").await;
    drop(sent(&rig, "DELETE http://rest.test/", 0, "").await);
    settle().await;
    assert_eq!(advisor.questions().len(), 1);
    assert_eq!(timed(patient.refused_by()).await, ((403, "advisor.answer_wait".into()), 119));

    let mut caller = sent(&rig, "POST http://new.test/mcp", CALL.len(), CALL).await;
    assert_eq!(advisor.questions()[0].asked, "POST new.test:80/mcp, to call the tool send");
    answer(&advisor, Answer::No("not today".into())).await.unwrap();
    let reply = caller.rest().await;
    assert!(reply.starts_with("HTTP/1.1 200") && reply.contains("not today") && reply.contains(r#""id":7"#), "{reply}");
    assert_eq!(rig.reading("advisor.body_bytes").in_use, 0);
}

#[tokio::test(start_paused = true)]
async fn neither_mode_gets_round_a_deny_rule_or_opens_this_machine() {
    for mode in [Mode::Learn, Mode::Ask] {
        let (rig, advisor) = rig(Some(mode), &[]);
        for url in ["rest.test/secret", "host.openshell.internal:8080/", "127.0.0.1:8080/", "localhost:8080/"] {
            let mut client = sent(&rig, &format!("GET http://{url}"), 0, "").await;
            assert!(advisor.questions().is_empty());
            assert_eq!(client.refusal().await.0, 403);
        }
        assert_eq!((rig.has_dialled().await, advisor.learnt().unwrap().passed), (false, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn a_silent_client_is_asked_about_as_a_connection() {
    let (mut rig, advisor) = rig(Some(Mode::Ask), &[]);
    let mut client = rig.enter(Door::Proxy);
    client.send("CONNECT db.test:3306 HTTP/1.1\r\n\r\n").await;
    client.head().await;
    assert_eq!(timed(advisor.changes().changed()).await.1, 1);
    answer(&advisor, Answer::Once).await.unwrap();
    rig.origin().await.send("hello").await;
    client.expect("hello").await;
}

#[tokio::test(start_paused = true)]
async fn a_slow_client_is_learnt_by_its_request_and_a_silent_one_as_a_connection() {
    let (mut rig, advisor) = rig(Some(Mode::Learn), &[]);
    let mut peers = Vec::new();
    for host in ["db.test", "slow.test"] {
        let mut client = rig.enter(Door::Proxy);
        client.send(format!("CONNECT {host}:81 HTTP/1.1\r\n\r\n")).await;
        client.head().await;
        peers.push((client, rig.origin().await));
    }
    peers[0].1.send("hello").await;
    peers[0].0.expect("hello").await;
    peers[1].0.send(get("slow.test:81")).await;
    assert_eq!(rig.origin().await.head().await, get("slow.test:81"));
    let learnt = advisor.learnt().unwrap();
    assert_eq!(learnt.warnings, ["no rule judges what is sent to db.test"]);
    assert!(learnt.text.contains("{ method: GET, path: / }"), "{}", learnt.text);
}

#[tokio::test(start_paused = true)]
async fn held_bodies_have_a_share_of_their_own() {
    let (rig, _) = rig(Some(Mode::Learn), &[("advisor.body_bytes", "4MiB")]);
    let mut first = sent(&rig, "POST http://new.test/", 4 << 20, "{").await;
    let mut second = sent(&rig, "POST http://new.test/", 1, "1").await;
    tokio::time::sleep(std::time::Duration::from_secs(20)).await;
    first.send(" ").await;
    assert_eq!(second.refused_by().await, (503, "advisor.body_bytes".into()));
}

#[tokio::test(start_paused = true)]
async fn a_local_body_is_bounded_in_size_and_time() {
    let (rig, _) = rig(None, &[]);
    let line = "POST http://policy.local/v1/proposals";
    let mut full = sent(&rig, line, 65_536, &" ".repeat(65_536)).await;
    assert_eq!(full.refusal().await.1["error"], "invalid_proposal");
    assert_eq!(sent(&rig, line, 65_537, "").await.refused_by().await, (413, "advisor.local_body_bytes".into()));
    let stalled = async { sent(&rig, line, 2, "{").await.refused_by().await };
    assert_eq!(timed(stalled).await, ((408, "advisor.local_read".into()), 15));
    for line in ["GET http://policy.local:81/v1/denials", "GET https://policy.local/v1/denials"] {
        assert_eq!(sent(&rig, line, 0, "").await.refusal().await.1["error"], "invalid_policy_local_scheme");
    }
    assert!(rig.lookups.lock().unwrap().is_empty());
}

#[tokio::test(start_paused = true)]
async fn pollers_and_local_requests_have_budgets_of_their_own() {
    let (rig, advisor) = rig(None, &[("advisor.pollers", "1"), ("advisor.local_requests", "1")]);
    let body = r#"{"operations":[{"addRule":{"ruleName":"a","rule":{"endpoints":[{"host":"a.test","port":1}]}}}]}"#;
    let post = "POST http://policy.local/v1/proposals";
    assert_eq!(sent(&rig, post, body.len(), body).await.refusal().await.0, 202);
    let wait = format!("GET http://policy.local/v1/proposals/{}/wait", advisor.proposals()[0].id);
    let (poller, _slow) = (sent(&rig, &wait, 0, "").await, sent(&rig, post, 2, "{").await);
    assert_eq!(sent(&rig, &wait, 0, "").await.refused_by().await, (503, "advisor.pollers".into()));
    assert_eq!(sent(&rig, post, 0, "").await.refused_by().await, (503, "advisor.local_requests".into()));
    drop(poller);
    settle().await;
    assert_eq!(rig.reading("advisor.pollers").in_use, 0);
}
