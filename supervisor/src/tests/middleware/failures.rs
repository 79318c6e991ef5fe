//! These tests cover each way in which a middleware service can fail, under both modes of
//! `on_error`.
//!
//! When the service of a stage (one middleware entry of the policy) fails, `fail_open` lets the
//! traffic pass and `fail_closed` denies it.

use std::time::Duration;

use tokio::time::{Instant, sleep};
use weir_proto::middleware::web_socket_message_result::Replacement;
use weir_proto::middleware::*;

use super::harness::{FAIL_CLOSED, FAIL_OPEN, HOST, MIB, MiddlewareHarness};
use super::mock_service::{
    Availability, Behavior, MAX_ENVELOPE_BYTES, MockService, Outcome, session_result,
};
use super::results::{SERVICE_TEXT, allow, remove_header, replace, write_header};
use crate::tests::harness::{run_until_idle, timed};
use crate::tests::websocket_peers::POLICY_VIOLATION;

/// The call to the service at which a failure is injected.
#[derive(Clone, Copy, PartialEq, Debug)]
enum Hook {
    Request,
    Preflight,
    Message,
}

const ALL_HOOKS: &[Hook] = &[Hook::Request, Hook::Preflight, Hook::Message];

/// Asserts that the stage fails with `cause` in the log, that traffic follows `on_error`, and that
/// the stage recovers.
async fn assert_stage_fails(hooks: &[Hook], behavior: Behavior, delay: Duration, cause: &str) {
    for (hook, mode) in hooks
        .iter()
        .flat_map(|hook| [(*hook, FAIL_CLOSED), (*hook, FAIL_OPEN)])
    {
        let mut harness = MiddlewareHarness::new(&[mode]).await;
        let service = harness.services[0].clone();
        let socket = if hook == Hook::Message {
            Some(harness.open_websocket().await)
        } else {
            None
        };
        service.script().delay = delay;
        match hook {
            Hook::Preflight => service.script().preflight = behavior.clone(),
            Hook::Request | Hook::Message => service.script().behavior = behavior.clone(),
        }
        match (hook, socket) {
            (Hook::Request, _) => match harness.post("sent").await {
                Ok((head, body)) => assert!(
                    // Nothing of a failed result applies, not even its `x-openshell-middleware-`
                    // headers.
                    mode == FAIL_OPEN && body == "sent" && !head.contains("x-open"),
                    "{cause}"
                ),
                Err((status, json)) => {
                    assert_eq!(
                        (mode, status, &json["error"]),
                        (FAIL_CLOSED, 403, &"middleware_failed".into()),
                        "{cause}"
                    );
                }
            },
            // Without a socket, the hook is the preflight, in which a stage decides on an upgrade.
            (_, None) if mode == FAIL_CLOSED => {
                assert_eq!(
                    harness.rejected_upgrade("").await.1["error"],
                    "middleware_failed"
                )
            }
            (_, None) => drop(harness.open_websocket().await),
            (_, Some(mut socket)) if mode == FAIL_CLOSED => {
                socket.send_from_client("sent").await;
                socket.assert_closed_with(POLICY_VIOLATION).await;
            }
            (_, Some(mut socket)) => {
                socket.send_from_client("sent").await;
                socket.expect_at_server("sent").await;
                // A stage that fails open sees no more of its session, even after the service
                // recovers.
                assert_eq!(
                    harness.in_use("middleware.sessions"),
                    0,
                    "its last stage is disabled"
                );
                service.respond_with(replace("new"));
                socket.send_from_client("again").await;
                socket.expect_at_server("again").await;
            }
        }
        assert_recovers(&mut harness, &service).await;
        let log = harness.finish_and_read_log().await;
        assert!(
            log.contains(&format!("\"middleware_failed: {cause}\"")),
            "{hook:?}, {mode}, {cause}: {log}"
        );
        // Traffic that passes because a stage failed open is recorded as a Detection Finding.
        assert_eq!(
            log.contains("Detection Finding"),
            mode == FAIL_OPEN,
            "{log}"
        );
    }
}

async fn assert_recovers(harness: &mut MiddlewareHarness, service: &MockService) {
    service.script().delay = Duration::ZERO;
    service.script().preflight = Behavior::Respond(allow());
    service.respond_with(replace("new"));
    assert_eq!(harness.forwarded_body("sent").await, Ok("new".into()));
    let mut socket = harness.open_websocket().await;
    socket.send_from_client("sent").await;
    socket.expect_at_server("new").await;
}

/// Asserts that `result` fails the stage with `cause`.
async fn assert_result_rejected(hooks: &[Hook], result: HttpRequestResult, cause: &str) {
    assert_stage_fails(hooks, Behavior::Respond(result), Duration::ZERO, cause).await;
}

#[tokio::test(start_paused = true)]
async fn a_crash_error_or_timeout_fails_the_stage() {
    assert_stage_fails(
        ALL_HOOKS,
        Behavior::Crash,
        Duration::ZERO,
        "external_service_error",
    )
    .await;
    assert_stage_fails(
        ALL_HOOKS,
        Behavior::Error,
        Duration::ZERO,
        "external_service_error",
    )
    .await;
    assert_stage_fails(
        ALL_HOOKS,
        Behavior::Hang,
        Duration::ZERO,
        "middleware_timeout",
    )
    .await;
    // A stage's timeout is 500 ms by default.
    assert_stage_fails(
        ALL_HOOKS,
        Behavior::Respond(replace("late")),
        Duration::from_millis(501),
        "middleware_timeout",
    )
    .await;
    assert_result_rejected(
        ALL_HOOKS,
        HttpRequestResult {
            decision: Decision::Unspecified.into(),
            ..replace("new")
        },
        "invalid_response_decision",
    )
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_service_that_is_down_at_start_is_used_once_it_is_up() {
    for mode in [FAIL_CLOSED, FAIL_OPEN] {
        let mut harness = MiddlewareHarness::new(&[mode]).await;
        let service = harness.services[0].clone();
        service.script().availability = Availability::Down;
        // The `false` says that being down is not a misconfiguration.
        assert!(
            matches!(&harness.register("").await[..], [(cause, false)] if cause.contains("connection refused"))
        );
        assert_eq!(
            harness.forwarded_body("sent").await,
            if mode == FAIL_OPEN {
                Ok("sent".into())
            } else {
                Err(403)
            }
        );
        match mode {
            FAIL_OPEN => drop(harness.open_websocket().await),
            _ => assert_eq!(harness.rejected_upgrade_status().await, 403),
        }
        service.script().availability = Availability::Up;
        assert_recovers(&mut harness, &service).await;
        assert!(
            harness
                .finish_and_read_log()
                .await
                .contains("middleware_failed: binding_not_described")
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_result_out_of_sequence_fails_the_stage() {
    let send = async |hook, outcome, cause| {
        assert_stage_fails(
            &[hook],
            Behavior::Send(vec![outcome]),
            Duration::ZERO,
            cause,
        )
        .await
    };
    // A session's first message is number 1. `None` makes the result a preflight's decision.
    for sequence in [None, Some(0), Some(2)] {
        send(
            Hook::Message,
            session_result(replace("new"), sequence),
            "response_out_of_sequence",
        )
        .await;
    }
    send(
        Hook::Preflight,
        session_result(allow(), Some(1)),
        "response_out_of_sequence",
    )
    .await;
    // A text message may be replaced only by text.
    let replacement = Some(Replacement::Binary("new".into()));
    let binary = WebSocketMessageResult {
        sequence: 1,
        decision: Decision::Allow.into(),
        replacement,
        ..<_>::default()
    };
    send(
        Hook::Message,
        Outcome::MessageResult(binary),
        "response_replacement_binary",
    )
    .await;
}

#[tokio::test(start_paused = true)]
async fn an_invalid_mutation_rejects_the_whole_result() {
    // `Authorization` and `Host` are protected. A service may write only headers that start with
    // `x-openshell-middleware-`, and a value may not contain a line break.
    for (bad, cause) in [
        (
            remove_header("Authorization"),
            "header_mutation_protected_header",
        ),
        (
            write_header("host", "other.test"),
            "header_mutation_protected_header",
        ),
        (
            write_header("x-api-key", SERVICE_TEXT),
            "header_mutation_invalid",
        ),
        (
            write_header("x-openshell-middleware-a", "a\r\nb: c"),
            "header_mutation_invalid",
        ),
    ] {
        let header_mutations = vec![write_header("x-openshell-middleware-b", "b"), bad];
        assert_result_rejected(
            &[Hook::Request],
            HttpRequestResult {
                header_mutations,
                ..replace("new")
            },
            cause,
        )
        .await;
    }
}

#[tokio::test(start_paused = true)]
async fn each_part_of_a_result_is_bounded() {
    type Fill = fn(&mut HttpRequestResult, usize);
    fn text(length: usize) -> String {
        "x".repeat(length)
    }
    let request = &[Hook::Request][..];
    // Each row is the hooks that have the part, its maximum, the error above that, and a function
    // that gives the part the size `n`. What a function subtracts from `n` is the size of the
    // part's other names, values and encoding.
    let parts: [(&[Hook], usize, &str, Fill); 8] = [
        (
            ALL_HOOKS,
            4096,
            "response_reason_over_capacity",
            |result, n| result.reason = text(n),
        ),
        (
            ALL_HOOKS,
            64,
            "response_reason_code_invalid",
            |result, n| result.reason_code = text(n),
        ),
        (
            ALL_HOOKS,
            32,
            "response_findings_over_capacity",
            |result, n| result.findings = vec![<_>::default(); n],
        ),
        (
            ALL_HOOKS,
            4096,
            "response_finding_over_capacity",
            |result, n| {
                result.findings = vec![Finding {
                    label: text(n - 3),
                    ..<_>::default()
                }];
            },
        ),
        (
            ALL_HOOKS,
            64,
            "response_metadata_count_over_capacity",
            |result, n| {
                result.metadata = (0..n)
                    .map(|key| (key.to_string(), SERVICE_TEXT.into()))
                    .collect();
            },
        ),
        (
            ALL_HOOKS,
            32_768,
            "response_metadata_bytes_over_capacity",
            |result, n| {
                result.metadata = [("a".into(), text(100)), ("b".into(), text(n - 102))].into();
            },
        ),
        (
            request,
            64,
            "header_mutation_count_over_capacity",
            |result, n| result.header_mutations = vec![remove_header("a"); n],
        ),
        (
            request,
            32_768,
            "header_mutation_bytes_over_capacity",
            |result, n| {
                result.header_mutations = vec![
                    remove_header("a"),
                    write_header("x-openshell-middleware-a", &text(n - 25)),
                ];
            },
        ),
    ];
    for (hooks, max, cause, fill) in parts {
        let [fits, too_large] = [max, max + 1].map(|amount| {
            let mut result = replace("new");
            fill(&mut result, amount);
            result
        });
        let mut harness = MiddlewareHarness::new(&[FAIL_CLOSED]).await;
        harness.services[0].script().preflight = Behavior::Respond(fits.clone());
        harness.services[0].respond_with(fits);
        assert_eq!(
            harness.forwarded_body("sent").await,
            Ok("new".into()),
            "{cause}"
        );
        let mut socket = harness.open_websocket().await;
        socket.send_from_client("sent").await;
        socket.expect_at_server("new").await;
        assert_result_rejected(hooks, too_large, cause).await;
    }
    // A reason code must also match `[a-z][a-z0-9_]*`, which this text does not.
    assert_result_rejected(
        ALL_HOOKS,
        HttpRequestResult {
            reason_code: SERVICE_TEXT.into(),
            ..allow()
        },
        "response_reason_code_invalid",
    )
    .await;

    // This result has 7 bytes besides its reason. At the limit it is still parsed, and its reason
    // is found too long.
    let of_size = |size: usize| HttpRequestResult {
        reason: text(size - 7),
        ..allow()
    };
    assert_result_rejected(
        request,
        of_size(MAX_ENVELOPE_BYTES),
        "response_reason_over_capacity",
    )
    .await;
    assert_result_rejected(
        ALL_HOOKS,
        of_size(MAX_ENVELOPE_BYTES + 1),
        "response_envelope_over_capacity",
    )
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_payload_is_bounded_in_and_out() {
    for (keys, max) in [("", 4 * MIB), ("max_payload_bytes = 1000", 1000)] {
        let [sent, new, too_large] =
            [("a", max), ("b", max), ("c", max + 1)].map(|(byte, size)| byte.repeat(size));
        for mode in [FAIL_CLOSED, FAIL_OPEN] {
            let mut harness = MiddlewareHarness::with_config(&[mode], keys, &[]).await;
            let unchanged = |body: &str| {
                if mode == FAIL_OPEN {
                    Ok(body.to_owned())
                } else {
                    Err(403)
                }
            };
            harness.services[0].respond_with(replace(&new));
            assert!(
                harness.forwarded_body(&sent).await == Ok(new.clone())
                    && harness.forwarded_body(&too_large).await == unchanged(&too_large)
            );
            assert!(
                matches!(&harness.services[0].script().requests[..], [only] if only.body == sent)
            );

            // A body of unknown length is found too large only once part of it has been read, so it
            // is rejected under both modes.
            let start =
                format!("POST / HTTP/1.1\r\nHost: {HOST}\r\nTransfer-Encoding: chunked\r\n\r\n");
            let chunked = harness
                .start_raw(
                    HOST,
                    format!("{start}{:x}\r\n{too_large}\r\n0\r\n\r\n", too_large.len()),
                )
                .await;
            assert_eq!(
                harness.outcome(chunked).await.err().unwrap().1["limit"],
                "middleware.payload_bytes"
            );

            harness.services[0].respond_with(replace(&too_large));
            assert_eq!(harness.forwarded_body("sent").await, unchanged("sent"));
            let log = harness.finish_and_read_log().await;
            assert!(
                log.contains("request_body_over_capacity")
                    && log.contains("response_body_over_capacity")
            );
        }
    }
    assert_result_rejected(
        &[Hook::Message],
        replace(&"c".repeat(4 * MIB + 1)),
        "response_message_over_capacity",
    )
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_stage_gets_the_shortest_of_its_timeouts() {
    // The operator's registration, the service's manifest and the policy may each set a timeout.
    // Where the registration sets none, it counts as 500 ms, which a manifest can only shorten.
    for (operator, binding, policy, millis) in [
        ("", "", "", 500),
        ("", "30s", "", 500),
        ("", "10ms", "", 10),
        ("timeout = '2s'", "", "", 2000),
        ("timeout = '2s'", "3s", "", 2000),
        ("timeout = '2s'", "1500ms", "", 1500),
        (
            "timeout = '2s'",
            "1500ms",
            "limits: { middleware.stage_timeout: 100ms }",
            100,
        ),
    ] {
        let mut harness = MiddlewareHarness::new(&[FAIL_CLOSED]).await;
        harness.services[0].script().manifest.bindings[0].timeout = binding.into();
        harness.policy += policy;
        assert_eq!(harness.register(operator).await, []);
        harness.services[0].script().delay = Duration::from_millis(millis - 1);
        assert_eq!(harness.forwarded_body("sent").await, Ok("sent".into()));
        harness.services[0].script().behavior = Behavior::Hang;
        let started = Instant::now();
        assert_eq!(
            harness.post("sent").await.unwrap_err().1["limit"],
            "middleware.stage_timeout"
        );
        assert_eq!(started.elapsed(), Duration::from_millis(millis));
    }
}

#[tokio::test(start_paused = true)]
async fn a_preflight_takes_a_second_at_most() {
    let mut harness =
        MiddlewareHarness::with_config(&[FAIL_CLOSED; 3], "timeout = '30s'", &[]).await;
    for service in &harness.services {
        service.script().delay = Duration::from_millis(999);
    }
    // The three stages are asked at the same time, so their delays do not add up.
    drop(harness.open_websocket().await);
    harness.services[1].script().delay = Duration::from_millis(1001);
    let ((status, json), seconds) = timed(harness.rejected_upgrade("")).await;
    assert_eq!(
        (status, seconds, &json["middleware"]),
        (403, 1, &"s1".into())
    );
    assert_eq!(json["limit"], "middleware.preflight_timeout");
    harness.finish_and_read_log().await;
}

#[tokio::test(start_paused = true)]
async fn connecting_times_out_after_5_seconds() {
    let mut harness = MiddlewareHarness::new(&[FAIL_CLOSED]).await;
    harness.services[0].script().availability = Availability::Unreachable;
    let (failures, seconds) = timed(harness.register("timeout = '30s'")).await;
    assert!(
        seconds == 5 && failures[0].0.contains("middleware.connect_timeout"),
        "{failures:?}"
    );
    assert_eq!(timed(harness.forwarded_body("sent")).await, (Err(403), 5));
    harness.services[0].script().availability = Availability::Up;
    assert_eq!(harness.forwarded_body("sent").await, Ok("sent".into()));
}

#[tokio::test(start_paused = true)]
async fn a_frozen_service_is_detected_by_pings() {
    let mut harness = MiddlewareHarness::new(&[FAIL_CLOSED]).await;
    run_until_idle().await;
    harness.services[0].script().freeze.notify_waiters();
    // The frozen connection is still in use after 29 seconds. The ping times out at 30, and a new
    // one replaces it.
    sleep(Duration::from_secs(29)).await;
    assert_eq!(harness.forwarded_body("sent").await, Err(403));
    sleep(Duration::from_secs(1)).await;
    assert_eq!(harness.forwarded_body("sent").await, Ok("sent".into()));
    sleep(Duration::from_secs(600)).await;
    assert_eq!(harness.forwarded_body("sent").await, Ok("sent".into()));
    assert_eq!(
        (
            harness.services[0].script().connections.len(),
            harness.proxy.meter("middleware.ping_timeout").hits
        ),
        (2, 1)
    );
}

#[tokio::test(start_paused = true)]
async fn a_manifest_must_fit_the_contract_and_the_registration() {
    // A manifest may have 64 KiB, and the mock's has 26 bytes besides its name.
    const MAX_NAME_BYTES: usize = 65_536 - 26;
    type Change = fn(&mut MiddlewareManifest);
    // Each row is the text of the error, whether it counts as a misconfiguration, and the change
    // that causes it.
    let changes: [(&str, bool, Change); 9] = [
        ("no binding", true, |manifest| manifest.bindings.clear()),
        ("twice", true, |manifest| {
            manifest.bindings[1].operation = SupervisorMiddlewareOperation::HttpRequest.into()
        }),
        ("unknown operation", true, |manifest| {
            manifest.bindings[1].operation = 9
        }),
        ("PRE_CREDENTIALS", true, |manifest| {
            manifest.bindings[1].phase = SupervisorMiddlewarePhase::PreReturn.into()
        }),
        // The mock offers 4 MiB, which is both the ceiling and what the registration asks for.
        ("between 1 and 4 MiB", true, |manifest| {
            manifest.bindings[1].max_payload_bytes += 1
        }),
        ("less than the registration's", true, |manifest| {
            manifest.bindings[1].max_payload_bytes -= 1
        }),
        ("10ms and 30s", true, |manifest| {
            manifest.bindings[1].timeout = "9ms".into()
        }),
        ("10ms and 30s", true, |manifest| {
            manifest.bindings[1].timeout = "31s".into()
        }),
        ("middleware.manifest_bytes", false, |manifest| {
            manifest.name = "x".repeat(MAX_NAME_BYTES + 1)
        }),
    ];
    for (cause, is_mistake, change) in changes {
        let mut harness = MiddlewareHarness::new(&[FAIL_CLOSED]).await;
        change(&mut harness.services[0].script().manifest);
        let failures = harness.register("").await;
        assert!(
            matches!(&failures[..], [(error, is_misconfigured)] if error.contains(cause) && *is_misconfigured == is_mistake),
            "{cause}: {failures:?}"
        );
        assert_eq!(harness.forwarded_body("sent").await, Err(403));
    }
    let mut harness = MiddlewareHarness::new(&[FAIL_CLOSED]).await;
    harness.services[0].script().manifest.name = "x".repeat(MAX_NAME_BYTES);
    harness.reload().await;
    harness.services[0].script().accepts_config = false;
    assert_eq!(
        harness.register("").await,
        [(
            "the service does not accept the entry's `config`".into(),
            true
        )]
    );
    assert_eq!(harness.forwarded_body("sent").await, Err(403));
    assert!(
        harness
            .finish_and_read_log()
            .await
            .contains("config_rejected")
    );
}
