//! These tests cover which turn opens, suspends and destroys a conversation's sandbox, and what the
//! store says afterwards.
//!
//! The turn that opens the sandbox is its *owner*, or coordinator. A concurrent turn that only
//! attaches to it is a *step*. The fake sandboxes are named `s1`, `s2` and so on.

use weir_backend::{SandboxState, Sandboxes};
use weir_store::LedgerKind;

use super::harness::{TestHarness, advance_clock, assert_contains, key, wait_until};
use crate::file_lock::FileLock;
use crate::{Error, Placement};

/// Asserts the sandbox id that is stored for the conversation, and the states of all the sandboxes
/// that exist.
async fn assert_state(harness: &TestHarness, stored_id: Option<&str>, states: &[&str]) {
    assert_eq!(harness.stored_sandbox().await.as_deref(), stored_id);
    assert_eq!(harness.sandboxes.states(), states);
}

#[tokio::test]
async fn one_sandbox_is_opened_lazily_shared_by_parallel_calls_and_suspended_between_turns() {
    let harness = TestHarness::new(&[]).await;
    let turn = harness.begin_turn().await;
    assert_state(&harness, None, &[]).await;
    tokio::try_join!(
        turn.run_python("1"),
        turn.run_python("2"),
        turn.list_files(None)
    )
    .unwrap();
    assert_state(&harness, Some("s1"), &["s1 running"]).await;
    turn.end().await.unwrap();
    assert_state(&harness, Some("s1"), &["s1 suspended"]).await;

    harness.run_turn("t").await;
    harness.run_turn("other").await;
    assert_state(&harness, Some("s1"), &["s1 suspended", "s2 suspended"]).await;
}

#[tokio::test]
async fn a_sandbox_gets_no_credentials_and_no_network_but_by_its_own_policy() {
    let mut harness = TestHarness::new(&[]).await;
    harness.run_turn("t").await;
    harness.config.policy = Some("own.yaml".into());
    harness.run_turn("other").await;

    let specs: Vec<_> = harness
        .sandboxes
        .list()
        .await
        .unwrap()
        .into_iter()
        .map(|sandbox| sandbox.spec)
        .collect();
    assert!(
        specs
            .iter()
            .all(|spec| !spec.credentials && spec.allow.is_empty() && spec.env.is_empty())
    );
    assert_eq!(specs[0].policy, None);
    assert_eq!(
        specs[1].policy,
        Some(harness.directory.path().join("own.yaml"))
    );
}

#[tokio::test]
async fn a_turn_that_opened_nothing_leaves_the_stored_id_alone() {
    let harness = TestHarness::new(&[]).await;
    harness.run_turn("t").await;
    harness.begin_turn().await.end().await.unwrap();
    harness.begin_turn().await.fail().await.unwrap();
    assert_state(&harness, Some("s1"), &["s1 suspended"]).await;
    // Resuming a sandbox would have called `connect`.
    assert!(harness.sandboxes.calls("connect").is_empty());
}

#[tokio::test]
async fn only_a_terminal_error_replaces_a_sandbox() {
    let harness = TestHarness::new(&[]).await;
    harness.run_turn("t").await;
    // The fake fails with "unreachable", which may pass. Only a sandbox that is known to be gone is
    // replaced.
    harness.sandboxes.inner().fail = Some("connect");
    let turn = harness.begin_turn().await;
    assert_contains(turn.open().await.unwrap_err(), "cannot be reached just now");
    assert_state(&harness, Some("s1"), &["s1 suspended"]).await;

    harness.sandboxes.kill("s1").await.unwrap();
    turn.open().await.unwrap();
    assert_state(&harness, Some("s2"), &["s2 running"]).await;
    assert_contains(&turn.notices()[0], "sandbox is gone");
}

#[tokio::test]
async fn a_cold_start_is_never_silent() {
    let harness = TestHarness::new(&[]).await;
    harness.run_turn("t").await;
    // A stopped sandbox has its files but not its memory, as after a reboot.
    harness.sandboxes.set_state("s1", SandboxState::Stopped);
    let turn = harness.begin_turn().await;
    assert_eq!(turn.read_file("kept.txt").await.unwrap().text, "kept");
    assert_contains(&turn.notices()[0], "variables are gone");
}

#[tokio::test]
async fn another_hosts_sandbox_is_not_taken_for_one_that_is_gone() {
    let harness = TestHarness::new(&[]).await;
    let turn = harness.begin_turn().await;
    let elsewhere = Placement {
        host: "another-host".into(),
        id: "s9".into(),
    };
    harness
        .store()
        .await
        .set_sandbox(&key("t"), Some(&elsewhere))
        .await
        .unwrap();
    assert!(matches!(turn.open().await, Err(Error::OtherHost(_))));
    assert_state(&harness, Some("s9"), &[]).await;
}

#[tokio::test]
async fn the_id_of_a_sandbox_that_is_gone_is_cleared() {
    let mut harness = TestHarness::new(&[]).await;
    let turn = harness.begin_turn().await;
    harness
        .sandboxes
        .kill(&turn.open().await.unwrap())
        .await
        .unwrap();
    turn.end().await.unwrap();
    assert_state(&harness, None, &[]).await;

    // Without `persist`, the end of a turn destroys its sandbox.
    harness.config.persist = false;
    harness.run_turn("t").await;
    assert_state(&harness, None, &[]).await;
}

#[tokio::test]
async fn a_failed_turn_destroys_a_new_sandbox_and_keeps_a_resumed_one() {
    let harness = TestHarness::new(&[]).await;
    let run_failing_turn = async || {
        let turn = harness.begin_turn().await;
        turn.open().await.unwrap();
        turn.run_python("1").await.unwrap();
        turn.fail().await.unwrap();
    };
    run_failing_turn().await;
    assert_state(&harness, None, &[]).await;

    // A resumed sandbox holds the work of earlier turns, so a failed turn only suspends it.
    harness.run_turn("t").await;
    run_failing_turn().await;
    assert_state(&harness, Some("s2"), &["s2 suspended"]).await;
}

#[tokio::test]
async fn a_turn_that_is_dropped_has_failed() {
    let harness = TestHarness::new(&[]).await;
    harness.begin_turn().await.open().await.unwrap();
    wait_until(|| harness.sandboxes.states().is_empty()).await;
}

#[tokio::test]
async fn steps_share_the_coordinators_sandbox_and_never_suspend_or_kill_it() {
    let harness = TestHarness::new(&[]).await;
    let coordinator = harness.begin_turn().await;
    coordinator.open().await.unwrap();

    // The first step asks to attach. The second becomes a step because the sandbox already has an
    // owner.
    let first = harness
        .conversation()
        .await
        .attached()
        .begin()
        .await
        .unwrap();
    let second = harness.begin_turn().await;
    first
        .write_file("shared", b"by the first", None)
        .await
        .unwrap();
    assert_eq!(
        second.read_file("shared").await.unwrap().text,
        "by the first"
    );

    first.fail().await.unwrap();
    second.end().await.unwrap();
    assert_state(&harness, Some("s1"), &["s1 running"]).await;
    coordinator.end().await.unwrap();
    assert_state(&harness, Some("s1"), &["s1 suspended"]).await;
}

#[tokio::test]
async fn a_step_never_creates_or_resumes_a_sandbox_and_has_no_private_one() {
    let harness = TestHarness::new(&[]).await;
    let step = harness
        .conversation()
        .await
        .attached()
        .begin()
        .await
        .unwrap();
    assert!(matches!(
        step.write_file("a", b"", None).await,
        Err(Error::NothingToAttach)
    ));
    assert!(harness.record("t").await.is_none());
    // This leaves a suspended sandbox, and a step can attach only to one that is running.
    harness.run_turn("t").await;
    assert!(matches!(
        step.run_python("1").await,
        Err(Error::NothingToAttach)
    ));
    assert_state(&harness, Some("s1"), &["s1 suspended"]).await;
}

#[tokio::test]
async fn a_coordinator_that_fails_to_open_can_go_on() {
    let harness = TestHarness::new(&[]).await;
    harness.sandboxes.inner().fail = Some("create");
    let turn = harness.begin_turn().await;
    turn.open().await.unwrap_err();
    assert_state(&harness, None, &[]).await;
    turn.run_python("1").await.unwrap();
    turn.end().await.unwrap();
    assert_state(&harness, Some("s1"), &["s1 suspended"]).await;
}

#[tokio::test]
async fn the_owner_suspends_only_once_its_steps_are_done() {
    let harness = TestHarness::new(&[]).await;
    let owner = harness.begin_turn().await;
    let step = harness.begin_turn().await;
    owner.open().await.unwrap();
    step.open().await.unwrap();
    let end_step_later = async {
        advance_clock(20).await;
        assert_state(&harness, Some("s1"), &["s1 running"]).await;
        step.end().await.unwrap();
    };
    let (ended, ()) = tokio::join!(owner.end(), end_step_later);
    ended.unwrap();
    assert_state(&harness, Some("s1"), &["s1 suspended"]).await;
}

#[tokio::test]
async fn waiting_for_the_owner_times_out() {
    let harness = TestHarness::new(&[("delegate.attach_wait", "100ms")]).await;
    let turn = harness.begin_turn().await;
    // The lock stands for another process that has become the owner but has no sandbox yet, so this
    // turn can neither open one nor attach to one.
    let owner = FileLock::try_exclusive(
        &turn
            .context
            .state
            .conversations
            .lock_file("owner", &["ann", "t"]),
    )
    .unwrap();
    assert_contains(turn.open().await.unwrap_err(), "delegate.attach_wait");
    assert_state(&harness, None, &[]).await;
    drop(owner);
    turn.open().await.unwrap();
}

#[tokio::test]
async fn removing_a_conversation_takes_its_record_first() {
    let harness = TestHarness::new(&[]).await;
    harness.run_turn("t").await;
    // The sandbox cannot be killed, so the removal fails, but only after the record has gone.
    harness.sandboxes.inner().fail = Some("kill");
    harness
        .open()
        .await
        .unwrap()
        .threads()
        .remove("ann", "t")
        .await
        .unwrap_err();
    assert!(harness.record("t").await.is_none());
    assert!(harness.ledger(LedgerKind::Receipt).await.is_empty());
}
