// One job: why it waits, what it has, its output, and what its owner may do to it.

import { confirmed, onAction } from "./actions.js";
import { json, poll } from "./api.js";
import { h, patch, patchList } from "./dom.js";
import { counted, duration, gib, gpusAsked, moment, sentence, visible } from "./format.js";
import { followOutput } from "./output.js";
import { empty, expectedStart, facts, jobAddress, jobState, jobTime, nodeLinks } from "./parts.js";
import { panel, prose, taskTally, text } from "./parts.js";
import { followStats } from "./stats.js";
import { runs, taskGrid, TASKS_ON_A_PAGE } from "./tasks.js";

const MOST_NODES = 16;
const jobLinks = (ids) => ids.length > 0 && ids.map((id, at) => [at > 0 && ", ", h("a", { href: jobAddress(id) }, id)]);

function why({ state, reason, ahead, jobs_ahead: first, reserved, expected_start: start, estimated_start: estimate }) {
  const outlook = [
    ahead !== null && (ahead ? `It has ${counted(ahead, "job")} ahead of it.` : "It is first in line."),
    reserved && "Room is being kept for it.",
    estimate ? `Estimated start, from run times so far: ${expectedStart(estimate)}.` : start && `Expected start: ${expectedStart(start)}.`,
    ahead !== null && !start && !estimate && "Its start can't be foreseen: it is far back, or what it waits for has no known end.",
  ];
  const title = state === "running" ? "Why its next task waits: " : "Why it waits: ";
  const named = first.map(({ id, name, owner }, at) => [at > 0 && ", ", h("a", { href: jobAddress(id) }, text(name)), " of ", text(owner)]);
  const rest = ahead > first.length && [", and ", h("a", { href: "#/queue?state=pending" }, "more")];
  const before = first.length > 0 && h("span.ahead", "Ahead of it: ", named, rest, ".");
  return h("p.callout", h("b", title), prose(`${reason}.`), " ", outlook.filter(Boolean).join(" "), before);
}

const description = (job, launch) => [
  job.why.reason && why(job.why),
  job.state === "running" && job.reason && h("p.callout", prose(sentence(job.reason))),
  job.ended_at && (job.reason || job.state !== "succeeded") && h("p.callout", prose(sentence(job.why.outcome))),
  job.why.hardware && h("p.callout", prose(sentence(job.why.hardware))),
  h(
    "section.panel",
    facts({
      Owner: visible(job.owner),
      Project: job.project,
      Queue: job.queue,
      Priority: job.priority !== 0 && String(job.priority),
      Asked: text(`${gpusAsked(job)}, ${counted(job.request.slots, "slot")}`),
      Memory: job.request.memory_mib > 0 && gib(job.request.memory_mib),
      "Time limit": job.request.runtime_s && duration(job.request.runtime_s),
      Submitted: moment(job.submitted_at),
      [job.state === "pending" ? "Waited" : "Run time"]: jobTime(job),
      Runs: !job.array && job.attempt > 1 && String(job.attempt),
      Nodes: job.hosts.length > 0 && nodeLinks(job.hosts.slice(0, MOST_NODES)).concat(job.hosts.length > MOST_NODES && " and more"),
      "Exit status": job.exit_status !== null && String(job.exit_status),
      Tasks: job.array && `${job.array.replace(/:1\b/g, "")} (${taskTally(job)})`,
      "Waits for": jobLinks(job.parents),
      "Awaited by": jobLinks(job.children),
    }),
    launch && h("p.command", launch.cwd && h("span.dim", text(launch.cwd), " $ "), text(launch.command)),
  ),
];

const buttons = (job) =>
  job.is_yours &&
  !job.ended_at && [
    job.has_holds
      ? h("button", { "data-action": "release" }, "Release")
      : job.tasks.pending > 0 && h("button", { "data-action": "hold" }, "Hold"),
    h("button.danger", { "data-action": "cancel" }, "Cancel job"),
  ];

const cancellation = (job) => ({
  question: `Cancel job ${job.id}?`,
  details: [text(job.name), ` of ${visible(job.owner)} ends, with all its ${job.array ? "tasks" : "processes"}.`],
  no: "Keep it",
  yes: "Cancel the job",
});

function taskField(job, task) {
  const field = h("input", { type: "number", value: task, min: job.first_task });
  field.onchange = () => field.value && (location.hash = jobAddress(job.id, field.value));
  return h("label.task", "Task ", field);
}

export function showJob(main, choices, signal) {
  const id = choices.id?.match(/^\d+$/) ?? 0;
  const [path, view] = [`data/jobs/${id}`, { status: choices.status, after: choices.after }];
  const [title, actions] = [h("div.title"), h("div.actions")];
  const [about, grid, use, output, history] = [h("div.stack"), h("div"), h("div"), h("div"), h("div"), h("div")];
  let [job, launch, task] = [null, null, /^\d+$/.test(choices.task) ? Number(choices.task) : null];
  const tasks = (query) => json(`../v1/jobs/${id}/tasks`, { query, signal });

  function startOutput() {
    if (!job.is_yours) return output.append(panel("Output", empty(`Only ${job.owner} and managers may read it.`)));
    output.append(panel(["Output", job.array && taskField(job, task)], followOutput(job.id, task, choices.attempt, signal)));
  }

  const said = onAction(actions, signal, async ({ action }) => {
    if (action === "cancel" && !(await confirmed(main, cancellation(job)))) return null;
    const { results } = await json("../v1/jobs/actions", { method: "POST", body: { action, jobs: [String(job.id)] } });
    refresh();
    return results[0].error;
  });
  main.append(h("div.heading", title, actions), said, about, grid, use, output, history);
  const refresh = poll(signal, 2, async () => {
    let page;
    [job, page] = await Promise.all([json(path, { signal }), tasks({ ...view, limit: TASKS_ON_A_PAGE })]);
    if (job.is_yours) launch ??= await json(`${path}/command`, { signal });
    task ??= (view.status ? page.tasks[0]?.task : null) ?? job.task_of_interest;
    // With a filter, the runs of all the tasks that it leaves are listed.
    const listed = view.status || !job.array ? page : await tasks({ after: task - 1, limit: 1 });
    document.title = `${job.id} ${job.name} · gpuyard`;
    patch(title, h("h1", text(job.name)), h("span.dim", `job ${job.id}`), jobState(job));
    // A button that gives way to another must not take a key press that was meant for it.
    const focused = actions.contains(document.activeElement) && document.activeElement.dataset.action;
    patch(actions, buttons(job));
    if (focused && focused !== "cancel" && document.activeElement.dataset.action === "cancel") main.focus();
    patchList(about, description(job, launch));
    patchList(grid, job.array && taskGrid(job, page, task, view));
    patchList(history, runs(job, listed.tasks, view));
    if (output.firstChild) return;
    use.append(followStats(job.id, task, choices.attempt, signal));
    startOutput();
    if (choices.task) output.scrollIntoView({ block: "nearest" });
  });
}
