//! A real client and a real server on a real socket, with a paused clock and a scripted agent.

use std::cell::RefCell;
use std::fs;
use std::future::pending;
use std::time::Duration;

use tempfile::TempDir;
use tokio::io::{AsyncWriteExt, DuplexStream, duplex};
use tokio::time::{Instant, sleep};
use weir_limits::backend::{
    ANSWER_WAIT, CONTROL_CONNECTIONS, INTERRUPT_GRACE, LIFECYCLE_TIMEOUT, OPERATION_WAIT, OPERATION_WAITERS,
    OPERATIONS, REPLY_WAIT,
};
use weir_limits::{Layer, Limit, Limits, Settings};
use weir_proto::control::{Empty, Reply, reply};

use crate::client::{Client, Connection};
use crate::server::Server;
use crate::state::Folder;
use crate::{Backend, Error, Kept, Listener, Local, Machine, Sandboxes, Spec, State, wire};

const SECOND: Duration = Duration::from_secs(1);

/// Its agent says nothing until a test speaks for it.
struct Rig {
    state: TempDir,
    folder: Folder,
    limits: Limits,
    streams: RefCell<Vec<DuplexStream>>,
}

impl Rig {
    fn new(figures: &[(Limit, u64)]) -> Self {
        let mut settings = Settings::default();
        figures.iter().for_each(|(limit, figure)| settings.set_value(Layer::Operator, *limit, *figure).unwrap());
        let state = tempfile::tempdir().unwrap();
        let folder = Folder::create(state.path(), Spec::default()).unwrap();
        Self { state, folder, limits: Limits::new(&settings), streams: RefCell::default() }
    }

    async fn serving(&self, test: impl Future<Output = ()>) {
        let listener = Listener::bind(&self.folder.path).unwrap();
        let server = Server::new(self, &self.folder, false, &self.limits);
        tokio::select! {
            () = server.run(&listener, None) => panic!("the server ended"),
            () = test => {}
        }
    }

    async fn client(&self) -> Result<Client, Error> {
        let connection = Connection::attach(&self.folder, &self.limits).await?;
        Ok(Client::new(self.folder.clone(), &self.limits, connection))
    }

    /// Replies to the newest call, a second from now.
    async fn say(&self, bytes: &[u8]) {
        sleep(SECOND).await;
        let mut stream = self.streams.borrow_mut().pop().unwrap();
        stream.write_all(bytes).await.unwrap();
    }

    fn local(&self, weir: &str) -> Local {
        Local::new(weir.into(), self.state.path())
    }
}

impl Machine for Rig {
    type Stream = DuplexStream;
    type Error = &'static str;

    async fn open(&self) -> Result<DuplexStream, Self::Error> {
        let (ours, theirs) = duplex(4096);
        self.streams.borrow_mut().push(theirs);
        Ok(ours)
    }

    async fn suspend(&self) -> Result<Kept, Self::Error> {
        Ok(Kept::InMemory)
    }

    async fn resume(&self) -> Result<(), Self::Error> {
        Ok(())
    }

    async fn ended(&self) {
        pending().await
    }
}

fn done() -> Vec<u8> {
    wire::append(Vec::new(), &Reply { kind: Some(reply::Kind::Done(Empty {})) }).unwrap()
}

/// The error that `work` ends with, and the whole seconds that it took.
async fn failure<T>(work: impl Future<Output = Result<T, Error>>) -> (Error, u64) {
    let began = Instant::now();
    (work.await.err().unwrap(), began.elapsed().as_secs())
}

fn names(error: &Error, limit: Limit) -> bool {
    error.to_string().contains(limit.id())
}

#[tokio::test(start_paused = true)]
async fn a_silent_agent_fails_the_call_at_the_deadline() {
    let rig = Rig::new(&[(INTERRUPT_GRACE, 2000), (REPLY_WAIT, 4000)]);
    rig.serving(async {
        let client = rig.client().await.unwrap();
        let (error, seconds) = failure(client.run_python("1", Some(SECOND))).await;
        assert!(names(&error, REPLY_WAIT) && seconds == 7, "{error} after {seconds} s");
        let reply = done();
        tokio::join!(client.write_file("next", b""), rig.say(&reply)).0.unwrap();
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_reply_that_is_too_long_garbled_or_cut_short_fails_only_its_own_call() {
    let rig = Rig::new(&[]);
    rig.serving(async {
        let (client, reply) = (rig.client().await.unwrap(), done());
        let answered = async |bytes: &[u8]| tokio::join!(client.write_file("a", b""), rig.say(bytes)).0;
        for forged in [&b"\xff\xff\xff\xffx"[..], b"\0\0\0\x01\xff", b"\0\0\0\0"] {
            assert!(matches!(answered(forged).await, Err(Error::Malformed)), "{forged:?}");
        }
        for short in [&b""[..], &reply[..5]] {
            assert!(matches!(answered(short).await, Err(Error::Unreachable { .. })), "{short:?}");
        }
        // What follows a reply must not be taken for the next one.
        answered(&[&reply[..], b"\0\0\0\x01\xff"].concat()).await.unwrap();
        answered(&reply).await.unwrap();
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn calls_past_the_budget_wait_and_then_are_refused() {
    let rig = Rig::new(&[(OPERATIONS, 1), (OPERATION_WAITERS, 1), (OPERATION_WAIT, 10_000)]);
    rig.serving(async {
        let (client, reply) = (rig.client().await.unwrap(), done());
        let write = async |after: u32| {
            sleep(after * SECOND).await;
            client.write_file("a", b"").await
        };
        let agent = async {
            sleep(20 * SECOND).await;
            assert_eq!(rig.streams.borrow().len(), 1);
            rig.say(&reply).await;
            rig.say(&reply).await;
        };
        let (first, late, shed, waited, ()) =
            tokio::join!(write(0), failure(write(1)), failure(write(2)), write(15), agent);
        first.and(waited).unwrap();
        assert!(names(&late.0, OPERATIONS) && names(&shed.0, OPERATIONS));
        assert_eq!((late.1, shed.1), (11, 2));
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_connection_past_the_budget_is_told_so() {
    let rig = Rig::new(&[]);
    rig.serving(async {
        let mut held = Vec::new();
        for _ in 0..rig.limits.size(CONTROL_CONNECTIONS) {
            held.push(rig.client().await.unwrap());
        }
        assert!(names(&failure(rig.client()).await.0, CONTROL_CONNECTIONS));
        held.pop();
        sleep(SECOND).await;
        rig.client().await.unwrap();
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_silent_supervisor_is_unreachable_at_the_deadline() {
    let rig = Rig::new(&[]);
    let _deaf = Listener::bind(&rig.folder.path).unwrap();
    let (error, seconds) = failure(rig.client()).await;
    assert!(matches!(error, Error::Unreachable { .. }) && names(&error, ANSWER_WAIT), "{error}");
    assert_eq!(seconds, rig.limits.time(ANSWER_WAIT).as_secs());
}

#[tokio::test(start_paused = true)]
async fn a_supervisor_that_never_listens_is_unreachable_at_the_deadline() {
    let rig = Rig::new(&[]);
    // It says nothing, and ends when its starter stops listening.
    let script = rig.state.path().join("weir");
    let write = r#"printf '#!/bin/sh\nwhile printf . >&2; do sleep 1; done\n' >"$0"; chmod +x "$0""#;
    assert!(std::process::Command::new("sh").args(["-c", write]).arg(&script).status().unwrap().success());
    let (error, seconds) = failure(rig.local(script.to_str().unwrap()).connect(&rig.folder.id)).await;
    assert!(matches!(error, Error::Unreachable { .. }) && names(&error, LIFECYCLE_TIMEOUT), "{error}");
    assert_eq!(seconds, rig.limits.time(LIFECYCLE_TIMEOUT).as_secs());
}

#[tokio::test]
async fn a_record_that_cannot_be_read_is_listed_and_removed_and_is_not_unknown() {
    for (record, said) in [("{", "record.json"), (r#"{"format": 2}"#, "upgrade")] {
        let rig = Rig::new(&[]);
        let (local, id) = (rig.local("absent"), &rig.folder.id);
        fs::write(rig.folder.path.join("record.json"), record).unwrap();
        assert!(matches!(local.connect(id).await, Err(Error::Unreachable { cause, .. }) if cause.contains(said)));
        assert_eq!(local.list().await.unwrap()[0].state, State::Broken);
        local.kill(id).await.unwrap();
        assert!(matches!(local.connect(id).await, Err(Error::Unknown(_))));
    }
}

#[tokio::test]
async fn a_pipe_in_place_of_a_sandboxs_file_is_an_error_and_no_wait() {
    for name in ["record.json", "lock"] {
        let rig = Rig::new(&[]);
        let (local, path) = (rig.local("absent"), rig.folder.path.join(name));
        fs::remove_file(&path).unwrap();
        rustix::fs::mkfifoat(rustix::fs::CWD, &path, rustix::fs::Mode::RWXU).unwrap();
        assert_eq!(local.list().await.unwrap().len(), 1);
        assert!(local.connect(&rig.folder.id).await.is_err(), "{name}");
        assert!(crate::Resident::claim(rig.state.path(), &rig.folder.id, false).is_err(), "{name}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_silent_agent_delays_a_suspension_only_until_the_deadline_and_its_call_is_not_said_to_be_refused() {
    let rig = Rig::new(&[(INTERRUPT_GRACE, 2000), (REPLY_WAIT, 4000)]);
    rig.serving(async {
        let (client, local) = (rig.client().await.unwrap(), rig.local("absent"));
        let suspend = async {
            sleep(SECOND).await;
            local.suspend(&rig.folder.id).await.unwrap();
        };
        let ((error, seconds), ()) = tokio::join!(failure(client.run_python("1", None)), suspend);
        assert!(error.to_string().contains("may have had effects") && seconds == 7, "{error} after {seconds} s");
    })
    .await;
}
