//! What the reaper takes, and what it must leave.

use std::time::{Duration, SystemTime};

use weir_backend::{Sandboxes, Spec, State};
use weir_store::Kind;

use super::rig::{Rig, has, key, until};
use crate::lock::Lock;
use crate::threads::tags;
use crate::{Pass, Reaped, ReaperConfig, ThreadKey};

const ON: ReaperConfig = ReaperConfig { enabled: true, untagged: false };

fn in_days(days: u64) -> SystemTime {
    SystemTime::now() + Duration::from_hours(24 * days)
}

async fn pass(rig: &Rig, config: ReaperConfig, dry_run: bool, now: SystemTime) -> Pass {
    rig.open().await.unwrap().threads().reap(config, dry_run, now).await.unwrap()
}

async fn reaped(rig: &Rig, config: ReaperConfig, now: SystemTime) -> Vec<Reaped> {
    let Pass::Done(done) = pass(rig, config, false, now).await else { panic!("it did not run") };
    done.into_iter().filter_map(|(what, outcome)| outcome.ok().map(|()| what)).collect()
}

async fn stray(rig: &Rig, key: Option<ThreadKey>) -> String {
    let spec = Spec { tags: key.as_ref().map(tags).unwrap_or_default(), ..Spec::default() };
    let id = rig.sandboxes.create(&spec).await.unwrap().id().to_owned();
    rig.sandboxes.set(&id, State::Suspended);
    id
}

#[tokio::test]
async fn the_reaper_is_off_unless_enabled_and_zero_means_off() {
    for (idle, config) in [("1s", ReaperConfig::default()), ("0", ON)] {
        let rig = Rig::new(&[("reaper.idle", idle)]).await;
        rig.used("t").await;
        assert!(matches!(pass(&rig, config, false, in_days(9999)).await, Pass::Off));
        assert_eq!(rig.stored().await.unwrap(), "s1");
    }
}

#[tokio::test]
async fn a_dry_run_changes_nothing() {
    let rig = Rig::new(&[]).await;
    rig.used("t").await;
    stray(&rig, Some(key("lost"))).await;
    let before = rig.thread("t").await;
    assert!(
        matches!(pass(&rig, ReaperConfig::default(), true, in_days(31)).await, Pass::Done(done) if done.len() == 2)
    );
    assert_eq!((rig.thread("t").await, rig.sandboxes.states().len()), (before, 2));
}

#[tokio::test]
async fn idleness_counts_from_the_last_activity_and_not_from_creation() {
    let rig = Rig::new(&[]).await;
    rig.used("t").await;
    let last = rig.store().await.enter(&key("t"), in_days(400)).await.unwrap().updated_at;
    let bound = last + Duration::from_hours(24 * 30);
    assert_eq!(reaped(&rig, ON, bound).await, []);
    assert_eq!(reaped(&rig, ON, bound + Duration::from_millis(1)).await, [Reaped::Thread(key("t"))]);
    assert!(rig.thread("t").await.is_none() && rig.ledger(Kind::Receipt).await.is_empty());
    assert!(rig.sandboxes.states().is_empty());
}

#[tokio::test]
async fn a_sandbox_whose_conversation_lives_is_never_reaped_however_old() {
    let rig = Rig::new(&[]).await;
    rig.used("t").await;
    rig.sandboxes.world().all.get_mut("s1").unwrap().created = SystemTime::UNIX_EPOCH;
    assert_eq!(reaped(&rig, ReaperConfig { untagged: true, ..ON }, in_days(1)).await, []);
    assert_eq!(rig.sandboxes.states(), ["s1 suspended"]);
}

#[tokio::test]
async fn an_orphan_is_ours_old_enough_and_not_running() {
    let rig = Rig::new(&[]).await;
    let (ours, untagged) = (stray(&rig, Some(key("lost"))).await, stray(&rig, None).await);
    stray(&rig, Some(ThreadKey { deployment: "default2".into(), ..key("lost") })).await;
    rig.sandboxes.set(&stray(&rig, Some(key("busy"))).await, State::Running);
    rig.sandboxes.set(&stray(&rig, None).await, State::Broken);
    assert_eq!(reaped(&rig, ON, SystemTime::now()).await, []);
    assert_eq!(reaped(&rig, ON, in_days(99)).await, [Reaped::Orphan(ours)]);
    assert_eq!(reaped(&rig, ReaperConfig { untagged: true, ..ON }, in_days(99)).await, [Reaped::Orphan(untagged)]);
    assert_eq!(rig.sandboxes.states(), ["s3 suspended", "s4 running", "s5 broken"]);
}

#[tokio::test]
async fn a_pass_is_bounded_and_one_failure_does_not_stop_it() {
    let rig = Rig::new(&[("reaper.batch", "2")]).await;
    for id in ["a", "b", "c"] {
        rig.used(id).await;
        stray(&rig, Some(key("lost"))).await;
    }
    rig.sandboxes.world().fail = Some("kill s1");
    let expected = [Reaped::Thread(key("b")), Reaped::Orphan("s2".into()), Reaped::Orphan("s4".into())];
    assert_eq!(reaped(&rig, ON, in_days(31)).await, expected);
    assert_eq!(reaped(&rig, ON, in_days(31)).await.len(), 3);
}

#[tokio::test]
async fn passes_do_not_overlap() {
    let rig = Rig::new(&[]).await;
    let _other = Lock::alone(&rig.open().await.unwrap().threads().lock_file("reaper", &[])).unwrap();
    assert!(matches!(pass(&rig, ON, false, in_days(31)).await, Pass::Overlapping));
}

#[tokio::test]
async fn the_reaper_needs_nothing_of_delegation() {
    let mut rig = Rig::new(&[]).await;
    rig.used("t").await;
    let config = crate::Config { skills: vec!["absent".into()], direct_tools: false, ..Default::default() };
    rig.config = config.clone();
    assert!(rig.open().await.is_err());
    let threads =
        crate::Threads::open(&config, &rig.limits, rig.directory.path(), std::sync::Arc::new(rig.sandboxes.clone()));
    threads.await.unwrap().reap(ON, false, in_days(31)).await.unwrap();
    assert!(rig.thread("t").await.is_none());
}

#[tokio::test]
async fn a_returning_user_either_keeps_everything_or_is_refused() {
    let rig = Rig::new(&[]).await;
    let (user, reaper) = (rig.open().await.unwrap(), rig.open().await.unwrap());
    for round in 0..20 {
        let id = round.to_string();
        rig.used(&id).await;
        let (listed, conversation) = (rig.thread(&id).await.unwrap(), user.conversation("ann", &id).unwrap());
        // The reaper stops once it has its claim: after its last step, the name would be free for a new conversation.
        rig.sandboxes.world().fail = Some("kill");
        let (returning, retiring) = (conversation.begin(), reaper.threads().retire(&listed, in_days(31)));
        let (turn, _) = match round {
            0 => (returning.await, retiring.await),
            1 => {
                let retired = retiring.await;
                (returning.await, retired)
            }
            _ => tokio::join!(returning, retiring),
        };
        let (claimed, killing) = (rig.thread(&id).await.unwrap().retiring, rig.sandboxes.world().fail.take().is_none());
        assert!(claimed == killing && claimed == turn.is_err() && (round > 1 || claimed == (round == 1)));
        match turn {
            Ok(turn) => assert_eq!(turn.read_file("kept.txt").await.unwrap().text, "kept"),
            Err(error) => has(error, "this conversation has been retired"),
        }
    }
}

#[tokio::test]
async fn a_pass_killed_at_each_step_is_finished_by_the_next() {
    for step in ["kill s1", "delete s1", "killed s1", "list", "attach s2", "kill s2", "delete s2", "killed s2"] {
        let rig = Rig::new(&[]).await;
        rig.used("t").await;
        stray(&rig, Some(key("lost"))).await;
        rig.sandboxes.world().hang = Some(step);
        tokio::select! {
            _ = pass(&rig, ON, false, in_days(31)) => panic!("it never reached {step}"),
            () = until(|| rig.sandboxes.world().hang.is_none()) => {}
        }
        // The record outlasts the sandbox, or the next pass could not find what is left.
        assert_eq!(rig.thread("t").await.map(|thread| thread.retiring), step.ends_with("s1").then_some(true));
        reaped(&rig, ON, in_days(31)).await;
        assert!(rig.thread("t").await.is_none() && rig.sandboxes.states().is_empty(), "{step}");
    }
}
