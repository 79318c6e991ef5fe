//! Delegation and its store.

use super::{KIB, MINUTE, SECOND};

rows! {
    after super::vm::END;

    STORE_WAIT = "store.wait" {
        "Opening the store, or one query, with its wait for a connection and for locks",
        owner: "store", Time, Process,
        range: (SECOND, 30 * SECOND, 10 * MINUTE), Operator,
        terminal: "The operation fails",
        test: "a_query_waits_for_a_connection_only_so_long",
    }
    STORE_CONNECTIONS = "store.connections" {
        "Connections to the database",
        owner: "store", Count, Process,
        range: (1, 4, 256), Operator,
        terminal: "A query waits, for at most `store.wait`",
        test: "a_query_waits_for_a_connection_only_so_long",
    }
    STORE_NAME_BYTES = "store.name_bytes" {
        "The name of a thread, an owner or a deployment",
        owner: "store", Size, Thread,
        range: (128, 128, 128), Platform,
        terminal: "The name is refused",
        test: "a_name_is_bounded_and_plain",
    }
    STORE_PAGE = "store.page" {
        "Records that a listing reads at once",
        owner: "store", Count, Process,
        range: (1, 500, 10_000), Operator,
        terminal: "The rest come on the next page",
        test: "threads_are_listed_a_page_at_a_time",
    }
    LEDGER_EPISODES = "ledger.episodes" {
        "Delegations that a conversation remembers",
        owner: "store", Count, Thread,
        range: (1, 30, 1000), Operator,
        terminal: "The oldest is forgotten",
        test: "a_ledger_keeps_the_newest_of_each_kind",
    }
    LEDGER_RECEIPTS = "ledger.receipts" {
        "Files that a conversation remembers",
        owner: "store", Count, Thread,
        range: (1, 40, 1000), Operator,
        terminal: "The oldest is forgotten, and its file stays",
        test: "a_ledger_keeps_the_newest_of_each_kind",
    }
    LEDGER_TOOLS = "ledger.tools" {
        "Tools that skills have disclosed to a conversation",
        owner: "store", Count, Thread,
        range: (1, 128, 1000), Operator,
        terminal: "The oldest is forgotten",
        test: "a_ledger_keeps_the_newest_of_each_kind",
    }
    LEDGER_ENTRY_BYTES = "ledger.entry_bytes" {
        "The subject of a ledger's entry, and what is said about it",
        owner: "store", Size, Thread,
        range: (256, KIB, 16 * KIB), Operator,
        terminal: "It is cut",
        test: "a_ledger_entry_is_cut_at_a_character",
    }
    REAPER_BATCH = "reaper.batch" {
        "Idle threads, and then orphaned sandboxes, in one pass",
        owner: "store", Count, Process,
        range: (1, 500, 10_000), Operator,
        terminal: "The rest wait for the next pass, oldest first",
        test: "idle_threads_come_oldest_first_in_a_bounded_batch",
    }
}
