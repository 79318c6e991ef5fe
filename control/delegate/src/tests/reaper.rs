//! These tests cover what the reaper removes, what it must leave, and how it recovers from an
//! interrupted pass.
//!
//! The reaper removes conversations that have been idle for `reaper.idle`, which is 30 days by
//! default, and *orphans*, which are sandboxes without a conversation.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use weir_backend::{SandboxSpec, SandboxState, Sandboxes};
use weir_store::{ConversationKey, LedgerKind};

use super::harness::{TestHarness, assert_contains, key, wait_until};
use crate::file_lock::FileLock;
use crate::manager::{ConversationManager, sandbox_tags};
use crate::{Config, Pass, Reaped, ReaperConfig};

const ENABLED: ReaperConfig = ReaperConfig {
    enabled: true,
    untagged: false,
};
/// A number of days after which an unused conversation is idle.
const PAST_IDLE: u64 = 31;

/// Whether a pass removes things, or only lists them.
#[derive(PartialEq)]
enum PassMode {
    Real,
    DryRun,
}

fn in_days(days: u64) -> SystemTime {
    SystemTime::now() + Duration::from_hours(24 * days)
}

async fn run_pass(
    harness: &TestHarness,
    config: ReaperConfig,
    mode: PassMode,
    now: SystemTime,
) -> Pass {
    harness
        .open()
        .await
        .unwrap()
        .threads()
        .reap(config, mode == PassMode::DryRun, now)
        .await
        .unwrap()
}

/// Runs a real pass, and returns what it removed successfully.
async fn reaped(harness: &TestHarness, config: ReaperConfig, now: SystemTime) -> Vec<Reaped> {
    let Pass::Done(results) = run_pass(harness, config, PassMode::Real, now).await else {
        panic!("the pass did not run")
    };
    results
        .into_iter()
        .filter(|(_, result)| result.is_ok())
        .map(|(target, _)| target)
        .collect()
}

/// Creates a suspended sandbox that no record refers to, and returns its id. It is tagged with
/// `key`, if there is one.
async fn create_orphan(harness: &TestHarness, key: Option<ConversationKey>) -> String {
    let spec = SandboxSpec {
        tags: key.as_ref().map(sandbox_tags).unwrap_or_default(),
        ..SandboxSpec::default()
    };
    let id = harness
        .sandboxes
        .create(&spec)
        .await
        .unwrap()
        .id()
        .to_owned();
    harness.sandboxes.set_state(&id, SandboxState::Suspended);
    id
}

#[tokio::test]
async fn the_reaper_is_off_unless_enabled_and_zero_means_off() {
    for (idle, config) in [("1s", ReaperConfig::default()), ("0", ENABLED)] {
        let harness = TestHarness::new(&[("reaper.idle", idle)]).await;
        harness.run_turn("t").await;
        assert!(matches!(
            run_pass(&harness, config, PassMode::Real, in_days(9999)).await,
            Pass::Off
        ));
        assert_eq!(harness.stored_sandbox().await.unwrap(), "s1");
    }
}

#[tokio::test]
async fn a_dry_run_changes_nothing() {
    let harness = TestHarness::new(&[]).await;
    harness.run_turn("t").await;
    create_orphan(&harness, Some(key("lost"))).await;
    let before = harness.record("t").await;

    // A dry run works while the reaper is disabled. It lists the conversation and the orphan.
    let pass = run_pass(
        &harness,
        ReaperConfig::default(),
        PassMode::DryRun,
        in_days(PAST_IDLE),
    )
    .await;
    assert!(matches!(pass, Pass::Done(results) if results.len() == 2));
    assert_eq!(harness.record("t").await, before);
    assert_eq!(harness.sandboxes.states().len(), 2);
}

#[tokio::test]
async fn idleness_counts_from_the_last_activity_and_not_from_creation() {
    let harness = TestHarness::new(&[]).await;
    harness.run_turn("t").await;
    let last_used = harness
        .store()
        .await
        .begin_turn(&key("t"), in_days(400))
        .await
        .unwrap()
        .updated_at;
    // A conversation is idle only once more than 30 days have passed.
    let expiry = last_used + Duration::from_hours(24 * 30);
    assert_eq!(reaped(&harness, ENABLED, expiry).await, []);
    assert_eq!(
        reaped(&harness, ENABLED, expiry + Duration::from_millis(1)).await,
        [Reaped::Thread(key("t"))]
    );

    assert!(harness.record("t").await.is_none());
    assert!(harness.ledger(LedgerKind::Receipt).await.is_empty());
    assert!(harness.sandboxes.states().is_empty());
}

#[tokio::test]
async fn a_sandbox_whose_conversation_lives_is_never_reaped_however_old() {
    let harness = TestHarness::new(&[]).await;
    harness.run_turn("t").await;
    harness
        .sandboxes
        .inner()
        .sandboxes
        .get_mut("s1")
        .unwrap()
        .created = SystemTime::UNIX_EPOCH;
    assert_eq!(
        reaped(
            &harness,
            ReaperConfig {
                untagged: true,
                ..ENABLED
            },
            in_days(1)
        )
        .await,
        []
    );
    assert_eq!(harness.sandboxes.states(), ["s1 suspended"]);
}

#[tokio::test]
async fn an_orphan_is_ours_old_enough_and_not_running() {
    let harness = TestHarness::new(&[]).await;
    let ours = create_orphan(&harness, Some(key("lost"))).await;
    let untagged = create_orphan(&harness, None).await;
    create_orphan(
        &harness,
        Some(ConversationKey {
            deployment: "default2".into(),
            ..key("lost")
        }),
    )
    .await;
    harness.sandboxes.set_state(
        &create_orphan(&harness, Some(key("busy"))).await,
        SandboxState::Running,
    );
    harness
        .sandboxes
        .set_state(&create_orphan(&harness, None).await, SandboxState::Broken);

    // An orphan with our tags must be older than `delegate.session`, which is 30 minutes. One
    // without tags must be older than `reaper.idle`, and is removed only with `untagged`.
    assert_eq!(reaped(&harness, ENABLED, SystemTime::now()).await, []);
    assert_eq!(
        reaped(&harness, ENABLED, in_days(99)).await,
        [Reaped::Orphan(ours)]
    );
    assert_eq!(
        reaped(
            &harness,
            ReaperConfig {
                untagged: true,
                ..ENABLED
            },
            in_days(99)
        )
        .await,
        [Reaped::Orphan(untagged)]
    );
    // These are another deployment's sandbox, a running one, and a broken one. A broken sandbox has
    // lost its tags, so it is removed only if this deployment had begun to remove it.
    assert_eq!(
        harness.sandboxes.states(),
        ["s3 suspended", "s4 running", "s5 broken"]
    );
}

#[tokio::test]
async fn a_pass_is_bounded_and_one_failure_does_not_stop_it() {
    let harness = TestHarness::new(&[("reaper.batch", "2")]).await;
    for id in ["a", "b", "c"] {
        harness.run_turn(id).await;
        create_orphan(&harness, Some(key("lost"))).await;
    }
    // The sandboxes s1, s3 and s5 belong to a, b and c, and the others are orphans. A batch is two
    // of each kind.
    harness.sandboxes.inner().fail = Some("kill s1");
    let expected = [
        Reaped::Thread(key("b")),
        Reaped::Orphan("s2".into()),
        Reaped::Orphan("s4".into()),
    ];
    assert_eq!(
        reaped(&harness, ENABLED, in_days(PAST_IDLE)).await,
        expected
    );
    // The second pass removes what is left: a, c and the orphan s6.
    assert_eq!(reaped(&harness, ENABLED, in_days(PAST_IDLE)).await.len(), 3);
}

#[tokio::test]
async fn passes_do_not_overlap() {
    let harness = TestHarness::new(&[]).await;
    // Holding the lock stands for a pass that is running in another process.
    let _other = FileLock::try_exclusive(
        &harness
            .open()
            .await
            .unwrap()
            .threads()
            .lock_file("reaper", &[]),
    )
    .unwrap();
    assert!(matches!(
        run_pass(&harness, ENABLED, PassMode::Real, in_days(PAST_IDLE)).await,
        Pass::Overlapping
    ));
}

#[tokio::test]
async fn the_reaper_needs_nothing_of_delegation() {
    let mut harness = TestHarness::new(&[]).await;
    harness.run_turn("t").await;
    // The skills folder does not exist, so this configuration cannot be used to delegate.
    harness.config = Config {
        skills: vec!["absent".into()],
        direct_tools: false,
        ..Config::default()
    };
    assert!(harness.open().await.is_err());

    let sandboxes = Arc::new(harness.sandboxes.clone());
    let manager = ConversationManager::open(
        &harness.config,
        &harness.limits,
        harness.directory.path(),
        sandboxes,
    );
    let dry_run = false;
    manager
        .await
        .unwrap()
        .reap(ENABLED, dry_run, in_days(PAST_IDLE))
        .await
        .unwrap();
    assert!(harness.record("t").await.is_none());
}

#[tokio::test]
async fn a_returning_user_either_keeps_everything_or_is_rejected() {
    let harness = TestHarness::new(&[]).await;
    let user = harness.open().await.unwrap();
    let reaper = harness.open().await.unwrap();
    for round in 0..20 {
        let id = round.to_string();
        harness.run_turn(&id).await;
        let listed = harness.record(&id).await.unwrap();
        let conversation = user.conversation("ann", &id).unwrap();

        // The reaper is stopped just after its claim. If it finished, the name would be free for a
        // new conversation.
        harness.sandboxes.inner().fail = Some("kill");
        let begin = conversation.begin();
        let retire = reaper.threads().retire(&listed, in_days(PAST_IDLE));
        // The first two rounds force each order, and the rest race.
        let (turn, _) = match round {
            0 => (begin.await, retire.await),
            1 => {
                let retired = retire.await;
                (begin.await, retired)
            }
            _ => tokio::join!(begin, retire),
        };

        let claimed = harness.record(&id).await.unwrap().retiring;
        // The fake clears `fail` when the failure is used.
        let tried_to_kill = harness.sandboxes.inner().fail.take().is_none();
        assert_eq!(tried_to_kill, claimed);
        assert_eq!(turn.is_err(), claimed);
        if round <= 1 {
            assert_eq!(claimed, round == 1);
        }
        match turn {
            Ok(turn) => assert_eq!(turn.read_file("kept.txt").await.unwrap().text, "kept"),
            Err(error) => assert_contains(error, "this conversation has been retired"),
        }
    }
}

#[tokio::test]
async fn a_pass_killed_at_each_step_is_finished_by_the_next() {
    // Each step is a call in the fake's log. `s1` is the conversation's sandbox, which is removed
    // first, and `s2` is the orphan. The reaper tries to attach to an orphan to see whether it is
    // running.
    for step in [
        "kill s1",
        "delete s1",
        "killed s1",
        "list",
        "attach s2",
        "kill s2",
        "delete s2",
        "killed s2",
    ] {
        let harness = TestHarness::new(&[]).await;
        harness.run_turn("t").await;
        create_orphan(&harness, Some(key("lost"))).await;
        harness.sandboxes.inner().hang = Some(step);
        tokio::select! {
            _ = run_pass(&harness, ENABLED, PassMode::Real, in_days(PAST_IDLE)) => panic!("it never reached {step}"),
            () = wait_until(|| harness.sandboxes.inner().hang.is_none()) => {}
        }

        // The record must outlast its sandbox, `s1`, or the next pass could not find what is left.
        let retiring = harness.record("t").await.map(|record| record.retiring);
        assert_eq!(
            retiring,
            if step.ends_with("s1") {
                Some(true)
            } else {
                None
            }
        );

        reaped(&harness, ENABLED, in_days(PAST_IDLE)).await;
        assert!(harness.record("t").await.is_none(), "{step}");
        assert!(harness.sandboxes.states().is_empty(), "{step}");
    }
}
