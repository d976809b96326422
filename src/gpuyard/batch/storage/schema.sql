-- The job database, version 4. encoding.py describes the columns that hold JSON.
CREATE TABLE job (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    owner TEXT NOT NULL,
    name TEXT NOT NULL,
    state TEXT NOT NULL,
    request TEXT NOT NULL,
    submitted_at REAL NOT NULL,
    ended_at REAL,
    idempotency_key TEXT,
    spec TEXT NOT NULL,
    progress TEXT NOT NULL,
    UNIQUE (owner, idempotency_key)
);
CREATE INDEX active_job ON job (id) WHERE ended_at IS NULL;
CREATE INDEX job_by_owner ON job (owner);
CREATE INDEX job_by_end ON job (ended_at) WHERE ended_at IS NOT NULL;

-- Apart from `job`, so that listing jobs does not read their environments.
CREATE TABLE launch (job INTEGER PRIMARY KEY REFERENCES job ON DELETE CASCADE, launch TEXT NOT NULL);

-- Scripts, and lists of variables' names, in JSON. A launch refers to them by their SHA-256.
CREATE TABLE shared_text (hash TEXT PRIMARY KEY, text TEXT NOT NULL);

-- A task gets its row when it is first dispatched.
CREATE TABLE task (
    job INTEGER NOT NULL REFERENCES job ON DELETE CASCADE,
    number INTEGER NOT NULL,
    state TEXT NOT NULL,
    stop_signal TEXT,
    PRIMARY KEY (job, number)
) WITHOUT ROWID;

CREATE TABLE attempt (
    job INTEGER NOT NULL,
    task INTEGER NOT NULL,
    number INTEGER NOT NULL,
    nonce TEXT NOT NULL,
    runner_handle TEXT NOT NULL,
    gpus TEXT NOT NULL,
    started_at REAL NOT NULL,
    ended_at REAL,
    exit_status INTEGER,
    signal INTEGER,
    reason TEXT,
    grants TEXT NOT NULL,
    notes TEXT NOT NULL,
    cause TEXT,
    usage TEXT NOT NULL DEFAULT '{}',
    PRIMARY KEY (job, task, number),
    FOREIGN KEY (job, task) REFERENCES task ON DELETE CASCADE
) WITHOUT ROWID;
CREATE INDEX attempt_by_end ON attempt (ended_at, started_at);

CREATE TABLE usage (
    hour INTEGER NOT NULL,
    owner TEXT NOT NULL,
    project TEXT NOT NULL,
    queue TEXT NOT NULL,
    tasks INTEGER NOT NULL,
    gpu_s REAL NOT NULL,
    slot_s REAL NOT NULL,
    PRIMARY KEY (hour, owner, project, queue)
) WITHOUT ROWID;

-- What managers have done to nodes. The last row for a node, a queue and a GPU is in force.
CREATE TABLE node_state (
    node TEXT NOT NULL, queue TEXT, is_available INTEGER NOT NULL, user TEXT NOT NULL, reason TEXT NOT NULL,
    time REAL NOT NULL, gpu TEXT
);

-- Advance reservations. The nodes, users and projects are lists in JSON.
CREATE TABLE reservation (
    id INTEGER PRIMARY KEY, nodes TEXT NOT NULL, starts_at REAL NOT NULL, ends_at REAL NOT NULL, users TEXT NOT NULL,
    projects TEXT NOT NULL, reason TEXT NOT NULL, manager TEXT NOT NULL
);

CREATE TABLE token (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    user TEXT NOT NULL,
    name TEXT NOT NULL,
    hash TEXT NOT NULL UNIQUE,
    created_at REAL NOT NULL
);

-- One row. The id labels the server's pods, and `engine` says where its jobs run.
CREATE TABLE server (id TEXT NOT NULL, engine TEXT NOT NULL);
INSERT INTO server VALUES (lower(hex(randomblob(8))), '{}');
