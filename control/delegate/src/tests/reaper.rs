//! What the reaper takes, and what it must leave.

use std::time::{Duration, SystemTime};

use weir_backend::{SandboxSpec, SandboxState, Sandboxes};
use weir_store::{ConversationKey, LedgerKind};

use super::harness::{TestHarness, assert_contains, key, wait_until};
use crate::file_lock::FileLock;
use crate::manager::sandbox_tags;
use crate::{Pass, Reaped, ReaperConfig};

const ENABLED: ReaperConfig = ReaperConfig { enabled: true, untagged: false };

fn in_days(days: u64) -> SystemTime {
    SystemTime::now() + Duration::from_hours(24 * days)
}

async fn run_pass(harness: &TestHarness, config: ReaperConfig, dry_run: bool, now: SystemTime) -> Pass {
    harness.open().await.unwrap().threads().reap(config, dry_run, now).await.unwrap()
}

async fn reaped(harness: &TestHarness, config: ReaperConfig, now: SystemTime) -> Vec<Reaped> {
    let Pass::Done(done) = run_pass(harness, config, false, now).await else { panic!("it did not run") };
    done.into_iter().filter_map(|(what, outcome)| outcome.ok().map(|()| what)).collect()
}

async fn create_orphan(harness: &TestHarness, key: Option<ConversationKey>) -> String {
    let spec = SandboxSpec { tags: key.as_ref().map(sandbox_tags).unwrap_or_default(), ..SandboxSpec::default() };
    let id = harness.sandboxes.create(&spec).await.unwrap().id().to_owned();
    harness.sandboxes.set_state(&id, SandboxState::Suspended);
    id
}

#[tokio::test]
async fn the_reaper_is_off_unless_enabled_and_zero_means_off() {
    for (idle, config) in [("1s", ReaperConfig::default()), ("0", ENABLED)] {
        let harness = TestHarness::new(&[("reaper.idle", idle)]).await;
        harness.run_turn("t").await;
        assert!(matches!(run_pass(&harness, config, false, in_days(9999)).await, Pass::Off));
        assert_eq!(harness.stored_sandbox().await.unwrap(), "s1");
    }
}

#[tokio::test]
async fn a_dry_run_changes_nothing() {
    let harness = TestHarness::new(&[]).await;
    harness.run_turn("t").await;
    create_orphan(&harness, Some(key("lost"))).await;
    let before = harness.record("t").await;
    assert!(
        matches!(run_pass(&harness, ReaperConfig::default(), true, in_days(31)).await, Pass::Done(done) if done.len() == 2)
    );
    assert_eq!((harness.record("t").await, harness.sandboxes.states().len()), (before, 2));
}

#[tokio::test]
async fn idleness_counts_from_the_last_activity_and_not_from_creation() {
    let harness = TestHarness::new(&[]).await;
    harness.run_turn("t").await;
    let last = harness.store().await.begin_turn(&key("t"), in_days(400)).await.unwrap().updated_at;
    let bound = last + Duration::from_hours(24 * 30);
    assert_eq!(reaped(&harness, ENABLED, bound).await, []);
    assert_eq!(reaped(&harness, ENABLED, bound + Duration::from_millis(1)).await, [Reaped::Thread(key("t"))]);
    assert!(harness.record("t").await.is_none() && harness.ledger(LedgerKind::Receipt).await.is_empty());
    assert!(harness.sandboxes.states().is_empty());
}

#[tokio::test]
async fn a_sandbox_whose_conversation_lives_is_never_reaped_however_old() {
    let harness = TestHarness::new(&[]).await;
    harness.run_turn("t").await;
    harness.sandboxes.inner().sandboxes.get_mut("s1").unwrap().created = SystemTime::UNIX_EPOCH;
    assert_eq!(reaped(&harness, ReaperConfig { untagged: true, ..ENABLED }, in_days(1)).await, []);
    assert_eq!(harness.sandboxes.states(), ["s1 suspended"]);
}

#[tokio::test]
async fn an_orphan_is_ours_old_enough_and_not_running() {
    let harness = TestHarness::new(&[]).await;
    let (ours, untagged) = (create_orphan(&harness, Some(key("lost"))).await, create_orphan(&harness, None).await);
    create_orphan(&harness, Some(ConversationKey { deployment: "default2".into(), ..key("lost") })).await;
    harness.sandboxes.set_state(&create_orphan(&harness, Some(key("busy"))).await, SandboxState::Running);
    harness.sandboxes.set_state(&create_orphan(&harness, None).await, SandboxState::Broken);
    assert_eq!(reaped(&harness, ENABLED, SystemTime::now()).await, []);
    assert_eq!(reaped(&harness, ENABLED, in_days(99)).await, [Reaped::Orphan(ours)]);
    assert_eq!(
        reaped(&harness, ReaperConfig { untagged: true, ..ENABLED }, in_days(99)).await,
        [Reaped::Orphan(untagged)]
    );
    assert_eq!(harness.sandboxes.states(), ["s3 suspended", "s4 running", "s5 broken"]);
}

#[tokio::test]
async fn a_pass_is_bounded_and_one_failure_does_not_stop_it() {
    let harness = TestHarness::new(&[("reaper.batch", "2")]).await;
    for id in ["a", "b", "c"] {
        harness.run_turn(id).await;
        create_orphan(&harness, Some(key("lost"))).await;
    }
    harness.sandboxes.inner().fail = Some("kill s1");
    let expected = [Reaped::Thread(key("b")), Reaped::Orphan("s2".into()), Reaped::Orphan("s4".into())];
    assert_eq!(reaped(&harness, ENABLED, in_days(31)).await, expected);
    assert_eq!(reaped(&harness, ENABLED, in_days(31)).await.len(), 3);
}

#[tokio::test]
async fn passes_do_not_overlap() {
    let harness = TestHarness::new(&[]).await;
    let _other = FileLock::try_exclusive(&harness.open().await.unwrap().threads().lock_file("reaper", &[])).unwrap();
    assert!(matches!(run_pass(&harness, ENABLED, false, in_days(31)).await, Pass::Overlapping));
}

#[tokio::test]
async fn the_reaper_needs_nothing_of_delegation() {
    let mut harness = TestHarness::new(&[]).await;
    harness.run_turn("t").await;
    let config = crate::Config { skills: vec!["absent".into()], direct_tools: false, ..Default::default() };
    harness.config = config.clone();
    assert!(harness.open().await.is_err());
    let threads = crate::Threads::open(
        &config,
        &harness.limits,
        harness.directory.path(),
        std::sync::Arc::new(harness.sandboxes.clone()),
    );
    threads.await.unwrap().reap(ENABLED, false, in_days(31)).await.unwrap();
    assert!(harness.record("t").await.is_none());
}

#[tokio::test]
async fn a_returning_user_either_keeps_everything_or_is_rejected() {
    let harness = TestHarness::new(&[]).await;
    let (user, reaper) = (harness.open().await.unwrap(), harness.open().await.unwrap());
    for round in 0..20 {
        let id = round.to_string();
        harness.run_turn(&id).await;
        let (listed, conversation) = (harness.record(&id).await.unwrap(), user.conversation("ann", &id).unwrap());
        // The reaper stops once it has its claim: after its last step, the name would be free for a new conversation.
        harness.sandboxes.inner().fail = Some("kill");
        let (returning, retiring) = (conversation.begin(), reaper.threads().retire(&listed, in_days(31)));
        let (turn, _) = match round {
            0 => (returning.await, retiring.await),
            1 => {
                let retired = retiring.await;
                (returning.await, retired)
            }
            _ => tokio::join!(returning, retiring),
        };
        let (claimed, killing) =
            (harness.record(&id).await.unwrap().retiring, harness.sandboxes.inner().fail.take().is_none());
        assert!(claimed == killing && claimed == turn.is_err() && (round > 1 || claimed == (round == 1)));
        match turn {
            Ok(turn) => assert_eq!(turn.read_file("kept.txt").await.unwrap().text, "kept"),
            Err(error) => assert_contains(error, "this conversation has been retired"),
        }
    }
}

#[tokio::test]
async fn a_pass_killed_at_each_step_is_finished_by_the_next() {
    for step in ["kill s1", "delete s1", "killed s1", "list", "attach s2", "kill s2", "delete s2", "killed s2"] {
        let harness = TestHarness::new(&[]).await;
        harness.run_turn("t").await;
        create_orphan(&harness, Some(key("lost"))).await;
        harness.sandboxes.inner().hang = Some(step);
        tokio::select! {
            _ = run_pass(&harness, ENABLED, false, in_days(31)) => panic!("it never reached {step}"),
            () = wait_until(|| harness.sandboxes.inner().hang.is_none()) => {}
        }
        // The record outlasts the sandbox, or the next pass could not find what is left.
        assert_eq!(
            harness.record("t").await.map(|conversation| conversation.retiring),
            step.ends_with("s1").then_some(true)
        );
        reaped(&harness, ENABLED, in_days(31)).await;
        assert!(harness.record("t").await.is_none() && harness.sandboxes.states().is_empty(), "{step}");
    }
}
