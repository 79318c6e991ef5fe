-- Times are milliseconds since 1970. A thread with no sandbox has '' for both host and sandbox.
CREATE TABLE threads (
    deployment TEXT NOT NULL,
    owner TEXT NOT NULL,
    id TEXT NOT NULL,
    host TEXT NOT NULL DEFAULT '',
    sandbox TEXT NOT NULL DEFAULT '',
    updated_at BIGINT NOT NULL,
    retiring_at BIGINT,
    PRIMARY KEY (deployment, owner, id)
);
CREATE INDEX threads_by_idleness ON threads (deployment, updated_at);

-- A row for each entry, so that steps in several processes add to one ledger without losing each other's.
CREATE TABLE ledger (
    seq INTEGER PRIMARY KEY AUTOINCREMENT,
    deployment TEXT NOT NULL,
    owner TEXT NOT NULL,
    thread TEXT NOT NULL,
    kind TEXT NOT NULL,
    sandbox TEXT NOT NULL,
    subject TEXT NOT NULL,
    detail TEXT NOT NULL,
    FOREIGN KEY (deployment, owner, thread) REFERENCES threads (deployment, owner, id) ON DELETE CASCADE
);
CREATE INDEX ledger_by_thread ON ledger (deployment, owner, thread, seq);
