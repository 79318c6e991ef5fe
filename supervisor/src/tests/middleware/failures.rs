//! Each way in which a service can fail, under both modes of `on_error`.

use std::time::Duration;

use tokio::time::{Instant, sleep};
use weir_proto::middleware::header_mutation::Operation;
use weir_proto::middleware::web_socket_message_result::Replacement;
use weir_proto::middleware::*;

use super::guard::{Act, Guard, Outcome, Presence, in_session};
use super::{Bench, CLOSED, HOST, MIB, OPEN, OWN_WORDS, allow, replace};
use crate::tests::rig::{settle, timed};
use crate::tests::websocket::{TEXT, closed, frame};

#[derive(Clone, Copy, PartialEq, Debug)]
enum On {
    Request,
    Preflight,
    Message,
}

const ALL: &[On] = &[On::Request, On::Preflight, On::Message];

/// The stage fails with `cause` in the log, traffic follows `on_error`, and is inspected again once the service is well.
async fn fails(places: &[On], act: Act, delay: Duration, cause: &str) {
    for (on, mode) in places.iter().flat_map(|on| [(*on, CLOSED), (*on, OPEN)]) {
        let mut bench = Bench::new(&[mode]).await;
        let guard = bench.guards[0].clone();
        let socket = if on == On::Message { Some(bench.socket().await) } else { None };
        guard.script().delay = delay;
        match on {
            On::Preflight => guard.script().preflight = act.clone(),
            On::Request | On::Message => guard.script().act = act.clone(),
        }
        match (on, socket) {
            (On::Request, _) => match bench.post("sent").await {
                Ok((head, body)) => assert!(mode == OPEN && body == "sent" && !head.contains("x-open"), "{cause}"),
                Err((status, json)) => {
                    assert_eq!((mode, status, &json["error"]), (CLOSED, 403, &"middleware_failed".into()), "{cause}");
                }
            },
            (_, None) if mode == CLOSED => assert_eq!(bench.no_socket("").await.1["error"], "middleware_failed"),
            (_, None) => drop(bench.socket().await),
            (_, Some(mut socket)) if mode == CLOSED => {
                socket.0.send(frame(TEXT, "sent")).await;
                closed(&mut socket, 1008).await;
            }
            (_, Some((mut client, mut origin))) => {
                client.send(frame(TEXT, "sent")).await;
                origin.expect(frame(TEXT, "sent")).await;
                assert_eq!(bench.in_use("middleware.sessions"), 0, "its last stage is disabled");
                guard.answers(replace("new"));
                client.send(frame(TEXT, "again")).await;
                origin.expect(frame(TEXT, "again")).await;
            }
        }
        recovers(&mut bench, &guard).await;
        let log = bench.end().await;
        assert!(log.contains(&format!("\"middleware_failed: {cause}\"")), "{on:?}, {mode}, {cause}: {log}");
        assert_eq!(log.contains("Detection Finding"), mode == OPEN, "{log}");
    }
}

async fn recovers(bench: &mut Bench, guard: &Guard) {
    guard.script().delay = Duration::ZERO;
    guard.script().preflight = Act::Answer(allow());
    guard.answers(replace("new"));
    assert_eq!(bench.arrives("sent").await, Ok("new".into()));
    let (mut client, mut origin) = bench.socket().await;
    client.send(frame(TEXT, "sent")).await;
    origin.expect(frame(TEXT, "new")).await;
}

async fn refused(places: &[On], result: HttpRequestResult, cause: &str) {
    fails(places, Act::Answer(result), Duration::ZERO, cause).await;
}

pub(super) fn write(name: &str, value: &str) -> HeaderMutation {
    let header = WriteHeader { name: name.into(), value: value.into(), on_existing: 1 };
    HeaderMutation { operation: Some(Operation::Write(header)) }
}

pub(super) fn remove(name: &str) -> HeaderMutation {
    HeaderMutation { operation: Some(Operation::Remove(RemoveHeader { name: name.into() })) }
}

#[tokio::test(start_paused = true)]
async fn a_service_that_dies_errs_or_says_nothing() {
    fails(ALL, Act::Die, Duration::ZERO, "external_service_error").await;
    fails(ALL, Act::Error, Duration::ZERO, "external_service_error").await;
    fails(ALL, Act::Silence, Duration::ZERO, "middleware_timeout").await;
    fails(ALL, Act::Answer(replace("late")), Duration::from_millis(501), "middleware_timeout").await;
    refused(ALL, HttpRequestResult { decision: 0, ..replace("new") }, "invalid_response_decision").await;
}

#[tokio::test(start_paused = true)]
async fn a_service_that_is_down_at_start_is_used_once_it_is_up() {
    for mode in [CLOSED, OPEN] {
        let mut bench = Bench::new(&[mode]).await;
        let guard = bench.guards[0].clone();
        guard.script().presence = Presence::Down;
        assert!(matches!(&bench.register("").await[..], [(cause, false)] if cause.contains("connection refused")));
        assert_eq!(bench.arrives("sent").await, if mode == OPEN { Ok("sent".into()) } else { Err(403) });
        match mode {
            OPEN => drop(bench.socket().await),
            _ => assert_eq!(bench.no_socket("").await.0, 403),
        }
        guard.script().presence = Presence::Up;
        recovers(&mut bench, &guard).await;
        assert!(bench.end().await.contains("middleware_failed: binding_not_described"));
    }
}

#[tokio::test(start_paused = true)]
async fn a_result_out_of_sequence() {
    let send = async |on, outcome, cause| fails(&[on], Act::Send(vec![outcome]), Duration::ZERO, cause).await;
    for sequence in [None, Some(0), Some(2)] {
        send(On::Message, in_session(replace("new"), sequence), "response_out_of_sequence").await;
    }
    send(On::Preflight, in_session(allow(), Some(1)), "response_out_of_sequence").await;
    let replacement = Some(Replacement::Binary("new".into()));
    let binary = WebSocketMessageResult { sequence: 1, decision: 1, replacement, ..<_>::default() };
    send(On::Message, Outcome::MessageResult(binary), "response_replacement_binary").await;
}

#[tokio::test(start_paused = true)]
async fn a_bad_mutation_spoils_the_whole_result() {
    for (bad, cause) in [
        (remove("Authorization"), "header_mutation_protected_header"),
        (write("host", "other.test"), "header_mutation_protected_header"),
        (write("x-api-key", OWN_WORDS), "header_mutation_invalid"),
        (write("x-openshell-middleware-a", "a\r\nb: c"), "header_mutation_invalid"),
    ] {
        let header_mutations = vec![write("x-openshell-middleware-b", "b"), bad];
        refused(&[On::Request], HttpRequestResult { header_mutations, ..replace("new") }, cause).await;
    }
}

#[tokio::test(start_paused = true)]
async fn each_part_of_a_result_is_bounded() {
    type Fill = fn(&mut HttpRequestResult, usize);
    fn text(length: usize) -> String {
        "x".repeat(length)
    }
    let request = &[On::Request][..];
    let parts: [(&[On], usize, &str, Fill); 8] = [
        (ALL, 4096, "response_reason_over_capacity", |result, n| result.reason = text(n)),
        (ALL, 64, "response_reason_code_invalid", |result, n| result.reason_code = text(n)),
        (ALL, 32, "response_findings_over_capacity", |result, n| result.findings = vec![<_>::default(); n]),
        (ALL, 4096, "response_finding_over_capacity", |result, n| {
            result.findings = vec![Finding { label: text(n - 3), ..<_>::default() }];
        }),
        (ALL, 64, "response_metadata_count_over_capacity", |result, n| {
            result.metadata = (0..n).map(|key| (key.to_string(), OWN_WORDS.into())).collect();
        }),
        (ALL, 32_768, "response_metadata_bytes_over_capacity", |result, n| {
            result.metadata = [("a".into(), text(100)), ("b".into(), text(n - 102))].into();
        }),
        (request, 64, "header_mutation_count_over_capacity", |result, n| {
            result.header_mutations = vec![remove("a"); n]
        }),
        (request, 32_768, "header_mutation_bytes_over_capacity", |result, n| {
            result.header_mutations = vec![remove("a"), write("x-openshell-middleware-a", &text(n - 25))];
        }),
    ];
    for (places, most, cause, fill) in parts {
        let [fits, past] = [most, most + 1].map(|amount| {
            let mut result = replace("new");
            fill(&mut result, amount);
            result
        });
        let mut bench = Bench::new(&[CLOSED]).await;
        bench.guards[0].script().preflight = Act::Answer(fits.clone());
        bench.guards[0].answers(fits);
        assert_eq!(bench.arrives("sent").await, Ok("new".into()), "{cause}");
        let (mut client, mut origin) = bench.socket().await;
        client.send(frame(TEXT, "sent")).await;
        origin.expect(frame(TEXT, "new")).await;
        refused(places, past, cause).await;
    }
    refused(ALL, HttpRequestResult { reason_code: OWN_WORDS.into(), ..allow() }, "response_reason_code_invalid").await;

    // Beside its reason, this result has 7 bytes. At the bound it is read, and its reason found too long.
    let of_size = |size: usize| HttpRequestResult { reason: text(size - 7), ..allow() };
    refused(request, of_size(4_493_376), "response_reason_over_capacity").await;
    refused(ALL, of_size(4_493_377), "response_envelope_over_capacity").await;
}

#[tokio::test(start_paused = true)]
async fn a_payload_is_bounded_in_and_out() {
    for (keys, most) in [("", 4 * MIB), ("max_payload_bytes = 1000", 1000)] {
        let [sent, new, past] = [("a", most), ("b", most), ("c", most + 1)].map(|(byte, size)| byte.repeat(size));
        for mode in [CLOSED, OPEN] {
            let mut bench = Bench::with(&[mode], keys, &[]).await;
            let unchanged = |body: &str| if mode == OPEN { Ok(body.to_owned()) } else { Err(403) };
            bench.guards[0].answers(replace(&new));
            assert!(bench.arrives(&sent).await == Ok(new.clone()) && bench.arrives(&past).await == unchanged(&past));
            assert!(matches!(&bench.guards[0].script().requests[..], [only] if only.body == sent));

            let start = format!("POST / HTTP/1.1\r\nHost: {HOST}\r\nTransfer-Encoding: chunked\r\n\r\n");
            let chunked = bench.start_raw(HOST, format!("{start}{:x}\r\n{past}\r\n0\r\n\r\n", past.len())).await;
            assert_eq!(bench.finish(chunked).await.err().unwrap().1["limit"], "middleware.payload_bytes");

            bench.guards[0].answers(replace(&past));
            assert_eq!(bench.arrives("sent").await, unchanged("sent"));
            let log = bench.end().await;
            assert!(log.contains("request_body_over_capacity") && log.contains("response_body_over_capacity"));
        }
    }
    refused(&[On::Message], replace(&"c".repeat(4 * MIB + 1)), "response_message_over_capacity").await;
}

#[tokio::test(start_paused = true)]
async fn a_stage_gets_the_least_of_its_timeouts() {
    for (operator, binding, policy, millis) in [
        ("", "", "", 500),
        ("", "30s", "", 500),
        ("", "10ms", "", 10),
        ("timeout = '2s'", "", "", 2000),
        ("timeout = '2s'", "3s", "", 2000),
        ("timeout = '2s'", "1500ms", "", 1500),
        ("timeout = '2s'", "1500ms", "limits: { middleware.stage_timeout: 100ms }", 100),
    ] {
        let mut bench = Bench::new(&[CLOSED]).await;
        bench.guards[0].script().manifest.bindings[0].timeout = binding.into();
        bench.policy += policy;
        assert_eq!(bench.register(operator).await, []);
        bench.guards[0].script().delay = Duration::from_millis(millis - 1);
        assert_eq!(bench.arrives("sent").await, Ok("sent".into()));
        bench.guards[0].script().act = Act::Silence;
        let began = Instant::now();
        assert_eq!(bench.post("sent").await.unwrap_err().1["limit"], "middleware.stage_timeout");
        assert_eq!(began.elapsed(), Duration::from_millis(millis));
    }
}

#[tokio::test(start_paused = true)]
async fn a_preflight_takes_a_second_at_most() {
    let mut bench = Bench::with(&[CLOSED; 3], "timeout = '30s'", &[]).await;
    bench.guards.iter().for_each(|guard| guard.script().delay = Duration::from_millis(999));
    drop(bench.socket().await);
    bench.guards[1].script().delay = Duration::from_millis(1001);
    let ((status, json), seconds) = timed(bench.no_socket("")).await;
    assert_eq!((status, seconds, &json["middleware"]), (403, 1, &"s1".into()));
    assert_eq!(json["limit"], "middleware.preflight_timeout");
    bench.end().await;
}

#[tokio::test(start_paused = true)]
async fn connecting_ends_after_5_seconds() {
    let mut bench = Bench::new(&[CLOSED]).await;
    bench.guards[0].script().presence = Presence::Lost;
    let (setbacks, seconds) = timed(bench.register("timeout = '30s'")).await;
    assert!(seconds == 5 && setbacks[0].0.contains("middleware.connect_timeout"), "{setbacks:?}");
    assert_eq!(timed(bench.arrives("sent")).await, (Err(403), 5));
    bench.guards[0].script().presence = Presence::Up;
    assert_eq!(bench.arrives("sent").await, Ok("sent".into()));
}

#[tokio::test(start_paused = true)]
async fn a_frozen_service_is_found_by_its_pings() {
    let mut bench = Bench::new(&[CLOSED]).await;
    settle().await;
    bench.guards[0].script().freeze.notify_waiters();
    sleep(Duration::from_secs(29)).await;
    assert_eq!(bench.arrives("sent").await, Err(403));
    sleep(Duration::from_secs(1)).await;
    assert_eq!(bench.arrives("sent").await, Ok("sent".into()));
    sleep(Duration::from_secs(600)).await;
    assert_eq!(bench.arrives("sent").await, Ok("sent".into()));
    assert_eq!((bench.guards[0].script().connections.len(), bench.rig.reading("middleware.ping_timeout").hits), (2, 1));
}

#[tokio::test(start_paused = true)]
async fn a_manifest_must_fit_the_contract_and_the_registration() {
    type Change = fn(&mut MiddlewareManifest);
    let changes: [(&str, bool, Change); 9] = [
        ("no binding", true, |manifest| manifest.bindings.clear()),
        ("twice", true, |manifest| manifest.bindings[1].operation = 1),
        ("unknown operation", true, |manifest| manifest.bindings[1].operation = 9),
        ("PRE_CREDENTIALS", true, |manifest| manifest.bindings[1].phase = 2),
        ("between 1 and 4 MiB", true, |manifest| manifest.bindings[1].max_payload_bytes += 1),
        ("less than the registration's", true, |manifest| manifest.bindings[1].max_payload_bytes -= 1),
        ("10ms and 30s", true, |manifest| manifest.bindings[1].timeout = "9ms".into()),
        ("10ms and 30s", true, |manifest| manifest.bindings[1].timeout = "31s".into()),
        ("middleware.manifest_bytes", false, |manifest| manifest.name = "x".repeat(65_537 - 26)),
    ];
    for (cause, is_mistake, change) in changes {
        let mut bench = Bench::new(&[CLOSED]).await;
        change(&mut bench.guards[0].script().manifest);
        let setbacks = bench.register("").await;
        assert!(
            matches!(&setbacks[..], [one] if one.0.contains(cause) && one.1 == is_mistake),
            "{cause}: {setbacks:?}"
        );
        assert_eq!(bench.arrives("sent").await, Err(403));
    }
    let mut bench = Bench::new(&[CLOSED]).await;
    bench.guards[0].script().manifest.name = "x".repeat(65_536 - 26);
    assert_eq!(bench.register("").await, []);
    bench.guards[0].script().accepts_config = false;
    assert_eq!(bench.register("").await, [("the service does not accept the entry's `config`".into(), true)]);
    assert_eq!(bench.arrives("sent").await, Err(403));
    assert!(bench.end().await.contains("config_rejected"));
}
