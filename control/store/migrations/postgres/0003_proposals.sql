-- A row stays until its supervisor no longer offers it. `verdict` is 0 while it waits, 1 if approved, 2 if rejected.
CREATE TABLE proposals (
    workspace TEXT NOT NULL,
    id TEXT COLLATE "C" NOT NULL,
    sandbox TEXT COLLATE "C" NOT NULL,
    verdict BIGINT NOT NULL DEFAULT 0,
    reason TEXT NOT NULL DEFAULT '',
    content BYTEA NOT NULL,
    PRIMARY KEY (workspace, id),
    FOREIGN KEY (workspace, sandbox) REFERENCES sandboxes ON DELETE CASCADE
);
CREATE INDEX proposals_by_sandbox ON proposals (workspace, sandbox);
