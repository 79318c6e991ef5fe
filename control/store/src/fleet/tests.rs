//! These tests cover the fleet's tables. `crate::tests` explains how they run on either database.

use std::ops::{Range, RangeInclusive};

use tokio::task::JoinSet;
use weir_limits::Limit;
use weir_limits::gateway::*;

use super::error::Result;
use super::*;
use crate::sql::sql;
use crate::tests::TestDatabase;

const WORKSPACE: &str = DEFAULT_WORKSPACE;
const NOW: u64 = 1_800_000_000_000;
/// The cursor that asks for the first page of a list.
const FIRST_PAGE: &str = "";
/// A page size that is larger than any list here.
const ALL: u32 = 2000;
/// The sandbox name in a token that is not a supervisor's.
const NO_SANDBOX: &str = "";

// These are values of the enums in `gateway.proto`.
const ROLE_USER: i32 = 2;
const RUNNING: i32 = 1;
const ENDED: i32 = 4;

async fn open(overrides: &[(Limit, u64)]) -> (TestDatabase, FleetStore) {
    let database = TestDatabase::new().await;
    let fleet = FleetStore::new(&database.open(overrides).await);
    (database, fleet)
}

fn template(name: impl ToString) -> StoredTemplate {
    StoredTemplate {
        name: name.to_string(),
        created: NOW,
        image: "debian".into(),
        workload: vec![0, 1, 255],
    }
}

fn token(id: &str, sandbox: &str) -> TokenRecord {
    TokenRecord {
        id: id.into(),
        role: ROLE_USER,
        workspace: WORKSPACE.into(),
        sandbox: sandbox.into(),
        created: NOW,
        ..TokenRecord::default()
    }
}

/// Returns a revision whose text also serves as its digest. An empty text makes a sandbox inherit.
fn revision(text: &str) -> RevisionContent {
    RevisionContent {
        text: text.into(),
        sha256: text.into(),
        ..RevisionContent::default()
    }
}

/// Enrols a sandbox. Its name also serves as its token's id and hash.
async fn enroll(fleet: &FleetStore, name: &str) -> Result<()> {
    let replace = false;
    fleet
        .enroll(&token(name, name), name, &Enrollment::default(), replace)
        .await
}

async fn send(fleet: &FleetStore, sandbox: &str, body: MessageBody) {
    fleet
        .store_messages(
            WORKSPACE,
            &[SupervisorMessage {
                sandbox: sandbox.into(),
                body,
            }],
            NOW,
        )
        .await
        .unwrap();
}

fn exceeds<T>(result: Result<T>, limit: Limit) -> bool {
    matches!(result, Err(FleetError::LimitExceeded(exceeded)) if exceeded.limit() == limit)
}

#[tokio::test]
async fn only_one_concurrent_insert_gets_the_last_template_slot() {
    let (database, fleet) = open(&[]).await;
    // A workspace may have 1,000 templates, so this leaves one slot.
    let mut transaction = fleet.begin_in(WORKSPACE).await.unwrap();
    for number in 0..999 {
        let insert = "INSERT INTO templates VALUES ($1, $2, 0, '', $3)";
        transaction
            .execute(sql!(insert, WORKSPACE, format!("t{number}"), vec![1u8]))
            .await
            .unwrap();
    }
    transaction.commit().await.unwrap();

    let other = FleetStore::new(&database.open(&[]).await);
    // In each round, six writers on two connection pools race for that slot.
    for _ in 0..5 {
        let mut racers = JoinSet::new();
        for (number, fleet) in [&fleet, &other]
            .into_iter()
            .cycle()
            .take(6)
            .cloned()
            .enumerate()
        {
            racers.spawn(async move {
                fleet
                    .create_template(WORKSPACE, &template(number))
                    .await
                    .map(|()| number)
            });
        }
        let (won, lost): (Vec<_>, Vec<_>) =
            racers.join_all().await.into_iter().partition(Result::is_ok);
        assert_eq!(won.len(), 1);
        assert!(lost.into_iter().all(|result| exceeds(result, TEMPLATES)));
        assert_eq!(
            fleet
                .templates(WORKSPACE, FIRST_PAGE, ALL)
                .await
                .unwrap()
                .len(),
            1000
        );

        // A name that is taken is reported as such, even when the workspace is full.
        let duplicate = fleet.create_template(WORKSPACE, &template("t1")).await;
        assert!(matches!(duplicate, Err(FleetError::AlreadyExists { .. })));
        fleet
            .delete_template(WORKSPACE, &won[0].as_ref().unwrap().to_string())
            .await
            .unwrap();
    }
}

#[tokio::test]
async fn templates_belong_to_one_workspace_and_come_in_byte_order() {
    let (_database, fleet) = open(&[]).await;
    fleet.create_workspace("other").await.unwrap();
    for name in ["ab", "a-c", "a0"] {
        fleet
            .create_template(WORKSPACE, &template(name))
            .await
            .unwrap();
    }
    let names = async |after| -> Vec<_> {
        fleet
            .templates(WORKSPACE, after, 2)
            .await
            .unwrap()
            .into_iter()
            .map(|template| template.name)
            .collect()
    };
    // In byte order `-` comes before `0`, and `0` before `b`. A language's collation may ignore the
    // hyphen.
    assert_eq!(names(FIRST_PAGE).await, ["a-c", "a0"]);
    assert_eq!(names("a0").await, ["ab"]);
    assert_eq!(
        fleet.template(WORKSPACE, "ab").await.unwrap(),
        template("ab")
    );
    assert!(matches!(
        fleet.template("other", "ab").await,
        Err(FleetError::NotFound {
            kind: "template",
            ..
        })
    ));
    assert!(matches!(
        fleet.templates("none", FIRST_PAGE, 1).await,
        Err(FleetError::NotFound {
            kind: "workspace",
            ..
        })
    ));
}

#[tokio::test]
async fn workspaces_tokens_and_sandboxes_are_counted() {
    let (_database, fleet) = open(&[(WORKSPACES, 2), (TOKENS, 1), (SANDBOXES, 1)]).await;
    // The default workspace always exists, and counts as the first of the two.
    fleet.create_workspace("a").await.unwrap();
    assert!(exceeds(fleet.create_workspace("b").await, WORKSPACES));
    enroll(&fleet, "one").await.unwrap();
    assert!(exceeds(enroll(&fleet, "two").await, SANDBOXES));
    // A sandbox's own token does not count towards `TOKENS`, so one more still fits.
    fleet
        .create_token(&token("x", NO_SANDBOX), "x")
        .await
        .unwrap();
    assert!(exceeds(
        fleet.create_token(&token("y", NO_SANDBOX), "y").await,
        TOKENS
    ));

    // Each rejected write has been rolled back.
    assert_eq!(
        fleet.workspaces(FIRST_PAGE, ALL).await.unwrap(),
        ["a", WORKSPACE]
    );
    assert_eq!(fleet.token_by_hash("two").await.unwrap(), None);
    assert_eq!(fleet.token_by_hash("y").await.unwrap(), None);
}

#[tokio::test]
async fn only_the_newest_startup_tokens_are_kept() {
    let (_database, fleet) = open(&[(STARTUP_TOKENS, 2)]).await;
    fleet
        .create_token(&token("other", NO_SANDBOX), "other")
        .await
        .unwrap();
    // A gateway creates such a token for itself when it starts. The ids run backwards, so that the
    // oldest is not also the first in the list, which is ordered by id.
    for (offset, id, kept) in [
        (1, "c", vec!["c"]),
        (2, "b", vec!["b", "c"]),
        (3, "a", vec!["a", "b"]),
    ] {
        let startup_token = TokenRecord {
            label: "start-up".into(),
            created: NOW + offset,
            ..token(id, NO_SANDBOX)
        };
        fleet
            .create_startup_token(&startup_token, id)
            .await
            .unwrap();
        let ids: Vec<_> = fleet
            .tokens(WORKSPACE, FIRST_PAGE, ALL)
            .await
            .unwrap()
            .into_iter()
            .map(|token| token.id)
            .collect();
        assert_eq!(ids, [kept, vec!["other"]].concat());
    }
}

#[tokio::test]
async fn only_an_empty_workspace_is_deleted_and_its_tokens_go_with_it() {
    let (_database, fleet) = open(&[]).await;
    fleet.create_workspace("a").await.unwrap();
    fleet
        .create_token(
            &TokenRecord {
                workspace: "a".into(),
                ..token("x", NO_SANDBOX)
            },
            "x",
        )
        .await
        .unwrap();
    fleet.create_template("a", &template("t")).await.unwrap();
    assert!(matches!(
        fleet.delete_workspace("a").await,
        Err(FleetError::Conflict(_))
    ));
    fleet.delete_template("a", "t").await.unwrap();
    fleet.delete_workspace("a").await.unwrap();
    assert_eq!(fleet.token_by_hash("x").await.unwrap(), None);
    // The default workspace can never be deleted, even when it is empty.
    assert!(matches!(
        fleet.delete_workspace(WORKSPACE).await,
        Err(FleetError::Conflict(_))
    ));
}

#[tokio::test]
async fn the_first_authority_is_kept() {
    let (_database, fleet) = open(&[]).await;
    // The authority is the gateways' CA. Each gateway offers one when it starts, and all must end
    // up with the same.
    assert_eq!(fleet.get_or_init_authority("a").await.unwrap(), "a");
    assert_eq!(fleet.get_or_init_authority("b").await.unwrap(), "a");
}

#[tokio::test]
async fn a_sandbox_has_one_token() {
    let (_database, fleet) = open(&[]).await;
    enroll(&fleet, "box").await.unwrap();
    assert!(matches!(
        enroll(&fleet, "box").await,
        Err(FleetError::AlreadyExists { .. })
    ));
    let replace = true;
    fleet
        .enroll(&token("new", "box"), "new", &Enrollment::default(), replace)
        .await
        .unwrap();
    assert_eq!(
        fleet.tokens(WORKSPACE, FIRST_PAGE, ALL).await.unwrap(),
        [token("new", "box")]
    );
    fleet.revoke_token("new").await.unwrap();
    assert_eq!(fleet.token_by_hash("new").await.unwrap(), None);
    // Replacing the token and revoking it have each recorded a change.
    assert_eq!(fleet.changes_after(0).await.unwrap().len(), 2);
}

#[tokio::test]
async fn only_ended_and_transient_sandboxes_expire() {
    let (_database, fleet) = open(&[]).await;
    // This enrols a sandbox at the time `created`, and returns the names of all that then exist.
    let enroll_at = async |name: &str, created, transient| {
        let enrollment = Enrollment {
            transient,
            ..Enrollment::default()
        };
        fleet
            .enroll(
                &TokenRecord {
                    created,
                    ..token(name, name)
                },
                name,
                &enrollment,
                false,
            )
            .await
            .unwrap();
        let sandboxes = fleet.sandboxes(WORKSPACE, FIRST_PAGE, ALL).await.unwrap();
        sandboxes
            .into_iter()
            .map(|sandbox| sandbox.name)
            .collect::<Vec<_>>()
    };
    for (name, transient) in [("ended", false), ("kept", false), ("transient", true)] {
        enroll_at(name, NOW, transient).await;
    }
    let ended = StatusReport {
        sequence: 1,
        state: ENDED,
        ..StatusReport::default()
    };
    send(&fleet, "ended", MessageBody::Status(ended)).await;

    // A record expires once it has been silent for longer than the retention time. Expired records
    // are deleted when another sandbox enrols.
    let expiry = NOW + SANDBOX_RETENTION.row().default;
    assert_eq!(
        enroll_at("x", expiry, false).await,
        ["ended", "kept", "transient", "x"]
    );
    assert_eq!(enroll_at("y", expiry + 1, false).await, ["kept", "x", "y"]);
    assert_eq!(fleet.token_by_hash("ended").await.unwrap(), None);
}

#[tokio::test]
async fn a_sandbox_revision_overrides_the_workspace_revision_until_it_inherits() {
    let (_database, fleet) = open(&[]).await;
    enroll(&fleet, "box").await.unwrap();
    assert_eq!(
        fleet.effective_revision(WORKSPACE, "box").await.unwrap(),
        None
    );

    // This pushes a revision, and returns whether the effective one is then the sandbox's own, and
    // its digest.
    let push = async |sandbox, text| {
        fleet
            .push_revision(WORKSPACE, sandbox, &revision(text))
            .await
            .unwrap();
        let effective = fleet
            .effective_revision(WORKSPACE, "box")
            .await
            .unwrap()
            .unwrap();
        (effective.id.own, effective.content.sha256)
    };
    assert_eq!(push(WHOLE_WORKSPACE, "a").await, (false, "a".into()));
    assert_eq!(push("box", "b").await, (true, "b".into()));
    assert_eq!(push(WHOLE_WORKSPACE, "c").await, (true, "b".into()));
    assert_eq!(push("box", "").await, (false, "c".into()));

    let unknown_sandbox = fleet.push_revision(WORKSPACE, "none", &revision("a")).await;
    assert!(matches!(
        unknown_sandbox,
        Err(FleetError::NotFound {
            kind: "sandbox",
            ..
        })
    ));

    // A sandbox's revisions are deleted with it, so a new one with the same name has none.
    fleet.delete_sandbox(WORKSPACE, "box").await.unwrap();
    enroll(&fleet, "box").await.unwrap();
    assert_eq!(
        fleet
            .revision_history(WORKSPACE, "box", u64::MAX, ALL)
            .await
            .unwrap(),
        []
    );
}

#[tokio::test]
async fn concurrent_pushes_are_numbered_without_gaps_and_the_oldest_are_deleted() {
    let overrides = [(REVISIONS, 3), (CHANGES, 4)];
    let (database, fleet) = open(&overrides).await;
    let other = FleetStore::new(&database.open(&overrides).await);
    let mut racers = JoinSet::new();
    for fleet in [fleet.clone(), other].into_iter().cycle().take(8) {
        racers.spawn(async move {
            fleet
                .push_revision(WORKSPACE, WHOLE_WORKSPACE, &revision("a"))
                .await
                .unwrap()
        });
    }
    let mut versions = racers.join_all().await;
    versions.sort_unstable();
    assert_eq!(versions, [1, 2, 3, 4, 5, 6, 7, 8]);
    let kept = fleet
        .revision_history(WORKSPACE, WHOLE_WORKSPACE, u64::MAX, ALL)
        .await
        .unwrap();
    assert_eq!(
        kept.iter()
            .map(|revision| revision.id.version)
            .collect::<Vec<_>>(),
        [8, 7, 6]
    );
    assert_eq!(
        fleet
            .changes_after(0)
            .await
            .unwrap()
            .iter()
            .map(|change| change.seq)
            .collect::<Vec<_>>(),
        [5, 6, 7, 8]
    );
    assert_eq!(fleet.last_change().await.unwrap(), 8);
}

#[tokio::test]
async fn a_report_counts_once_and_never_undoes_a_later_one() {
    let (_database, fleet) = open(&[(OUTCOMES, 3)]).await;
    enroll(&fleet, "box").await.unwrap();
    let id = |version| RevisionId {
        own: false,
        version,
    };
    // Each outcome's sequence number is its version. Version 4 fails to load, which leaves version
    // 3 in force.
    let outcome = |version| {
        let error = if version == 4 { "bad" } else { "" };
        RevisionOutcome {
            sequence: version,
            revision: id(version),
            error: error.into(),
            time: NOW,
        }
    };
    let report = |run: &str, versions: RangeInclusive<u64>| {
        let sequence = *versions.end();
        MessageBody::Status(StatusReport {
            run: run.into(),
            sequence,
            state: RUNNING,
            in_force: Some(id(sequence.min(3))),
            outcomes: versions.map(outcome).collect(),
        })
    };
    let versions = async || -> Vec<_> {
        fleet
            .outcomes(WORKSPACE, "box")
            .await
            .unwrap()
            .iter()
            .map(|outcome| outcome.revision.version)
            .collect()
    };

    // A supervisor sends its outcomes again until they are acknowledged, so reports overlap.
    for sent in [1..=2, 1..=2, 1..=3] {
        send(&fleet, "box", report("a", sent)).await;
    }
    assert_eq!(versions().await, [1, 2, 3]);

    // Only three outcomes are kept, so 4 evicts 1. The late report is ignored, because its sequence
    // number is below the last.
    send(&fleet, "box", report("a", 3..=4)).await;
    send(&fleet, "box", report("a", 1..=1)).await;
    assert_eq!(versions().await, [2, 3, 4]);

    let sandbox = fleet
        .sandboxes(WORKSPACE, FIRST_PAGE, 1)
        .await
        .unwrap()
        .remove(0);
    assert_eq!(sandbox.in_force, Some(id(3)));
    assert_eq!(
        sandbox.failure,
        Some(RevisionFailure {
            revision: id(4),
            error: "bad".into()
        })
    );
    let rollouts = [
        (
            3,
            Rollout {
                loaded: 1,
                failed: 0,
            },
        ),
        (
            4,
            Rollout {
                loaded: 0,
                failed: 1,
            },
        ),
    ];
    // A rollout counts only the running sandboxes that have reported at or after the given time.
    assert_eq!(
        fleet
            .rollout(WORKSPACE, WHOLE_WORKSPACE, NOW)
            .await
            .unwrap(),
        rollouts.into()
    );
    assert!(
        fleet
            .rollout(WORKSPACE, WHOLE_WORKSPACE, NOW + 1)
            .await
            .unwrap()
            .is_empty()
    );

    // Sequence numbers start again in a new run, so this report counts, and clears the failure.
    send(&fleet, "box", report("restarted", 1..=1)).await;
    assert_eq!(
        fleet.sandboxes(WORKSPACE, FIRST_PAGE, 1).await.unwrap()[0].failure,
        None
    );
}

#[tokio::test]
async fn each_sandbox_keeps_its_newest_lines() {
    let (_database, fleet) = open(&[]).await;
    // Each batch's content is a single byte, its mark, by which it is recognised when it is read
    // back.
    let batch = |mark, lines| {
        MessageBody::Logs(EncodedLogBatch {
            encoded: vec![mark],
            lines,
            dropped: 1,
        })
    };
    let marks = async |sandbox, after| -> Vec<_> {
        fleet
            .logs(WORKSPACE, sandbox, after)
            .await
            .unwrap()
            .batches
            .iter()
            .map(|batch| batch.encoded[0])
            .collect()
    };
    for name in ["busy", "quiet"] {
        enroll(&fleet, name).await.unwrap();
    }
    send(&fleet, "quiet", batch(99, 1)).await;
    // A batch from a sandbox that is not enrolled is discarded.
    send(&fleet, "not-enrolled", batch(98, 1)).await;
    // A sandbox keeps 2,000 lines. These batches reach that, so one more line evicts the first of
    // them.
    for mark in 0..20 {
        send(&fleet, "busy", batch(mark, 100)).await;
    }
    assert_eq!(marks("busy", 0).await, Vec::from_iter(0..20));

    send(&fleet, "busy", batch(20, 1)).await;
    assert_eq!(
        marks(WHOLE_WORKSPACE, 0).await,
        Vec::from_iter([99].into_iter().chain(1..=20))
    );
    // A tail starts at a whole batch, so the last two lines need the last two batches.
    assert_eq!(
        marks("busy", fleet.log_tail(WORKSPACE, "busy", 2).await.unwrap()).await,
        [19, 20]
    );
    assert_eq!(
        marks(
            WHOLE_WORKSPACE,
            fleet.log_tail(WORKSPACE, WHOLE_WORKSPACE, 0).await.unwrap()
        )
        .await,
        [0u8; 0]
    );
    // Each of the 21 batches from `busy` reported one dropped line.
    assert_eq!(
        fleet.sandboxes(WORKSPACE, FIRST_PAGE, 1).await.unwrap()[0].dropped_logs,
        21
    );
}

#[tokio::test]
async fn a_page_of_logs_is_bounded_in_bytes() {
    let (_database, fleet) = open(&[]).await;
    enroll(&fleet, "box").await.unwrap();
    // A page ends once it has 1 MiB, which is two of these batches.
    for _ in 0..3 {
        send(
            &fleet,
            "box",
            MessageBody::Logs(EncodedLogBatch {
                encoded: vec![0; 512 << 10],
                lines: 1,
                dropped: 0,
            }),
        )
        .await;
    }
    let first = fleet.logs(WORKSPACE, WHOLE_WORKSPACE, 0).await.unwrap();
    let second = fleet
        .logs(WORKSPACE, WHOLE_WORKSPACE, first.next)
        .await
        .unwrap();
    assert_eq!(
        [first, second].map(|page| (page.batches.len(), page.more)),
        [(2, true), (1, false)]
    );
}

#[tokio::test]
async fn a_proposal_is_decided_once_against_the_policy_that_was_read() {
    let (_database, fleet) = open(&[]).await;
    enroll(&fleet, "box").await.unwrap();
    let offer = async |ids: Range<u8>| {
        let offered: Vec<_> = ids
            .map(|id| OfferedProposal {
                id: id.to_string(),
                content: vec![id],
            })
            .collect();
        fleet.sync_proposals(WORKSPACE, "box", &offered).await
    };
    // A sandbox may have 16 pending proposals.
    assert!(exceeds(offer(0..17).await, PROPOSALS));
    // An offer returns each proposal's verdict, which is `None` while it is pending.
    assert_eq!(offer(0..16).await.unwrap(), vec![None; 16]);

    for text in ["a", "b"] {
        fleet
            .push_revision(WORKSPACE, WHOLE_WORKSPACE, &revision(text))
            .await
            .unwrap();
    }
    let first = fleet.pending_proposal(WORKSPACE, "0").await.unwrap();
    let approve = async |base| {
        fleet
            .approve_proposal(WORKSPACE, &first, base, &revision("c"))
            .await
    };
    let outdated = RevisionId {
        own: false,
        version: 1,
    };
    let newest = RevisionId {
        own: false,
        version: 2,
    };
    // An approval names the revision that it was based on, and fails if that is no longer the
    // effective one. It returns the version of the sandbox's own new revision.
    assert!(matches!(
        approve(outdated).await,
        Err(FleetError::Conflict(_))
    ));
    assert_eq!(approve(newest).await.unwrap(), 1);
    let added_by_approval = RevisionId {
        own: true,
        version: 1,
    };
    // This base is current, but the proposal is no longer pending.
    assert!(matches!(
        approve(added_by_approval).await,
        Err(FleetError::NotFound { .. })
    ));

    fleet.reject_proposal(WORKSPACE, "1", "no").await.unwrap();
    // An offer replaces the sandbox's whole set, so this one withdraws proposals 3 to 15.
    assert_eq!(
        offer(0..3).await.unwrap(),
        [
            Some(ProposalVerdict::Approved),
            Some(ProposalVerdict::Rejected("no".into())),
            None
        ]
    );

    fleet
        .update_proposal(WORKSPACE, "2", b"seen")
        .await
        .unwrap();
    let pending = StoredProposal {
        id: "2".into(),
        sandbox: "box".into(),
        content: "seen".into(),
        verdict: None,
    };
    assert_eq!(
        fleet
            .pending_proposals(WORKSPACE, FIRST_PAGE, ALL)
            .await
            .unwrap(),
        [pending]
    );
}
