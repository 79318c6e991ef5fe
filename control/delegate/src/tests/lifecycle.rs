//! Who opens, suspends and destroys a sandbox. These assert on what is stored.

use weir_backend::{Sandboxes, State};

use super::rig::{Rig, has, jump, key, until};
use crate::lock::Lock;
use crate::{Error, Placement, Turn};

async fn begin(rig: &Rig) -> Turn {
    rig.conversation().await.begin().await.unwrap()
}

async fn assert_stands(rig: &Rig, stored: Option<&str>, states: &[&str]) {
    assert_eq!(rig.stored().await.as_deref(), stored);
    assert_eq!(rig.sandboxes.states(), states);
}

#[tokio::test]
async fn one_sandbox_is_opened_lazily_shared_by_parallel_calls_and_suspended_between_turns() {
    let rig = Rig::new(&[]).await;
    let turn = begin(&rig).await;
    assert_stands(&rig, None, &[]).await;
    tokio::try_join!(turn.run_python("1"), turn.run_python("2"), turn.list_files(None)).unwrap();
    assert_stands(&rig, Some("s1"), &["s1 running"]).await;
    turn.end().await.unwrap();
    assert_stands(&rig, Some("s1"), &["s1 suspended"]).await;
    rig.used("t").await;
    rig.used("other").await;
    assert_stands(&rig, Some("s1"), &["s1 suspended", "s2 suspended"]).await;
}

#[tokio::test]
async fn a_sandbox_gets_no_credentials_and_no_network_but_by_its_own_policy() {
    let mut rig = Rig::new(&[]).await;
    rig.used("t").await;
    rig.config.policy = Some("own.yaml".into());
    rig.used("other").await;
    let specs: Vec<_> = rig.sandboxes.list().await.unwrap().into_iter().map(|one| one.spec).collect();
    assert!(specs.iter().all(|spec| !spec.credentials && spec.allow.is_empty() && spec.env.is_empty()));
    assert_eq!((&specs[0].policy, &specs[1].policy), (&None, &Some(rig.directory.path().join("own.yaml"))));
}

#[tokio::test]
async fn a_turn_that_opened_nothing_leaves_the_stored_id_alone() {
    let rig = Rig::new(&[]).await;
    rig.used("t").await;
    begin(&rig).await.end().await.unwrap();
    begin(&rig).await.fail().await.unwrap();
    assert_stands(&rig, Some("s1"), &["s1 suspended"]).await;
    assert!(rig.sandboxes.calls("connect").is_empty());
}

#[tokio::test]
async fn only_a_terminal_error_replaces_a_sandbox() {
    let rig = Rig::new(&[]).await;
    rig.used("t").await;
    rig.sandboxes.world().fail = Some("connect");
    let turn = begin(&rig).await;
    has(turn.open().await.unwrap_err(), "cannot be reached just now");
    assert_stands(&rig, Some("s1"), &["s1 suspended"]).await;
    rig.sandboxes.kill("s1").await.unwrap();
    turn.open().await.unwrap();
    assert_stands(&rig, Some("s2"), &["s2 running"]).await;
    has(&turn.notices()[0], "sandbox is gone");
}

#[tokio::test]
async fn a_cold_start_is_never_silent() {
    let rig = Rig::new(&[]).await;
    rig.used("t").await;
    rig.sandboxes.set("s1", State::Stopped);
    let turn = begin(&rig).await;
    assert_eq!(turn.read_file("kept.txt").await.unwrap().text, "kept");
    has(&turn.notices()[0], "variables are gone");
}

#[tokio::test]
async fn another_hosts_sandbox_is_not_taken_for_one_that_is_gone() {
    let rig = Rig::new(&[]).await;
    let turn = begin(&rig).await;
    rig.store().await.place(&key("t"), Some(&Placement { host: "far".into(), id: "s9".into() })).await.unwrap();
    assert!(matches!(turn.open().await, Err(Error::OtherHost(_))));
    assert_stands(&rig, Some("s9"), &[]).await;
}

#[tokio::test]
async fn the_id_of_a_sandbox_that_is_gone_is_cleared() {
    let mut rig = Rig::new(&[]).await;
    let turn = begin(&rig).await;
    rig.sandboxes.kill(&turn.open().await.unwrap()).await.unwrap();
    turn.end().await.unwrap();
    assert_stands(&rig, None, &[]).await;
    rig.config.persist = false;
    rig.used("t").await;
    assert_stands(&rig, None, &[]).await;
}

#[tokio::test]
async fn a_failed_turn_destroys_a_new_sandbox_and_keeps_a_resumed_one() {
    let rig = Rig::new(&[]).await;
    let fail = async || {
        let turn = begin(&rig).await;
        turn.open().await.unwrap();
        turn.run_python("1").await.unwrap();
        turn.fail().await.unwrap();
    };
    fail().await;
    assert_stands(&rig, None, &[]).await;
    rig.used("t").await;
    fail().await;
    assert_stands(&rig, Some("s2"), &["s2 suspended"]).await;
}

#[tokio::test]
async fn a_turn_that_is_dropped_has_failed() {
    let rig = Rig::new(&[]).await;
    begin(&rig).await.open().await.unwrap();
    until(|| rig.sandboxes.states().is_empty()).await;
}

#[tokio::test]
async fn steps_share_the_coordinators_sandbox_and_never_suspend_or_kill_it() {
    let rig = Rig::new(&[]).await;
    let coordinator = begin(&rig).await;
    coordinator.open().await.unwrap();
    let (first, second) = (rig.conversation().await.attached().begin().await.unwrap(), begin(&rig).await);
    first.write_file("shared", b"by the first", None).await.unwrap();
    assert_eq!(second.read_file("shared").await.unwrap().text, "by the first");
    first.fail().await.unwrap();
    second.end().await.unwrap();
    assert_stands(&rig, Some("s1"), &["s1 running"]).await;
    coordinator.end().await.unwrap();
    assert_stands(&rig, Some("s1"), &["s1 suspended"]).await;
}

#[tokio::test]
async fn a_step_never_creates_or_resumes_a_sandbox_and_has_no_private_one() {
    let rig = Rig::new(&[]).await;
    let step = rig.conversation().await.attached().begin().await.unwrap();
    assert!(matches!(step.write_file("a", b"", None).await, Err(Error::NothingToAttach)));
    assert!(rig.thread("t").await.is_none());
    rig.used("t").await;
    assert!(matches!(step.run_python("1").await, Err(Error::NothingToAttach)));
    assert_stands(&rig, Some("s1"), &["s1 suspended"]).await;
}

#[tokio::test]
async fn a_coordinator_that_fails_to_open_can_go_on() {
    let rig = Rig::new(&[]).await;
    rig.sandboxes.world().fail = Some("create");
    let turn = begin(&rig).await;
    turn.open().await.unwrap_err();
    assert_stands(&rig, None, &[]).await;
    turn.run_python("1").await.unwrap();
    turn.end().await.unwrap();
    assert_stands(&rig, Some("s1"), &["s1 suspended"]).await;
}

#[tokio::test]
async fn the_owner_suspends_only_once_its_steps_are_done() {
    let rig = Rig::new(&[]).await;
    let (owner, step) = (begin(&rig).await, begin(&rig).await);
    owner.open().await.unwrap();
    step.open().await.unwrap();
    let (ended, ()) = tokio::join!(owner.end(), async {
        jump(20).await;
        assert_stands(&rig, Some("s1"), &["s1 running"]).await;
        step.end().await.unwrap();
    });
    ended.unwrap();
    assert_stands(&rig, Some("s1"), &["s1 suspended"]).await;
}

#[tokio::test]
async fn a_step_waits_only_so_long_for_the_owner() {
    let rig = Rig::new(&[("delegate.attach_wait", "100ms")]).await;
    let turn = begin(&rig).await;
    let owner = Lock::alone(&turn.session.threads().lock_file("owner", &["ann", "t"])).unwrap();
    has(turn.open().await.unwrap_err(), "delegate.attach_wait");
    assert_stands(&rig, None, &[]).await;
    drop(owner);
    turn.open().await.unwrap();
}

#[tokio::test]
async fn removing_a_conversation_takes_its_record_first() {
    let rig = Rig::new(&[]).await;
    rig.used("t").await;
    rig.sandboxes.world().fail = Some("kill");
    rig.open().await.unwrap().threads().remove("ann", "t").await.unwrap_err();
    assert!(rig.thread("t").await.is_none() && rig.ledger(weir_store::Kind::Receipt).await.is_empty());
}
