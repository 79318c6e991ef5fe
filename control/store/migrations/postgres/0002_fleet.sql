-- Times are milliseconds since 1970. Where `sandbox` is '', the row is about the whole workspace.

-- One row. Each write to a counter holds its lock until it commits, so numbers appear in order.
CREATE TABLE fleet (
    id BIGINT PRIMARY KEY,
    last_change BIGINT NOT NULL,
    authority TEXT NOT NULL
);
INSERT INTO fleet VALUES (1, 0, '');

-- How one gateway learns what another has done.
CREATE TABLE changes (
    seq BIGINT PRIMARY KEY,
    workspace TEXT NOT NULL,
    sandbox TEXT NOT NULL
);

-- `*` holds the admins' tokens, and nothing else.
CREATE TABLE workspaces (
    name TEXT COLLATE "C" PRIMARY KEY,
    last_log BIGINT NOT NULL DEFAULT 0
);
INSERT INTO workspaces (name) VALUES ('*'), ('default');

CREATE TABLE tokens (
    hash TEXT PRIMARY KEY,
    workspace TEXT NOT NULL REFERENCES workspaces ON DELETE CASCADE,
    id TEXT COLLATE "C" NOT NULL,
    role BIGINT NOT NULL,
    sandbox TEXT NOT NULL,
    label TEXT NOT NULL,
    created_at BIGINT NOT NULL,
    UNIQUE (id),
    UNIQUE (workspace, id)
);
CREATE INDEX tokens_by_sandbox ON tokens (workspace, sandbox);

CREATE TABLE templates (
    workspace TEXT NOT NULL REFERENCES workspaces ON DELETE CASCADE,
    name TEXT COLLATE "C" NOT NULL,
    created_at BIGINT NOT NULL,
    image TEXT NOT NULL,
    workload BYTEA NOT NULL,
    PRIMARY KEY (workspace, name)
);

-- A revision is named by `own` (1 for the sandbox's, 0 for the workspace's) and a version, which is 0 for none.
CREATE TABLE sandboxes (
    workspace TEXT NOT NULL REFERENCES workspaces ON DELETE CASCADE,
    name TEXT COLLATE "C" NOT NULL,
    host TEXT NOT NULL,
    backend TEXT NOT NULL,
    template TEXT NOT NULL,
    transient BIGINT NOT NULL,
    created_at BIGINT NOT NULL,
    seen_at BIGINT NOT NULL,
    run TEXT NOT NULL DEFAULT '',
    sequence BIGINT NOT NULL DEFAULT 0,
    state BIGINT NOT NULL DEFAULT 0,
    own BIGINT NOT NULL DEFAULT 0,
    version BIGINT NOT NULL DEFAULT 0,
    tried_own BIGINT NOT NULL DEFAULT 0,
    tried_version BIGINT NOT NULL DEFAULT 0,
    error TEXT NOT NULL DEFAULT '',
    outcomes BIGINT NOT NULL DEFAULT 0,
    log_lines BIGINT NOT NULL DEFAULT 0,
    dropped_logs BIGINT NOT NULL DEFAULT 0,
    PRIMARY KEY (workspace, name)
);

CREATE TABLE revisions (
    workspace TEXT NOT NULL REFERENCES workspaces ON DELETE CASCADE,
    sandbox TEXT NOT NULL,
    version BIGINT NOT NULL,
    sha256 TEXT NOT NULL,
    author TEXT NOT NULL,
    note TEXT NOT NULL,
    created_at BIGINT NOT NULL,
    text BYTEA NOT NULL,
    PRIMARY KEY (workspace, sandbox, version)
);

CREATE TABLE outcomes (
    workspace TEXT NOT NULL,
    sandbox TEXT COLLATE "C" NOT NULL,
    number BIGINT NOT NULL,
    own BIGINT NOT NULL,
    version BIGINT NOT NULL,
    error TEXT NOT NULL,
    happened_at BIGINT NOT NULL,
    PRIMARY KEY (workspace, sandbox, number),
    FOREIGN KEY (workspace, sandbox) REFERENCES sandboxes ON DELETE CASCADE
);

-- A row for each batch. `first_line` counts the sandbox's lines before it.
CREATE TABLE logs (
    workspace TEXT NOT NULL,
    seq BIGINT NOT NULL,
    sandbox TEXT COLLATE "C" NOT NULL,
    first_line BIGINT NOT NULL,
    lines BIGINT NOT NULL,
    bytes BIGINT NOT NULL,
    batch BYTEA NOT NULL,
    PRIMARY KEY (workspace, seq),
    FOREIGN KEY (workspace, sandbox) REFERENCES sandboxes ON DELETE CASCADE
);
CREATE INDEX logs_by_sandbox ON logs (workspace, sandbox, first_line);
