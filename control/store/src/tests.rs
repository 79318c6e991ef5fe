//! These tests cover opening a store, conversations and ledgers.
//!
//! A conversation's *ledger* lists its earlier tasks and files. The reaper *claims* an idle
//! conversation, which blocks all writes to it, and then *retires* (deletes) it.
//!
//! They run on SQLite by default. If `WEIR_TEST_POSTGRES` is the URL of a PostgreSQL database, they
//! run there instead, each in a schema of its own.

use std::os::unix::fs::PermissionsExt;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use sqlx::{AnyPool, AssertSqlSafe, Row};
use tempfile::TempDir;
use weir_limits::delegate::*;
use weir_limits::{Layer, Limit, Limits, Settings};

use crate::*;

/// An empty database for one test.
pub(crate) struct TestDatabase {
    dir: TempDir,
    url: Option<String>,
}

impl TestDatabase {
    /// Creates a PostgreSQL schema if a server is configured, and otherwise a directory for SQLite.
    pub(crate) async fn new() -> Self {
        let Ok(server) = std::env::var("WEIR_TEST_POSTGRES") else {
            return Self::sqlite();
        };
        sqlx::any::install_default_drivers();
        let schema = format!("t{:x}", fastrand::u64(..));
        let pool = AnyPool::connect(&server).await.unwrap();
        sqlx::query(AssertSqlSafe(format!("CREATE SCHEMA {schema}")))
            .execute(&pool)
            .await
            .unwrap();
        pool.close().await;
        Self {
            url: Some(format!("{server}?options=-csearch_path%3D{schema}")),
            ..Self::sqlite()
        }
    }

    fn sqlite() -> Self {
        // The name has characters that are special in a URL, which the store must escape.
        Self {
            dir: TempDir::with_prefix("odd ?#% name").unwrap(),
            url: None,
        }
    }

    /// Opens a store with the given limit values. Each store has its own connections, as another
    /// process would.
    pub(crate) async fn open(&self, overrides: &[(Limit, u64)]) -> Store {
        let mut settings = Settings::default();
        for &(limit, value) in overrides {
            settings.set_value(Layer::Operator, limit, value).unwrap();
        }
        Store::open(
            self.url.as_deref(),
            self.dir.path(),
            &Limits::new(&settings),
        )
        .await
        .unwrap()
    }
}

fn key(id: &str) -> ConversationKey {
    ConversationKey {
        deployment: "default".into(),
        owner: "ann".into(),
        id: id.into(),
    }
}

/// Returns the time that is `seconds` after an arbitrary start.
fn at(seconds: u64) -> SystemTime {
    UNIX_EPOCH + Duration::from_secs(1_800_000_000 + seconds)
}

fn entry(kind: LedgerKind, subject: impl ToString) -> LedgerEntry {
    LedgerEntry {
        kind,
        sandbox: "box".into(),
        subject: subject.to_string(),
        detail: "detail".into(),
    }
}

fn ids(conversations: &[ConversationRecord]) -> Vec<&str> {
    conversations
        .iter()
        .map(|conversation| conversation.key.id.as_str())
        .collect()
}

#[tokio::test]
async fn a_conversation_keeps_its_sandbox_and_host_across_connections() {
    let database = TestDatabase::new().await;
    let store = database.open(&[]).await;
    let placement = Placement {
        host: "h".into(),
        id: "s".into(),
    };
    assert_eq!(
        store.begin_turn(&key("a"), at(0)).await.unwrap().sandbox,
        None
    );

    store
        .set_sandbox(&key("a"), Some(&placement))
        .await
        .unwrap();
    let record = database
        .open(&[])
        .await
        .begin_turn(&key("a"), at(9))
        .await
        .unwrap();
    let expected = ConversationRecord {
        key: key("a"),
        sandbox: Some(placement),
        updated_at: at(9),
        retiring: false,
    };
    assert_eq!(record, expected);

    store.set_sandbox(&key("a"), None).await.unwrap();
    assert_eq!(
        store
            .conversation(&key("a"))
            .await
            .unwrap()
            .unwrap()
            .sandbox,
        None
    );
}

#[tokio::test]
async fn owners_and_deployments_do_not_share_a_conversation() {
    let database = TestDatabase::new().await;
    let store = database.open(&[]).await;
    let others = [
        ConversationKey {
            owner: "bo".into(),
            ..key("a")
        },
        ConversationKey {
            deployment: "staging".into(),
            ..key("a")
        },
    ];
    store.begin_turn(&key("a"), at(0)).await.unwrap();
    store
        .append_to_ledger(&key("a"), &entry(LedgerKind::Episode, "secret"))
        .await
        .unwrap();
    for other in others {
        store.begin_turn(&other, at(0)).await.unwrap();
        assert_eq!(store.ledger(&other, LedgerKind::Episode).await.unwrap(), []);
    }
    assert_eq!(
        store
            .idle_conversations("staging", at(1), None)
            .await
            .unwrap()
            .len(),
        1
    );
}

#[tokio::test]
async fn conversation_names_are_bounded_and_have_no_control_characters() {
    let database = TestDatabase::new().await;
    let store = database.open(&[]).await;
    // A name may have 128 bytes, and characters that are special in SQL or in a path.
    for good in ["x".repeat(128), "it's; -- ../é".into()] {
        assert_eq!(
            store.begin_turn(&key(&good), at(0)).await.unwrap().key.id,
            good
        );
    }
    assert!(matches!(
        store.begin_turn(&key(&"x".repeat(129)), at(0)).await,
        Err(StoreError::Limit(_))
    ));
    for bad in ["", "a\nb", "\0"] {
        // The error calls the name a thread, because users give it with `--thread`.
        assert!(matches!(
            store.begin_turn(&key(bad), at(0)).await,
            Err(StoreError::Name("thread"))
        ));
    }
}

#[tokio::test]
async fn a_new_turn_and_a_claim_never_both_succeed() {
    let database = TestDatabase::new().await;
    let user = database.open(&[]).await;
    let reaper = database.open(&[]).await;
    for round in 0..60 {
        let key = key(&round.to_string());
        let listed = user.begin_turn(&key, at(0)).await.unwrap();

        // The user returns within the same tick of the clock, which must still count as activity.
        let begin_turn = user.begin_turn(&key, at(0));
        let claim = reaper.claim(&listed, at(1));
        // The first two rounds force each order, and the rest race.
        let (turn, claimed) = match round {
            0 => (begin_turn.await, claim.await),
            1 => {
                let claimed = claim.await;
                (begin_turn.await, claimed)
            }
            _ => tokio::join!(begin_turn, claim),
        };

        let claimed = claimed.unwrap();
        assert_eq!(
            user.conversation(&key).await.unwrap().unwrap().retiring,
            claimed
        );
        if claimed {
            assert!(matches!(turn, Err(StoreError::Retired)));
        } else {
            assert!(turn.is_ok());
        }
        if round <= 1 {
            assert_eq!(claimed, round == 1);
        }
    }
}

#[tokio::test]
async fn a_claim_can_be_taken_again_and_stops_every_write() {
    let database = TestDatabase::new().await;
    let store = database.open(&[]).await;
    store.begin_turn(&key("a"), at(0)).await.unwrap();
    store
        .append_to_ledger(&key("a"), &entry(LedgerKind::Receipt, "/f"))
        .await
        .unwrap();
    for _ in 0..2 {
        let listed = store
            .idle_conversations("default", at(5), None)
            .await
            .unwrap();
        assert!(store.claim(&listed[0], at(6)).await.unwrap());
    }
    assert!(matches!(
        store.touch(&key("a"), at(7)).await,
        Err(StoreError::Retired)
    ));
    assert!(matches!(
        store.set_sandbox(&key("a"), None).await,
        Err(StoreError::Retired)
    ));
    assert!(matches!(
        store
            .append_to_ledger(&key("a"), &entry(LedgerKind::Episode, ""))
            .await,
        Err(StoreError::Retired)
    ));
    store.retire(&key("a")).await.unwrap();
    assert!(matches!(
        store.touch(&key("a"), at(7)).await,
        Err(StoreError::Retired)
    ));

    // A late reaper pass must not delete a new conversation that has taken the same name.
    store.begin_turn(&key("a"), at(8)).await.unwrap();
    store.retire(&key("a")).await.unwrap();
    assert!(store.conversation(&key("a")).await.unwrap().is_some());
    assert_eq!(
        store.ledger(&key("a"), LedgerKind::Receipt).await.unwrap(),
        []
    );
}

#[tokio::test]
async fn idle_conversations_are_listed_oldest_first_in_a_bounded_batch() {
    let database = TestDatabase::new().await;
    let store = database.open(&[(REAPER_BATCH, 2)]).await;
    for (id, used) in [("c", 3), ("a", 1), ("b", 2), ("fresh", 9)] {
        store.begin_turn(&key(id), at(used)).await.unwrap();
    }
    store
        .set_sandbox(
            &key("a"),
            Some(&Placement {
                host: "far".into(),
                id: "s".into(),
            }),
        )
        .await
        .unwrap();
    // A conversation is idle if it was last used strictly before the given time.
    assert_eq!(
        ids(&store
            .idle_conversations("default", at(2), None)
            .await
            .unwrap()),
        ["a"]
    );
    assert_eq!(
        ids(&store
            .idle_conversations("default", at(9), None)
            .await
            .unwrap()),
        ["a", "b"]
    );
    assert_eq!(
        ids(&store
            .idle_conversations("default", at(9), Some("far"))
            .await
            .unwrap()),
        ["a", "b"]
    );
    // A host's list leaves out conversations whose sandbox is elsewhere, and keeps those with none.
    assert_eq!(
        ids(&store
            .idle_conversations("default", at(9), Some("near"))
            .await
            .unwrap()),
        ["b", "c"]
    );
}

#[tokio::test]
async fn pending_claims_do_not_count_towards_the_batch() {
    let database = TestDatabase::new().await;
    let store = database.open(&[(REAPER_BATCH, 2)]).await;
    for (id, used, host) in [
        ("a", 1, "far"),
        ("b", 2, "far"),
        ("c", 3, "near"),
        ("fresh", 9, "near"),
    ] {
        store.begin_turn(&key(id), at(used)).await.unwrap();
        store
            .set_sandbox(
                &key(id),
                Some(&Placement {
                    host: host.into(),
                    id: "s".into(),
                }),
            )
            .await
            .unwrap();
    }
    // This claims the first batch, `a` and `b`. They then wait for their host, and make way for
    // `c`.
    for conversation in store
        .unclaimed_conversations("default", at(9))
        .await
        .unwrap()
    {
        assert!(store.claim(&conversation, at(10)).await.unwrap());
    }
    assert_eq!(
        ids(&store
            .unclaimed_conversations("default", at(9))
            .await
            .unwrap()),
        ["c"]
    );
    assert_eq!(
        ids(&store.claimed_conversations("default", "far").await.unwrap()),
        ["a", "b"]
    );
    assert_eq!(
        store
            .claimed_conversations("default", "near")
            .await
            .unwrap(),
        []
    );
    assert_eq!(store.hosts_with_claims("default").await.unwrap(), ["far"]);
    assert!(store.hosts_with_claims("other").await.unwrap().is_empty());
}

#[tokio::test]
async fn the_idle_query_walks_an_index_and_sorts_nothing() {
    let database = TestDatabase::sqlite();
    let store = database.open(&[]).await;
    let explain = sqlx::query(AssertSqlSafe(format!(
        "EXPLAIN QUERY PLAN {}",
        conversations::IDLE_QUERY
    )));
    let plan = explain
        .bind("default")
        .bind(1)
        .bind("h")
        .bind(500)
        .fetch_all(&store.pool)
        .await
        .unwrap();
    let plan: Vec<String> = plan.iter().map(|step| step.get("detail")).collect();
    assert_eq!(
        plan,
        ["SEARCH threads USING INDEX threads_by_idleness (deployment=? AND updated_at<?)"]
    );
}

#[tokio::test]
async fn conversations_are_paginated() {
    let database = TestDatabase::new().await;
    let store = database.open(&[(STORE_PAGE, 2)]).await;
    for id in ["b", "c", "a"] {
        store.begin_turn(&key(id), at(0)).await.unwrap();
    }
    assert_eq!(
        ids(&store.conversations("default", None).await.unwrap()),
        ["a", "b"]
    );
    assert_eq!(
        ids(&store
            .conversations("default", Some(&key("b")))
            .await
            .unwrap()),
        ["c"]
    );
    assert_eq!(
        store.remove(&key("c")).await.unwrap().unwrap().key,
        key("c")
    );
    assert_eq!(store.remove(&key("c")).await.unwrap(), None);
}

#[tokio::test]
async fn a_ledger_keeps_the_newest_of_each_kind() {
    let database = TestDatabase::new().await;
    let store = database.open(&[(LEDGER_TOOLS, 3)]).await;
    store.begin_turn(&key("a"), at(0)).await.unwrap();
    // By default a ledger keeps 30 episodes and 40 receipts. `LEDGER_TOOLS` bounds the disclosures.
    for (kind, kept) in [
        (LedgerKind::Episode, 30),
        (LedgerKind::Receipt, 40),
        (LedgerKind::Disclosure, 3),
    ] {
        // This fills the ledger, renews entry 0, and adds one more, which evicts entry 1.
        for subject in (0..kept).chain([0, kept]) {
            store
                .append_to_ledger(&key("a"), &entry(kind, subject))
                .await
                .unwrap();
        }
        let expected: Vec<_> = (2..kept)
            .chain([0, kept])
            .map(|subject| entry(kind, subject))
            .collect();
        assert_eq!(store.ledger(&key("a"), kind).await.unwrap(), expected);
    }
    // Filling the other kinds has evicted no episode.
    assert_eq!(
        store
            .ledger(&key("a"), LedgerKind::Episode)
            .await
            .unwrap()
            .len(),
        30
    );
}

#[tokio::test]
async fn a_ledger_entry_is_truncated_at_a_character_boundary() {
    let database = TestDatabase::new().await;
    let store = database.open(&[]).await;
    store.begin_turn(&key("a"), at(0)).await.unwrap();
    // A field may have 1,024 bytes. The NUL takes one, so the last two-byte character would be
    // split and is dropped.
    let long = LedgerEntry {
        detail: format!("\0{}", "é".repeat(512)),
        ..entry(LedgerKind::Episode, "x".repeat(1024))
    };
    store.append_to_ledger(&key("a"), &long).await.unwrap();
    // The NUL becomes a space, because PostgreSQL rejects it in text.
    let expected = LedgerEntry {
        detail: format!(" {}", "é".repeat(511)),
        ..long
    };
    assert_eq!(
        store.ledger(&key("a"), LedgerKind::Episode).await.unwrap(),
        [expected]
    );
}

#[tokio::test]
async fn processes_that_start_together_migrate_once_and_lose_no_entry() {
    let database = TestDatabase::new().await;
    let run_process = async |name: &str| {
        let store = database.open(&[]).await;
        store.begin_turn(&key("a"), at(0)).await.unwrap();
        for n in 0..8 {
            store
                .append_to_ledger(&key("a"), &entry(LedgerKind::Receipt, format!("{name}{n}")))
                .await
                .unwrap();
        }
    };
    tokio::join!(run_process("a"), run_process("b"), run_process("c"));
    assert_eq!(
        database
            .open(&[])
            .await
            .ledger(&key("a"), LedgerKind::Receipt)
            .await
            .unwrap()
            .len(),
        3 * 8
    );
}

#[tokio::test]
async fn a_store_from_a_newer_version_is_rejected() {
    let database = TestDatabase::new().await;
    let store = database.open(&[]).await;
    // A migration that this build does not know means that a newer version has written the store.
    let sql = "UPDATE _sqlx_migrations SET version = 9999 WHERE version = 1";
    sqlx::query(sql).execute(&store.pool).await.unwrap();
    let reopened = Store::open(
        database.url.as_deref(),
        database.dir.path(),
        &Limits::default(),
    )
    .await;
    assert!(matches!(reopened, Err(StoreError::Newer(9999))));
}

#[tokio::test]
async fn waiting_for_a_connection_times_out() {
    let database = TestDatabase::new().await;
    let store = database.open(&[(STORE_CONNECTIONS, 1)]).await;
    let only_connection = store.pool.acquire().await.unwrap();
    tokio::time::pause();
    let started = tokio::time::Instant::now();
    let error = store.conversation(&key("a")).await.unwrap_err();
    assert!(
        matches!(error, StoreError::Limit(limit) if limit.limit() == STORE_WAIT),
        "{error}"
    );
    assert_eq!(
        started.elapsed().as_secs(),
        store.limits.time(STORE_WAIT).as_secs()
    );

    tokio::time::resume();
    drop(only_connection);
    assert_eq!(store.conversation(&key("a")).await.unwrap(), None);
}

#[tokio::test]
async fn the_files_are_private_and_each_state_directory_is_a_host() {
    let database = TestDatabase::sqlite();
    let other = TestDatabase::sqlite();
    let _store = database.open(&[]).await;
    // A host id is random, and is kept in a file in the state directory.
    let host = host_id(database.dir.path()).unwrap();
    assert_eq!(host, host_id(database.dir.path()).unwrap());
    assert_ne!(host, host_id(other.dir.path()).unwrap());
    for file in std::fs::read_dir(database.dir.path())
        .unwrap()
        .map(Result::unwrap)
    {
        assert_eq!(
            file.metadata().unwrap().permissions().mode() & 0o077,
            0,
            "{file:?}"
        );
    }
    let unknown = Store::open(Some("mysql://db"), other.dir.path(), &Limits::default()).await;
    assert!(matches!(unknown, Err(StoreError::Scheme)));
}
