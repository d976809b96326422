-- Takes a job database from version 3 to version 4.
UPDATE job SET
    spec = json_remove(json_set(spec,
        '$.options', json(json_extract(spec, '$.asked')),
        '$.settings', json(coalesce(json_extract(spec, '$.terms'), '{}'))
    ), '$.asked', '$.terms'),
    progress = json_remove(json_set(progress,
        '$.errored', json(coalesce(json_extract(progress, '$.broken'), '[]')),
        '$.result', json(coalesce(json_extract(progress, '$.summary'), '{}'))
    ), '$.broken', '$.summary');
UPDATE job SET progress = json_set(progress, '$.result.cause', (
    SELECT cause FROM attempt WHERE attempt.job = job.id AND reason = json_extract(progress, '$.result.reason')
)) WHERE json_extract(progress, '$.result.reason') IS NOT NULL;
CREATE INDEX job_by_owner ON job (owner);
CREATE INDEX job_by_end ON job (ended_at) WHERE ended_at IS NOT NULL;
CREATE TABLE shared_text (hash TEXT PRIMARY KEY, text TEXT NOT NULL);

ALTER TABLE attempt RENAME COLUMN mark TO nonce;
ALTER TABLE attempt RENAME COLUMN boot_id TO runner_handle;
UPDATE attempt SET
    notes = json_remove(json_set(notes,
        '$.resource_ids', json(coalesce(json_extract(notes, '$.ids'), '{}')),
        '$.requeue_cause', json_extract(notes, '$.fate'),
        '$.may_have_run', json(CASE
            WHEN ended_at IS NOT NULL OR (SELECT engine FROM server) = '{}' THEN 'true'
            WHEN has_pod_mark(runner_handle) THEN 'true' ELSE 'false'
        END)
    ), '$.ids', '$.fate'),
    grants = (
        SELECT json_group_array(json_object(
            'node', json_extract(value, '$[0]'), 'slots', json_extract(value, '$[1]'),
            'memory_mib', json_extract(value, '$[2]'), 'cards', json(json_extract(value, '$[3]')),
            'share', json_extract(value, '$[4]'), 'counted', json(json_extract(value, '$[5]'))
        )) FROM json_each(attempt.grants)
    );
UPDATE job SET progress = json_set(progress, '$.result.hosts', json((
    SELECT json_group_array(json_extract(value, '$.node')) FROM json_each(
        (SELECT grants FROM attempt WHERE attempt.job = job.id ORDER BY started_at DESC LIMIT 1)
    ) WHERE json_extract(value, '$.node') != 'global'
))) WHERE json_extract(progress, '$.result.started_at') IS NOT NULL;
DROP INDEX open_attempt;
CREATE INDEX attempt_by_end ON attempt (ended_at, started_at);

CREATE TABLE node_state (
    node TEXT NOT NULL, queue TEXT, is_available INTEGER NOT NULL, user TEXT NOT NULL, reason TEXT NOT NULL,
    time REAL NOT NULL, gpu TEXT
);
INSERT INTO node_state SELECT node, queue, 0, 'a manager', '', strftime('%s'), NULL FROM disabled;
DROP TABLE disabled;

CREATE TABLE reservation (
    id INTEGER PRIMARY KEY, nodes TEXT NOT NULL, starts_at REAL NOT NULL, ends_at REAL NOT NULL, users TEXT NOT NULL,
    projects TEXT NOT NULL, reason TEXT NOT NULL, manager TEXT NOT NULL
);
