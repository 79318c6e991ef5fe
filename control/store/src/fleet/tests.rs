//! The gateway's part of the one suite: see `crate::tests` for how it runs on either database.

use tokio::task::JoinSet;
use weir_limits::Limit;
use weir_limits::gateway::*;

use super::*;
use crate::tests::Database;

const W: &str = "default";
const NOW: u64 = 1_800_000_000_000;

async fn open(figures: &[(Limit, u64)]) -> (Database, Fleet) {
    let database = Database::new().await;
    let fleet = Fleet::new(&database.open(figures).await);
    (database, fleet)
}

fn template(name: impl ToString) -> Template {
    Template { name: name.to_string(), created: NOW, image: "debian".into(), workload: vec![0, 1, 255] }
}

fn token(id: &str, sandbox: &str) -> Token {
    Token { id: id.into(), role: 2, workspace: W.into(), sandbox: sandbox.into(), created: NOW, ..Token::default() }
}

fn revision(text: &str) -> NewRevision {
    NewRevision { text: text.into(), sha256: text.into(), ..NewRevision::default() }
}

async fn enroll(fleet: &Fleet, name: &str) -> Result<()> {
    fleet.enroll((&token(name, name), name), &Enrollment::default(), false).await
}

async fn tell(fleet: &Fleet, sandbox: &str, news: News) {
    fleet.receive(W, &[Arrival { sandbox: sandbox.into(), news }], NOW).await.unwrap();
}

fn is_full<T>(outcome: Result<T>, limit: Limit) -> bool {
    matches!(outcome, Err(FleetError::Full(full)) if full.limit() == limit)
}

#[tokio::test]
async fn of_all_who_race_for_the_last_template_one_wins() {
    let (database, fleet) = open(&[]).await;
    let mut write = fleet.write(W).await.unwrap();
    for number in 0..999 {
        write
            .run(sql!("INSERT INTO templates VALUES ($1, $2, 0, '', $3)", W, format!("t{number}"), vec![1u8]))
            .await
            .unwrap();
    }
    write.commit().await.unwrap();
    let other = Fleet::new(&database.open(&[]).await);
    for _ in 0..5 {
        let mut racers = JoinSet::new();
        for (number, fleet) in [&fleet, &other].into_iter().cycle().take(6).cloned().enumerate() {
            racers.spawn(async move { fleet.create_template(W, &template(number)).await.map(|()| number) });
        }
        let (won, lost): (Vec<_>, Vec<_>) = racers.join_all().await.into_iter().partition(Result::is_ok);
        assert_eq!(won.len(), 1);
        assert!(lost.into_iter().all(|outcome| is_full(outcome, TEMPLATES)));
        assert_eq!(fleet.templates(W, "", 2000).await.unwrap().len(), 1000);
        assert!(matches!(fleet.create_template(W, &template("t1")).await, Err(FleetError::Exists(..))));
        fleet.delete_template(W, &won[0].as_ref().unwrap().to_string()).await.unwrap();
    }
}

#[tokio::test]
async fn templates_belong_to_one_workspace_and_come_in_byte_order() {
    let (_database, fleet) = open(&[]).await;
    fleet.create_workspace("other").await.unwrap();
    for name in ["ab", "a-c", "a0"] {
        fleet.create_template(W, &template(name)).await.unwrap();
    }
    let names = async |after| -> Vec<_> {
        fleet.templates(W, after, 2).await.unwrap().into_iter().map(|template| template.name).collect()
    };
    assert_eq!((names("").await, names("a0").await), (vec!["a-c".into(), "a0".into()], vec!["ab".to_owned()]));
    assert_eq!(fleet.template(W, "ab").await.unwrap(), template("ab"));
    assert!(matches!(fleet.template("other", "ab").await, Err(FleetError::Missing("template", _))));
    assert!(matches!(fleet.templates("none", "", 1).await, Err(FleetError::Missing("workspace", _))));
}

#[tokio::test]
async fn workspaces_tokens_and_sandboxes_are_counted() {
    let (_database, fleet) = open(&[(WORKSPACES, 2), (TOKENS, 1), (SANDBOXES, 1)]).await;
    fleet.create_workspace("a").await.unwrap();
    assert!(is_full(fleet.create_workspace("b").await, WORKSPACES));
    enroll(&fleet, "one").await.unwrap();
    assert!(is_full(enroll(&fleet, "two").await, SANDBOXES));
    fleet.create_token(&token("x", ""), "x").await.unwrap();
    assert!(is_full(fleet.create_token(&token("y", ""), "y").await, TOKENS));
    assert_eq!(fleet.workspaces("", 9).await.unwrap(), ["a", W]);
    assert_eq!((fleet.token("two").await.unwrap(), fleet.token("y").await.unwrap()), (None, None));
}

#[tokio::test]
async fn only_the_newest_startup_tokens_are_kept() {
    let (_database, fleet) = open(&[(weir_limits::gateway::STARTUP_TOKENS, 2)]).await;
    fleet.create_token(&token("other", ""), "other").await.unwrap();
    for (age, id, kept) in [(1, "c", vec!["c"]), (2, "b", vec!["b", "c"]), (3, "a", vec!["a", "b"])] {
        let made = Token { label: "start-up".into(), created: NOW + age, ..token(id, "") };
        fleet.create_first_token(&made, id).await.unwrap();
        let ids: Vec<_> = fleet.tokens(W, "", 9).await.unwrap().into_iter().map(|token| token.id).collect();
        assert_eq!(ids, [kept, vec!["other"]].concat());
    }
}

#[tokio::test]
async fn a_workspace_goes_only_when_empty_and_takes_its_tokens() {
    let (_database, fleet) = open(&[]).await;
    fleet.create_workspace("a").await.unwrap();
    fleet.create_token(&Token { workspace: "a".into(), ..token("x", "") }, "x").await.unwrap();
    fleet.create_template("a", &template("t")).await.unwrap();
    assert!(matches!(fleet.delete_workspace("a").await, Err(FleetError::Conflict(_))));
    fleet.delete_template("a", "t").await.unwrap();
    fleet.delete_workspace("a").await.unwrap();
    assert_eq!(fleet.token("x").await.unwrap(), None);
    assert!(matches!(fleet.delete_workspace(W).await, Err(FleetError::Conflict(_))));
}

#[tokio::test]
async fn the_first_authority_is_kept() {
    let (_database, fleet) = open(&[]).await;
    assert_eq!([fleet.authority("a").await.unwrap(), fleet.authority("b").await.unwrap()], ["a", "a"]);
}

#[tokio::test]
async fn a_sandbox_has_one_token() {
    let (_database, fleet) = open(&[]).await;
    enroll(&fleet, "box").await.unwrap();
    assert!(matches!(enroll(&fleet, "box").await, Err(FleetError::Exists(..))));
    fleet.enroll((&token("new", "box"), "new"), &Enrollment::default(), true).await.unwrap();
    assert_eq!(fleet.tokens(W, "", 9).await.unwrap(), [token("new", "box")]);
    fleet.revoke("new").await.unwrap();
    assert_eq!(fleet.token("new").await.unwrap(), None);
    assert_eq!(fleet.changes(0).await.unwrap().len(), 2);
}

#[tokio::test]
async fn only_ended_and_transient_sandboxes_expire() {
    let (_database, fleet) = open(&[]).await;
    let enroll_at = async |name: &str, created, transient| {
        let what = Enrollment { transient, ..Enrollment::default() };
        fleet.enroll((&Token { created, ..token(name, name) }, name), &what, false).await.unwrap();
        fleet.sandboxes(W, "", 9).await.unwrap().into_iter().map(|sandbox| sandbox.name).collect::<Vec<_>>()
    };
    for (name, transient) in [("ended", false), ("kept", false), ("transient", true)] {
        enroll_at(name, NOW, transient).await;
    }
    tell(&fleet, "ended", News::Status(Report { sequence: 1, state: 4, ..Report::default() })).await;
    let bound = NOW + SANDBOX_RETENTION.row().default;
    assert_eq!(enroll_at("x", bound, false).await, ["ended", "kept", "transient", "x"]);
    assert_eq!(enroll_at("y", bound + 1, false).await, ["kept", "x", "y"]);
    assert_eq!(fleet.token("ended").await.unwrap(), None);
}

#[tokio::test]
async fn a_sandboxs_own_revision_outranks_its_workspaces_until_it_inherits() {
    let (_database, fleet) = open(&[]).await;
    enroll(&fleet, "box").await.unwrap();
    let effective = async || fleet.effective(W, "box").await.unwrap().map(|found| (found.id.own, found.content.sha256));
    assert_eq!(effective().await, None);
    for (sandbox, text, expected) in
        [("", "a", (false, "a")), ("box", "b", (true, "b")), ("", "c", (true, "b")), ("box", "", (false, "c"))]
    {
        fleet.push(W, sandbox, &revision(text)).await.unwrap();
        assert_eq!(effective().await, Some((expected.0, expected.1.into())));
    }
    assert!(matches!(fleet.push(W, "none", &revision("a")).await, Err(FleetError::Missing("sandbox", _))));
    fleet.delete_sandbox(W, "box").await.unwrap();
    enroll(&fleet, "box").await.unwrap();
    assert_eq!(fleet.history(W, "box", u64::MAX, 9).await.unwrap(), []);
}

#[tokio::test]
async fn racing_pushes_are_numbered_without_gaps_and_the_oldest_go() {
    let figures = [(REVISIONS, 3), (CHANGES, 4)];
    let (database, fleet) = open(&figures).await;
    let (other, mut racers) = (Fleet::new(&database.open(&figures).await), JoinSet::new());
    for fleet in [fleet.clone(), other].into_iter().cycle().take(8) {
        racers.spawn(async move { fleet.push(W, "", &revision("a")).await.unwrap() });
    }
    let mut versions = racers.join_all().await;
    versions.sort_unstable();
    assert_eq!(versions, [1, 2, 3, 4, 5, 6, 7, 8]);
    let kept = fleet.history(W, "", u64::MAX, 9).await.unwrap();
    assert_eq!(kept.iter().map(|revision| revision.id.version).collect::<Vec<_>>(), [8, 7, 6]);
    assert_eq!(fleet.changes(0).await.unwrap().iter().map(|change| change.seq).collect::<Vec<_>>(), [5, 6, 7, 8]);
    assert_eq!(fleet.last_change().await.unwrap(), 8);
}

#[tokio::test]
async fn a_report_counts_once_and_never_undoes_a_later_one() {
    let (_database, fleet) = open(&[(OUTCOMES, 3)]).await;
    enroll(&fleet, "box").await.unwrap();
    let id = |version| RevisionId { own: false, version };
    let report = |run: &str, versions: std::ops::RangeInclusive<u64>| {
        let outcome = |at| Outcome { sequence: at, revision: id(at), error: "bad".repeat((at == 4).into()), time: NOW };
        let (sequence, outcomes) = (*versions.end(), versions.map(outcome).collect());
        News::Status(Report { run: run.into(), sequence, state: 1, in_force: Some(id(sequence.min(3))), outcomes })
    };
    let versions = async || -> Vec<_> {
        fleet.outcomes(W, "box").await.unwrap().iter().map(|outcome| outcome.revision.version).collect()
    };
    for sent in [1..=2, 1..=2, 1..=3] {
        tell(&fleet, "box", report("a", sent)).await;
    }
    assert_eq!(versions().await, [1, 2, 3]);
    tell(&fleet, "box", report("a", 3..=4)).await;
    tell(&fleet, "box", report("a", 1..=1)).await;
    assert_eq!(versions().await, [2, 3, 4]);
    let sandbox = fleet.sandboxes(W, "", 1).await.unwrap().remove(0);
    assert_eq!((sandbox.in_force, sandbox.failure), (Some(id(3)), Some((id(4), "bad".into()))));
    assert_eq!(fleet.uptake(W, "", NOW).await.unwrap(), [(3, (1, 0)), (4, (0, 1))].into());
    assert!(fleet.uptake(W, "", NOW + 1).await.unwrap().is_empty());

    tell(&fleet, "box", report("restarted", 1..=1)).await;
    assert_eq!(fleet.sandboxes(W, "", 1).await.unwrap()[0].failure, None);
}

#[tokio::test]
async fn each_sandbox_keeps_its_newest_lines() {
    let (_database, fleet) = open(&[]).await;
    let batch = |mark, lines| News::Logs(Batch { encoded: vec![mark], lines, dropped: 1 });
    let marks = async |sandbox, after| -> Vec<_> {
        fleet.logs(W, sandbox, after).await.unwrap().batches.iter().map(|(_, batch)| batch[0]).collect()
    };
    for name in ["busy", "quiet"] {
        enroll(&fleet, name).await.unwrap();
    }
    tell(&fleet, "quiet", batch(99, 1)).await;
    tell(&fleet, "forgotten", batch(98, 1)).await;
    for mark in 0..20 {
        tell(&fleet, "busy", batch(mark, 100)).await;
    }
    assert_eq!(marks("busy", 0).await, Vec::from_iter(0..20));
    tell(&fleet, "busy", batch(20, 1)).await;
    assert_eq!(marks("", 0).await, Vec::from_iter([99].into_iter().chain(1..=20)));
    assert_eq!(marks("busy", fleet.log_tail(W, "busy", 2).await.unwrap()).await, [19, 20]);
    assert_eq!(marks("", fleet.log_tail(W, "", 0).await.unwrap()).await, [0u8; 0]);
    assert_eq!(fleet.sandboxes(W, "", 1).await.unwrap()[0].dropped_logs, 21);
}

#[tokio::test]
async fn a_page_of_logs_is_bounded_in_bytes() {
    let (_database, fleet) = open(&[]).await;
    enroll(&fleet, "box").await.unwrap();
    for _ in 0..3 {
        tell(&fleet, "box", News::Logs(Batch { encoded: vec![0; 512 << 10], lines: 1, dropped: 0 })).await;
    }
    let first = fleet.logs(W, "", 0).await.unwrap();
    let second = fleet.logs(W, "", first.next).await.unwrap();
    assert_eq!([first, second].map(|page| (page.batches.len(), page.more)), [(2, true), (1, false)]);
}

#[tokio::test]
async fn a_proposal_is_decided_once_against_the_policy_that_was_read() {
    let (_database, fleet) = open(&[]).await;
    enroll(&fleet, "box").await.unwrap();
    let offer = async |ids: std::ops::Range<u8>| {
        fleet.offer(W, "box", &ids.map(|id| (id.to_string(), vec![id])).collect::<Vec<_>>()).await
    };
    assert!(is_full(offer(0..17).await, PROPOSALS));
    assert_eq!(offer(0..16).await.unwrap(), vec![None; 16]);
    for text in ["a", "b"] {
        fleet.push(W, "", &revision(text)).await.unwrap();
    }
    let first = fleet.proposal(W, "0").await.unwrap();
    let approve = async |own, version| fleet.approve(W, &first, RevisionId { own, version }, &revision("c")).await;
    assert!(matches!(approve(false, 1).await, Err(FleetError::Conflict(_))));
    assert_eq!(approve(false, 2).await.unwrap(), 1);
    assert!(matches!(approve(true, 1).await, Err(FleetError::Missing(..))));
    fleet.reject(W, "1", "no").await.unwrap();
    assert_eq!(offer(0..3).await.unwrap(), [Some(Verdict::Approved), Some(Verdict::Rejected("no".into())), None]);
    fleet.shown(W, "2", b"seen").await.unwrap();
    let waiting = Proposal { id: "2".into(), sandbox: "box".into(), content: "seen".into(), verdict: None };
    assert_eq!(fleet.proposals(W, "", 99).await.unwrap(), [waiting]);
}
