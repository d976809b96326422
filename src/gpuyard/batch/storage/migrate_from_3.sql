-- Fills the tables of version 4 from those of version 3, whose names begin with `old_`. Only SQLite had version 3.
INSERT INTO server (id, engine) SELECT id, engine FROM old_server;
INSERT INTO token (id, "user", name, hash, created_at) SELECT id, "user", name, hash, created_at FROM old_token;
INSERT INTO counter SELECT substr(name, length('old_') + 1), seq FROM sqlite_sequence;
INSERT INTO node_state (node, queue, is_available, "user", reason, time)
    SELECT node, queue, 0, 'a manager', '', strftime('%s') FROM old_disabled;
INSERT INTO counter SELECT 'node_state', count(*) FROM node_state;
INSERT INTO counter SELECT 'longest_attempt_s', coalesce(CAST(max(ended_at - started_at) AS INTEGER) + 1, 0)
    FROM old_attempt;
INSERT INTO usage (hour, owner, project, queue, tasks, gpu_s, slot_s) SELECT * FROM old_usage;
INSERT INTO task (job, number, state, stop_signal) SELECT job, number, state, stop_signal FROM old_task;

INSERT INTO attempt (
    job, task, number, nonce, runner_handle, gpus, started_at, ended_at, exit_status, signal, reason, cause, usage,
    notes, grants
) SELECT
    job, task, number, mark, boot_id, json(gpus), started_at, ended_at, exit_status, signal, reason, cause, json(usage),
    CASE WHEN ended_at IS NOT NULL THEN '{}' ELSE json_remove(json_set(notes,
        '$.resource_ids', json(coalesce(json_extract(notes, '$.ids'), '{}')),
        '$.requeue_cause', json_extract(notes, '$.fate'),
        '$.may_have_run', json(CASE
            WHEN (SELECT engine FROM server) = '{}' OR has_pod_mark(boot_id) THEN 'true' ELSE 'false'
        END)
    ), '$.ids', '$.fate') END,
    named_grants(grants)
FROM old_attempt;

INSERT INTO job (id, owner, name, state, submitted_at, ended_at, idempotency_key, request, spec, progress) SELECT
    id, owner, name, state, submitted_at, ended_at, idempotency_key, short_request(request),
    json_remove(json_set(spec,
        '$.options', json(json_extract(spec, '$.asked')),
        '$.settings', json(coalesce(json_extract(spec, '$.terms'), '{}'))
    ), '$.asked', '$.terms'),
    json_remove(json_set(progress,
        '$.errored', json(coalesce(json_extract(progress, '$.broken'), '[]')),
        '$.result', json(coalesce(json_extract(progress, '$.summary'), '{}'))
    ), '$.broken', '$.summary')
FROM old_job;
UPDATE job SET progress = json_set(progress, '$.result.cause', (
    SELECT cause FROM attempt WHERE attempt.job = job.id AND reason = json_extract(progress, '$.result.reason')
)) WHERE json_extract(progress, '$.result.reason') IS NOT NULL;
UPDATE job SET progress = json_set(progress, '$.result.hosts', json((
    SELECT json_group_array(json_extract(value, '$.node')) FROM json_each(
        (SELECT grants FROM attempt WHERE attempt.job = job.id ORDER BY started_at DESC LIMIT 1)
    ) WHERE json_extract(value, '$.node') != 'global'
))) WHERE json_extract(progress, '$.result.started_at') IS NOT NULL;

-- Version 3 kept neither the script nor the variables' names of a job that had ended.
INSERT INTO launch (job, launch) SELECT job, json_remove(launch, '$.environment', '$.script')
    FROM old_launch JOIN job ON id = job WHERE ended_at IS NOT NULL;
