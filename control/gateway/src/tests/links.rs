//! These tests run a supervisor's side of the API against real gateways.
//!
//! A supervisor enrols as a `FleetMember`, and its `GatewayLink` then receives *revisions*, which
//! are numbered versions of a policy. `workspace:2` is the second revision for the whole workspace,
//! and `sandbox:1` is the first for the sandbox alone.

use std::cell::RefCell;

use weir_limits::gateway::*;
use weir_store::fleet::RevisionContent;

use super::*;
use crate::proto::{Watching as WatchRequest, Which as RevisionSelector};
use crate::{FleetMember, GatewayLink, JoinError, PolicyRevision};

/// Stands in for a supervisor's policy loader, and rejects any policy that contains the word "bad".
fn check_policy(revision: &PolicyRevision) -> Result<(), &'static str> {
    if revision.text.contains("bad") {
        Err("it is bad")
    } else {
        Ok(())
    }
}

/// Joins the fleet as the sandbox `box`, and saves the enrolment under `directory`.
async fn join(access: &GatewayAccess, directory: &TempDir) -> Result<FleetMember, JoinError> {
    let file = directory.path().join("member/saved.json");
    FleetMember::join(
        access,
        enrollment(IMPLIED_WORKSPACE, "box"),
        Some(file),
        &Limits::default(),
        check_policy,
    )
    .await
}

#[tokio::test]
async fn revisions_cross_replicas_and_their_outcomes_come_back_in_order() {
    let (directory, first) = start(&[]).await;
    let second = TestGateway::start_in(&directory, &[]).await;
    first.push(WHOLE_WORKSPACE, "version: 1").await.unwrap();
    // The link gets a minute to send what is queued when it closes, so that a slow machine loses
    // nothing.
    let limits = Limits::new(&settings(&[(FINAL_FLUSH, 60_000)]));
    let link = GatewayLink::new(join(&second.access, &directory).await.unwrap(), &limits).unwrap();

    let last_tried = RefCell::new(String::new());
    let apply = async |revision: &PolicyRevision| {
        last_tried.replace(revision.id().to_string());
        check_policy(revision)
    };
    let wait_for = async |id: &str| eventually(async || *last_tried.borrow() == id).await;
    let operator = async {
        first
            .push(WHOLE_WORKSPACE, "version: 1 # bad")
            .await
            .unwrap();
        wait_for("workspace:2").await;
        // The default selector rolls the workspace back to the revision before its newest.
        call!(first.admin, rollback_policy, RevisionSelector::default()).unwrap();
        // A rollback is stored as a new revision.
        wait_for("workspace:3").await;
        first.push("box", "version: 1 # own").await.unwrap();
        wait_for("sandbox:1").await;
        // The sandbox now has its own policy, so it does not load this `workspace:4` until it
        // inherits.
        first
            .push(WHOLE_WORKSPACE, "version: 1 # overridden")
            .await
            .unwrap();
        first.push("box", "version: 1 # own again").await.unwrap();
        wait_for("sandbox:2").await;
        call!(
            first.admin,
            push_policy,
            Push {
                sandbox: "box".into(),
                inherit: true,
                ..Push::default()
            }
        )
        .unwrap();
        wait_for("workspace:4").await;
        link.log(b"last\nwords\n");
        link.close(State::Ended);
    };
    let (all_sent, ()) = tokio::join!(link.run(apply, |_| {}), operator);
    assert!(all_sent);

    let outcomes = call!(first.admin, list_outcomes, by_name("box"))
        .unwrap()
        .outcomes;
    let outcomes: Vec<_> = outcomes
        .iter()
        .map(|outcome| format!("{} {}", outcome.revision.unwrap(), outcome.error))
        .collect();
    // Each outcome is a revision and its error, which is empty if the revision loaded.
    let expected = [
        "workspace:1 ",
        "workspace:2 it is bad",
        "workspace:3 ",
        "sandbox:1 ",
        "sandbox:2 ",
        "workspace:4 ",
    ];
    assert_eq!(outcomes, expected);
    assert_eq!(
        call!(first.admin, list_sandboxes, Listing::default())
            .unwrap()
            .sandboxes[0]
            .state(),
        State::Ended
    );
    let logs = call!(first.admin, read_logs, LogQuery::default())
        .unwrap()
        .batches
        .remove(0)
        .batch
        .unwrap();
    assert_eq!(logs.lines, ["last", "words"]);
}

#[tokio::test]
async fn a_replica_that_missed_changes_catches_up() {
    let (directory, gateway) = start(&[]).await;
    let supervisor = gateway.client(&gateway.enroll(IMPLIED_WORKSPACE, "box").await.secret);
    gateway.enroll(IMPLIED_WORKSPACE, "other").await;
    let mut updates = call!(supervisor, watch, WatchRequest::default()).unwrap();
    // The first update arrives at once, and has no revision.
    updates.message().await.unwrap();

    // Two revisions are pushed through a change feed that keeps only the last. The gateway runs on
    // this thread, which is blocked meanwhile, so it misses the first change.
    let push_twice = async {
        let store = Store::open(
            None,
            directory.path(),
            &Limits::new(&settings(&[(CHANGES, 1)])),
        )
        .await
        .unwrap();
        for sandbox in [WHOLE_WORKSPACE, "other"] {
            let revision = RevisionContent {
                sha256: "0".into(),
                ..RevisionContent::default()
            };
            FleetStore::new(&store)
                .push_revision("default", sandbox, &revision)
                .await
                .unwrap();
        }
    };
    let runtime = || {
        tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .unwrap()
    };
    std::thread::scope(|scope| {
        scope
            .spawn(|| runtime().block_on(push_twice))
            .join()
            .unwrap()
    });

    // Only the lost change concerned `box`. A replica that finds a gap in the feed reads the policy
    // of each of its sandboxes again.
    let revision = updates.message().await.unwrap().unwrap().revision.unwrap();
    assert_eq!(revision.id.unwrap().to_string(), "workspace:1");
}

#[tokio::test]
async fn a_member_starts_again_with_its_last_good_policy() {
    let (directory, gateway) = start(&[]).await;
    let starting_policy = async || {
        join(&gateway.access, &directory)
            .await
            .map(|member| member.revision().unwrap().text.clone())
    };
    gateway
        .push(WHOLE_WORKSPACE, "version: 1 # bad")
        .await
        .unwrap();
    // A first start has no saved policy to fall back on.
    assert!(matches!(starting_policy().await, Err(JoinError::Policy(_))));
    gateway
        .push(WHOLE_WORKSPACE, "version: 1 # good")
        .await
        .unwrap();
    assert_eq!(starting_policy().await.unwrap(), "version: 1 # good");
    gateway
        .push(WHOLE_WORKSPACE, "version: 1 # bad")
        .await
        .unwrap();
    assert_eq!(starting_policy().await.unwrap(), "version: 1 # good");

    // While the gateway is down, a sandbox with a saved enrolment starts and a new one does not.
    gateway.task.abort();
    eventually(async || gateway.task.is_finished()).await;
    assert_eq!(starting_policy().await.unwrap(), "version: 1 # good");
    assert!(matches!(
        join(&gateway.access, &TempDir::new().unwrap()).await,
        Err(JoinError::Call(_))
    ));
}

#[tokio::test]
async fn an_unresponsive_gateway_does_not_delay_exit() {
    let (directory, mut gateway) = start(&[]).await;
    join(&gateway.access, &directory).await.unwrap();
    let never_accepts = TcpListener::bind("127.0.0.1:0").await.unwrap();
    gateway.access.address = never_accepts.local_addr().unwrap().to_string();
    // The link waits only 10 ms for the gateway when it closes.
    let limits = Limits::new(&settings(&[(FINAL_FLUSH, 10)]));
    let member = FleetMember::load(
        &gateway.access,
        directory.path().join("member/saved.json"),
        &limits,
    )
    .unwrap();
    let link = GatewayLink::new(member, &limits).unwrap();
    link.close(State::Ended);
    // `run` returns whether everything that was queued reached the gateway.
    assert!(
        !link
            .run(async |revision| check_policy(revision), |_| {})
            .await
    );
    assert_eq!(limits.reading(FINAL_FLUSH).hits, 1);
}
