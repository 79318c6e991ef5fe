//! Tests of the real client against the real control server, over a real socket, with a paused
//! clock. The agent, which would run each call inside the sandbox, is a fake.

use std::cell::RefCell;
use std::fs;
use std::future::pending;
use std::time::Duration;

use tempfile::TempDir;
use tokio::io::{AsyncWriteExt, DuplexStream, duplex};
use tokio::time::{Instant, sleep};
use weir_limits::backend::{
    ANSWER_WAIT, CONTROL_CONNECTIONS, INTERRUPT_GRACE, LIFECYCLE_TIMEOUT, OPERATION_WAIT,
    OPERATION_WAITERS, OPERATIONS, REPLY_WAIT,
};
use weir_limits::{Layer, Limit, Limits, Settings};
use weir_proto::control::{Empty, Reply, reply};

use crate::client::SandboxClient;
use crate::connection::ControlConnection;
use crate::directory::SandboxDir;
use crate::server::ControlServer;
use crate::{
    ControlListener, LocalSandboxes, Sandbox, SandboxError, SandboxInstance, SandboxSpec,
    SandboxState, Sandboxes, Suspension, wire,
};

const SECOND: Duration = Duration::from_secs(1);

/// The limits that give an agent [`INTERRUPT_SECONDS`] in all to interrupt a call and reply, in
/// milliseconds.
const SHORT_INTERRUPT: [(Limit, u64); 2] = [(INTERRUPT_GRACE, 2000), (REPLY_WAIT, 4000)];
const INTERRUPT_SECONDS: u64 = 6;

// A frame is a four-byte big-endian length followed by a protobuf message.
const OVERSIZED_FRAME: &[u8] = b"\xff\xff\xff\xffx";
const UNDECODABLE_FRAME: &[u8] = b"\0\0\0\x01\xff";
const EMPTY_FRAME: &[u8] = b"\0\0\0\0";

/// A sandbox directory, with a fake sandbox whose agent stays silent until a test replies in its
/// place.
struct TestHarness {
    state_dir: TempDir,
    dir: SandboxDir,
    limits: Limits,
    /// The agent's end of each stream that the server has opened.
    agent_streams: RefCell<Vec<DuplexStream>>,
}

impl TestHarness {
    fn new(overrides: &[(Limit, u64)]) -> Self {
        let mut settings = Settings::default();
        for &(limit, value) in overrides {
            settings.set_value(Layer::Operator, limit, value).unwrap();
        }
        let state_dir = tempfile::tempdir().unwrap();
        let dir = SandboxDir::create(state_dir.path(), SandboxSpec::default()).unwrap();
        Self {
            state_dir,
            dir,
            limits: Limits::new(&settings),
            agent_streams: RefCell::default(),
        }
    }

    /// Runs `test` while the control server is listening.
    async fn with_server(&self, test: impl Future<Output = ()>) {
        let listener = ControlListener::bind(&self.dir.path).unwrap();
        let lost_variables = false;
        let idle_timeout = None;
        let server = ControlServer::new(self, &self.dir, lost_variables, &self.limits);
        tokio::select! {
            () = server.run(&listener, idle_timeout) => panic!("the server ended"),
            () = test => {}
        }
    }

    async fn client(&self) -> Result<SandboxClient, SandboxError> {
        let connection = ControlConnection::open_running(&self.dir, &self.limits).await?;
        Ok(SandboxClient::new(
            self.dir.clone(),
            &self.limits,
            connection,
        ))
    }

    /// Waits a second, and then sends `bytes` as the agent's reply to the newest call.
    async fn send_from_agent(&self, bytes: &[u8]) {
        sleep(SECOND).await;
        let mut stream = self.agent_streams.borrow_mut().pop().unwrap();
        stream.write_all(bytes).await.unwrap();
    }

    /// Returns a manager for this state directory, which runs the program `weir` as a supervisor.
    fn local(&self, weir: &str) -> LocalSandboxes {
        LocalSandboxes::new(weir.into(), self.state_dir.path())
    }
}

impl SandboxInstance for TestHarness {
    type Stream = DuplexStream;
    type Error = &'static str;

    async fn open_agent_stream(&self) -> Result<DuplexStream, Self::Error> {
        let (server_end, agent_end) = duplex(4096);
        self.agent_streams.borrow_mut().push(agent_end);
        Ok(server_end)
    }

    async fn suspend(&self) -> Result<Suspension, Self::Error> {
        Ok(Suspension::InMemory)
    }

    async fn resume(&self) -> Result<(), Self::Error> {
        Ok(())
    }

    async fn wait_for_exit(&self) {
        pending().await
    }
}

fn done_reply() -> Vec<u8> {
    wire::append(
        Vec::new(),
        &Reply {
            kind: Some(reply::Kind::Done(Empty {})),
        },
    )
    .unwrap()
}

/// Returns the error that `work` fails with, and the whole seconds that it took.
async fn timed_error<T>(
    work: impl Future<Output = Result<T, SandboxError>>,
) -> (SandboxError, u64) {
    let started = Instant::now();
    (work.await.err().unwrap(), started.elapsed().as_secs())
}

fn mentions_limit(error: &SandboxError, limit: Limit) -> bool {
    error.to_string().contains(limit.id())
}

#[tokio::test(start_paused = true)]
async fn a_silent_agent_fails_the_call_at_the_deadline() {
    let harness = TestHarness::new(&SHORT_INTERRUPT);
    harness
        .with_server(async {
            let client = harness.client().await.unwrap();
            let (error, seconds) = timed_error(client.run_python("1", Some(SECOND))).await;
            assert!(mentions_limit(&error, REPLY_WAIT), "{error}");
            assert_eq!(
                seconds,
                1 + INTERRUPT_SECONDS,
                "the call's timeout, and then the time to interrupt it"
            );

            let reply = done_reply();
            let (next_call, ()) = tokio::join!(
                client.write_file("next", b""),
                harness.send_from_agent(&reply)
            );
            next_call.unwrap();
        })
        .await;
}

#[tokio::test(start_paused = true)]
async fn an_oversized_malformed_or_truncated_reply_fails_only_its_own_call() {
    let harness = TestHarness::new(&[]);
    harness
        .with_server(async {
            let client = harness.client().await.unwrap();
            let reply = done_reply();
            let call_with_reply = async |bytes: &[u8]| {
                let (result, ()) =
                    tokio::join!(client.write_file("a", b""), harness.send_from_agent(bytes));
                result
            };
            for forged in [OVERSIZED_FRAME, UNDECODABLE_FRAME, EMPTY_FRAME] {
                assert!(
                    matches!(call_with_reply(forged).await, Err(SandboxError::Malformed)),
                    "{forged:?}"
                );
            }
            // The agent's stream closes after these bytes, so a partial reply is a lost connection.
            for truncated in [&b""[..], &reply[..reply.len() - 1]] {
                assert!(
                    matches!(
                        call_with_reply(truncated).await,
                        Err(SandboxError::Unreachable { .. })
                    ),
                    "{truncated:?}"
                );
            }

            // Bytes that follow a reply must not be taken for the reply to the next call.
            call_with_reply(&[&reply[..], UNDECODABLE_FRAME].concat())
                .await
                .unwrap();
            call_with_reply(&reply).await.unwrap();
        })
        .await;
}

#[tokio::test(start_paused = true)]
async fn calls_over_the_budget_wait_and_are_then_rejected() {
    let harness = TestHarness::new(&[
        (OPERATIONS, 1),
        (OPERATION_WAITERS, 1),
        (OPERATION_WAIT, 10_000),
    ]);
    harness
        .with_server(async {
            let client = harness.client().await.unwrap();
            let reply = done_reply();
            let write_at = async |seconds: u32| {
                sleep(seconds * SECOND).await;
                client.write_file("a", b"").await
            };
            let agent = async {
                sleep(20 * SECOND).await;
                assert_eq!(harness.agent_streams.borrow().len(), 1);
                harness.send_from_agent(&reply).await;
                harness.send_from_agent(&reply).await;
            };
            // The first call takes the only permit, the second waits until it times out, the third
            // finds the queue full, and the fourth gets the permit in time.
            let (first, (timed_out, timed_out_at), (rejected, rejected_at), queued, ()) =
                tokio::join!(write_at(0), timed_error(write_at(1)), timed_error(write_at(2)), write_at(15), agent);
            first.and(queued).unwrap();
            assert!(mentions_limit(&timed_out, OPERATIONS) && mentions_limit(&rejected, OPERATIONS));
            assert_eq!(timed_out_at, 1 + 10, "it started after one second, and waited for ten");
            assert_eq!(rejected_at, 2, "it was rejected as soon as it started");
        })
        .await;
}

#[tokio::test(start_paused = true)]
async fn a_connection_over_the_budget_is_rejected_with_the_limits_id() {
    let harness = TestHarness::new(&[]);
    harness
        .with_server(async {
            let mut clients = Vec::new();
            for _ in 0..harness.limits.size(CONTROL_CONNECTIONS) {
                clients.push(harness.client().await.unwrap());
            }
            let (error, _seconds) = timed_error(harness.client()).await;
            assert!(mentions_limit(&error, CONTROL_CONNECTIONS));

            clients.pop();
            sleep(SECOND).await;
            harness.client().await.unwrap();
        })
        .await;
}

#[tokio::test(start_paused = true)]
async fn a_silent_supervisor_is_unreachable_at_the_deadline() {
    let harness = TestHarness::new(&[]);
    let _silent_listener = ControlListener::bind(&harness.dir.path).unwrap();
    let (error, seconds) = timed_error(harness.client()).await;
    assert!(
        matches!(error, SandboxError::Unreachable { .. }) && mentions_limit(&error, ANSWER_WAIT),
        "{error}"
    );
    assert_eq!(seconds, harness.limits.time(ANSWER_WAIT).as_secs());
}

#[tokio::test(start_paused = true)]
async fn a_supervisor_that_never_listens_is_unreachable_at_the_deadline() {
    let harness = TestHarness::new(&[]);
    // This fake supervisor never reports that it is ready, and exits when the client stops reading.
    let script = harness.state_dir.path().join("weir");
    let write =
        r#"printf '#!/bin/sh\nwhile printf . >&2; do sleep 1; done\n' >"$0"; chmod +x "$0""#;
    assert!(
        std::process::Command::new("sh")
            .args(["-c", write])
            .arg(&script)
            .status()
            .unwrap()
            .success()
    );
    let (error, seconds) = timed_error(
        harness
            .local(script.to_str().unwrap())
            .connect(&harness.dir.id),
    )
    .await;
    assert!(
        matches!(error, SandboxError::Unreachable { .. })
            && mentions_limit(&error, LIFECYCLE_TIMEOUT),
        "{error}"
    );
    assert_eq!(seconds, harness.limits.time(LIFECYCLE_TIMEOUT).as_secs());
}

#[tokio::test]
async fn a_record_that_cannot_be_read_is_listed_and_removed_and_is_not_unknown() {
    // The first record is not valid JSON, and the second is in a format from a later version.
    for (record, expected) in [("{", "record.json"), (r#"{"format": 2}"#, "upgrade")] {
        let harness = TestHarness::new(&[]);
        let local = harness.local("absent");
        let id = &harness.dir.id;
        fs::write(harness.dir.path.join("record.json"), record).unwrap();
        assert!(
            matches!(local.connect(id).await, Err(SandboxError::Unreachable { cause, .. }) if cause.contains(expected))
        );
        assert_eq!(local.list().await.unwrap()[0].state, SandboxState::Broken);
        local.kill(id).await.unwrap();
        assert!(matches!(
            local.connect(id).await,
            Err(SandboxError::Unknown(_))
        ));
    }
}

#[tokio::test]
async fn a_fifo_in_place_of_a_state_file_fails_without_blocking() {
    for name in ["record.json", "lock"] {
        let harness = TestHarness::new(&[]);
        let local = harness.local("absent");
        let path = harness.dir.path.join(name);
        fs::remove_file(&path).unwrap();
        rustix::fs::mkfifoat(rustix::fs::CWD, &path, rustix::fs::Mode::RWXU).unwrap();
        assert_eq!(local.list().await.unwrap().len(), 1);
        assert!(local.connect(&harness.dir.id).await.is_err(), "{name}");
        let is_new = false;
        assert!(
            crate::ClaimedSandbox::claim(harness.state_dir.path(), &harness.dir.id, is_new)
                .is_err(),
            "{name}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_silent_agent_delays_a_suspension_until_the_deadline_and_its_call_may_have_had_effects() {
    let harness = TestHarness::new(&SHORT_INTERRUPT);
    harness
        .with_server(async {
            let client = harness.client().await.unwrap();
            let local = harness.local("absent");
            let suspend = async {
                sleep(SECOND).await;
                local.suspend(&harness.dir.id).await.unwrap();
            };
            let ((error, seconds), ()) =
                tokio::join!(timed_error(client.run_python("1", None)), suspend);
            assert!(
                error.to_string().contains("may have had effects"),
                "{error}"
            );
            assert_eq!(
                seconds,
                1 + INTERRUPT_SECONDS,
                "the suspension began after one second"
            );
        })
        .await;
}
