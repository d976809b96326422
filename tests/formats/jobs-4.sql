-- A job database as schema 4 wrote it. Never change this file: every later version must open it.
PRAGMA user_version = 4;
BEGIN TRANSACTION;
CREATE TABLE account (name TEXT PRIMARY KEY, settings TEXT NOT NULL);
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
INSERT INTO "attempt" VALUES(1,1,1,'be50d56bfc14e1c1','137a7841-7816-4d8f-b46a-8cf89f3aa48f','[{"id":"0000:17:00.0","model":"A100","uuid":"GPU-20b50000-0000-0000-0000-000000000000"}]',1.79826874761969709394e+09,1.79826874765233731272e+09,3,NULL,NULL,'[{"node":"node001","slots":1,"cards":["0000:17:00.0"]}]','{}',NULL,'{"utime":0.000965,"stime":0.0,"maxrss":12908,"minflt":65.0,"majflt":0.0,"inblock":0.0,"oublock":0.0,"nvcsw":1.0,"nivcsw":2.0}');
CREATE TABLE attempt_stats (
    job INTEGER NOT NULL,
    task INTEGER NOT NULL,
    number INTEGER NOT NULL,
    record TEXT NOT NULL,
    PRIMARY KEY (job, task, number),
    FOREIGN KEY (job, task, number) REFERENCES attempt ON DELETE CASCADE
);
CREATE TABLE counter (name TEXT PRIMARY KEY, value INTEGER NOT NULL) WITHOUT ROWID;
INSERT INTO "counter" VALUES('job',2);
INSERT INTO "counter" VALUES('longest_attempt_s',1);
INSERT INTO "counter" VALUES('node_state',0);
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
CREATE TABLE file_copy (
    entry TEXT PRIMARY KEY,
    home TEXT NOT NULL,
    files TEXT NOT NULL,
    owner TEXT,
    used_at REAL NOT NULL
);
CREATE TABLE file_part (
    entry TEXT NOT NULL,
    file TEXT NOT NULL,
    position INTEGER NOT NULL,
    data BLOB NOT NULL,
    PRIMARY KEY (entry, file, position)
);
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
INSERT INTO "job" VALUES(1,'root','done','failed','{"gpus":1}',1.79826874761950135234e+09,1.79826874765233731272e+09,'0b025370e90fb09aa344c2c6cde95d44','{"project":"","queue":"all.q","priority":0,"rerunnable":false,"options":{"gpus":1},"settings":{"uid":0}}','{"outcomes":{"failed":1},"errored":[],"result":{"started_at":1798268747.619697,"attempt":1,"assigned_gpus":[{"id":"0000:17:00.0","model":"A100","uuid":"GPU-20b50000-0000-0000-0000-000000000000"}],"exit_status":3,"signal":null,"reason":null,"failed_task":1,"hosts":["node001"]}}');
INSERT INTO "job" VALUES(2,'root','sweep','pending','{}',1.79826874766171717649e+09,NULL,'ce6e83d4dc8e790dc8c62b391e4f4689','{"project":"","queue":"all.q","priority":0,"rerunnable":false,"options":{"tasks":"1-2","hold":true},"settings":{"uid":0}}','{"waiting":[[0,2]],"held":[[0,2]],"errored":[],"result":{}}');
CREATE TABLE launch (
    job INTEGER PRIMARY KEY REFERENCES job ON DELETE CASCADE,
    launch TEXT NOT NULL,
    script BLOB,
    variables BLOB,
    environment BLOB
);
INSERT INTO "launch" VALUES(1,'{"command":["/bin/sh","-c","exit 3"],"cwd":"/"}',NULL,NULL,NULL);
INSERT INTO "launch" VALUES(2,'{"command":["/bin/sh","-c","echo $WORD $GPUYARD_TASK_ID"],"cwd":"/"}',NULL,X'3DA4FBAC35F7DE8D292E5E0D9F87E476',X'288F9CA83E31B924127CCA6D5C8F5881');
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
CREATE TABLE repair (id INTEGER PRIMARY KEY, state TEXT NOT NULL);
CREATE TABLE reservation (
    id INTEGER PRIMARY KEY, nodes TEXT NOT NULL, starts_at REAL NOT NULL, ends_at REAL NOT NULL, users TEXT NOT NULL,
    projects TEXT NOT NULL, reason TEXT NOT NULL, manager TEXT NOT NULL
);
CREATE TABLE server (id TEXT PRIMARY KEY, engine TEXT NOT NULL DEFAULT '{}', home TEXT);
INSERT INTO "server" VALUES('02fe13ba981305a7','{}',NULL);
CREATE TABLE shared_text (hash BLOB PRIMARY KEY, uses INTEGER NOT NULL, text TEXT NOT NULL);
INSERT INTO "shared_text" VALUES(X'3DA4FBAC35F7DE8D292E5E0D9F87E476',1,'["WORD"]');
INSERT INTO "shared_text" VALUES(X'288F9CA83E31B924127CCA6D5C8F5881',1,'{"WORD":"kept"}');
CREATE TABLE task (
    job INTEGER NOT NULL REFERENCES job ON DELETE CASCADE,
    number INTEGER NOT NULL,
    state TEXT NOT NULL,
    stop_signal TEXT,
    PRIMARY KEY (job, number)
) WITHOUT ROWID;
INSERT INTO "task" VALUES(1,1,'failed',NULL);
CREATE TABLE token (
    id INTEGER PRIMARY KEY,
    "user" TEXT NOT NULL,
    name TEXT NOT NULL,
    hash TEXT NOT NULL UNIQUE,
    created_at REAL NOT NULL
);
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
INSERT INTO "usage" VALUES(499519,'root','','all.q',1,3.26402187347412109375e-02,3.26402187347412109375e-02);
CREATE UNIQUE INDEX job_by_key ON job (owner, idempotency_key) WHERE idempotency_key IS NOT NULL;
CREATE INDEX active_job ON job (id) WHERE ended_at IS NULL;
CREATE INDEX job_by_owner ON job (owner, id);
CREATE INDEX job_by_name ON job (name, id);
CREATE INDEX job_by_end ON job (ended_at) WHERE ended_at IS NOT NULL;
CREATE INDEX attempt_by_end ON attempt (ended_at, started_at);
CREATE INDEX file_copy_by_owner ON file_copy (owner) WHERE owner IS NOT NULL;
COMMIT;
