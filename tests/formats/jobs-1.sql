-- A job database as schema 1 wrote it. Never change this file: every later version must open it.
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE attempt (
        job INTEGER NOT NULL,
        task INTEGER NOT NULL,
        number INTEGER NOT NULL,
        mark TEXT NOT NULL,
        boot_id TEXT NOT NULL,
        gpus TEXT NOT NULL,
        started_at REAL NOT NULL,
        ended_at REAL,
        exit_status INTEGER,
        signal INTEGER,
        reason TEXT,
        PRIMARY KEY (job, task, number),
        FOREIGN KEY (job, task) REFERENCES task ON DELETE CASCADE
    ) WITHOUT ROWID;
INSERT INTO "attempt" VALUES(1,1,1,'0123456789abcdef','an earlier boot','[{"id": "0000:ca:00.0", "model": "T4", "uuid": null}]',1.79820539685742902761e+09,1.79820539685746455188e+09,3,NULL,NULL);
INSERT INTO "attempt" VALUES(2,1,1,'0123456789abcdef','an earlier boot','[{"id": "0000:ca:00.0", "model": "T4", "uuid": null}]',1.79820539685775971413e+09,NULL,NULL,NULL,NULL);
CREATE TABLE job (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        owner TEXT NOT NULL,
        name TEXT NOT NULL,
        state TEXT NOT NULL,
        request TEXT NOT NULL,
        submitted_at REAL NOT NULL,
        ended_at REAL,
        idempotency_key TEXT,
        UNIQUE (owner, idempotency_key)
    );
INSERT INTO "job" VALUES(1,'root','finished','failed','{"gpus": 1, "model": "t4", "vendor": null, "integrated": false, "slots": 1}',1.79820539685719823835e+09,1.79820539685746455188e+09,'finished');
INSERT INTO "job" VALUES(2,'root','running','running','{"gpus": 1, "model": "t4", "vendor": null, "integrated": false, "slots": 1}',1.79820539685765218729e+09,NULL,'running');
INSERT INTO "job" VALUES(3,'root','waiting','pending','{"gpus": 1, "model": "t4", "vendor": null, "integrated": false, "slots": 1}',1.79820539685779833796e+09,NULL,'waiting');
CREATE TABLE launch (
        job INTEGER PRIMARY KEY REFERENCES job ON DELETE CASCADE,
        launch TEXT NOT NULL
    );
INSERT INTO "launch" VALUES(1,'{"command":["/bin/sh","-c","echo $WORD"],"cwd":"/","environment":{},"umask":18,"merge_output":false,"gpu_ids":null}');
INSERT INTO "launch" VALUES(2,'{"command": ["/bin/sh", "-c", "echo $WORD"], "cwd": "/", "environment": {"WORD": "kept"}, "umask": 18, "merge_output": false, "gpu_ids": null}');
INSERT INTO "launch" VALUES(3,'{"command": ["/bin/sh", "-c", "echo $WORD"], "cwd": "/", "environment": {"WORD": "kept"}, "umask": 18, "merge_output": false, "gpu_ids": null}');
CREATE TABLE task (
        job INTEGER NOT NULL REFERENCES job ON DELETE CASCADE,
        number INTEGER NOT NULL,
        state TEXT NOT NULL,
        stop_signal TEXT,
        PRIMARY KEY (job, number)
    ) WITHOUT ROWID;
INSERT INTO "task" VALUES(1,1,'failed',NULL);
INSERT INTO "task" VALUES(2,1,'running',NULL);
CREATE TABLE token (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        user TEXT NOT NULL,
        name TEXT NOT NULL,
        hash TEXT NOT NULL UNIQUE,
        created_at REAL NOT NULL
    );
INSERT INTO "token" VALUES(1,'root','laptop','e0febeb171c151fd3bab53756aa6d5ebecd8cd47f203525403986387c46b9b1c',1.79820539685796785354e+09);
CREATE INDEX active_job ON job (id) WHERE ended_at IS NULL;
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('job',3);
INSERT INTO "sqlite_sequence" VALUES('token',1);
COMMIT;
