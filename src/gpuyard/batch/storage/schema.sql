-- The job database, version 4, for SQLite and PostgreSQL. encoding.py describes the columns that hold JSON.
-- A table comes after those that it refers to.
CREATE TABLE job (
    id INTEGER PRIMARY KEY,
    owner TEXT NOT NULL,
    name TEXT NOT NULL,
    state TEXT NOT NULL,
    request TEXT NOT NULL,
    submitted_at REAL NOT NULL,
    ended_at REAL,
    idempotency_key TEXT,
    spec TEXT NOT NULL,
    progress TEXT NOT NULL
);
CREATE UNIQUE INDEX job_by_key ON job (owner, idempotency_key) WHERE idempotency_key IS NOT NULL;
CREATE INDEX active_job ON job (id) WHERE ended_at IS NULL;
CREATE INDEX job_by_owner ON job (owner, id);
CREATE INDEX job_by_name ON job (name, id);
CREATE INDEX job_by_end ON job (ended_at) WHERE ended_at IS NOT NULL;

-- Scripts, environments and lists of variables' names, in JSON. A row goes with its last use.
CREATE TABLE shared_text (hash BLOB PRIMARY KEY, uses INTEGER NOT NULL, text TEXT NOT NULL);

-- The last three columns are hashes of shared texts.
CREATE TABLE launch (
    job INTEGER PRIMARY KEY REFERENCES job ON DELETE CASCADE,
    launch TEXT NOT NULL,
    script BLOB,
    variables BLOB,
    environment BLOB
);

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

-- An attempt is charged to the hour of its end. When its record is deleted, it is spread over the hours that it ran.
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

-- Sums of `usage`, for the days before the counter `summed_until_day`, so that years are quick to read.
CREATE TABLE daily_usage (
    day INTEGER NOT NULL,
    owner TEXT NOT NULL,
    project TEXT NOT NULL,
    queue TEXT NOT NULL,
    tasks INTEGER NOT NULL,
    gpu_s REAL NOT NULL,
    slot_s REAL NOT NULL,
    PRIMARY KEY (day, owner, project, queue)
) WITHOUT ROWID;

-- What managers have done to nodes. The last row for a node, a queue and a GPU is in force.
CREATE TABLE node_state (
    id INTEGER PRIMARY KEY,
    node TEXT NOT NULL,
    queue TEXT,
    is_available INTEGER NOT NULL,
    "user" TEXT NOT NULL,
    reason TEXT NOT NULL,
    time REAL NOT NULL,
    gpu TEXT
);

-- Advance reservations. The nodes, users and projects are lists in JSON.
CREATE TABLE reservation (
    id INTEGER PRIMARY KEY, nodes TEXT NOT NULL, starts_at REAL NOT NULL, ends_at REAL NOT NULL, users TEXT NOT NULL,
    projects TEXT NOT NULL, reason TEXT NOT NULL, manager TEXT NOT NULL
);

CREATE TABLE token (
    id INTEGER PRIMARY KEY,
    "user" TEXT NOT NULL,
    name TEXT NOT NULL,
    hash TEXT NOT NULL UNIQUE,
    created_at REAL NOT NULL
);

-- Numbers that never go down, such as the last id of each kind.
CREATE TABLE counter (name TEXT PRIMARY KEY, value INTEGER NOT NULL) WITHOUT ROWID;

-- One row. The id labels the server's pods, `engine` says where its jobs run, and `home` which server last led.
CREATE TABLE server (id TEXT PRIMARY KEY, engine TEXT NOT NULL DEFAULT '{}', home TEXT);

-- Whom `gpuyard admit` has admitted. `settings` is JSON.
CREATE TABLE account (name TEXT PRIMARY KEY, settings TEXT NOT NULL);

-- What an attempt has used, in JSON; see stats/record.py. One that ended before its first sample has no row.
CREATE TABLE attempt_stats (
    job INTEGER NOT NULL,
    task INTEGER NOT NULL,
    number INTEGER NOT NULL,
    record TEXT NOT NULL,
    PRIMARY KEY (job, task, number),
    FOREIGN KEY (job, task, number) REFERENCES attempt ON DELETE CASCADE
);

-- The sums of the GPUs' samples, for each hour and again for each 24; see stats/totals.py.
CREATE TABLE gpu_use (
    hours INTEGER NOT NULL,
    hour INTEGER NOT NULL,
    owner TEXT NOT NULL,
    project TEXT NOT NULL,
    first_at REAL NOT NULL,
    last_at REAL NOT NULL,
    held_s REAL NOT NULL,
    measured_s REAL NOT NULL,
    busy_s REAL NOT NULL,
    energy_j REAL,
    PRIMARY KEY (hours, hour, owner, project)
) WITHOUT ROWID;

-- Copies of the home's files, only where a standby may need them. No backup holds these two tables.
CREATE TABLE file_copy (
    entry TEXT PRIMARY KEY,
    home TEXT NOT NULL,
    files TEXT NOT NULL,
    owner TEXT,
    used_at REAL NOT NULL
);
CREATE INDEX file_copy_by_owner ON file_copy (owner) WHERE owner IS NOT NULL;

CREATE TABLE file_part (
    entry TEXT NOT NULL,
    file TEXT NOT NULL,
    position INTEGER NOT NULL,
    data BLOB NOT NULL,
    PRIMARY KEY (entry, file, position)
);
-- At most one row: the turns to repair, and the circuit breaker, in JSON that has a version.
CREATE TABLE repair (id INTEGER PRIMARY KEY, state TEXT NOT NULL);
