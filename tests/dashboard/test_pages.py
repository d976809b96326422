"""The pages, in Chromium."""

import csv
import os
import re
import shutil
import signal
import time
from contextlib import closing, contextmanager
from datetime import datetime
from pathlib import Path

import pytest
from playwright.sync_api import expect

from gpuyard.batch.state.events import Usage
from gpuyard.batch.storage.jobs import Store
from gpuyard.client.connection import stop_server
from gpuyard.scheduler.cluster import Account
from tests.dashboard.browser import chromium
from tests.dashboard.made_up import MadeUpCluster
from tests.dashboard.workstation import CONFIG, GPUS, MARKUP, Workstation, utilization
from tests.stats.readings import reading
from tests.support.machines import a100_box
from tests.support.requirements import require_program

pytestmark = pytest.mark.xdist_group("dashboard")
expect.set_options(timeout=20_001)


@pytest.fixture(scope="module")
def browser():
    require_program("chromium")
    with chromium() as started:
        yield started


@contextmanager
def visiting(browser, link):
    """No page may ask another address for anything, break its content policy or raise an error."""
    origin, faults = link.partition("/dashboard")[0], []
    with closing(
        browser.new_context(viewport={"width": 1280, "height": 800}, color_scheme="light")
    ) as context:
        page = context.new_page()
        page.on("request", lambda sent: sent.url.startswith(f"{origin}/") or faults.append(sent.url))
        page.on("pageerror", faults.append)
        page.on("dialog", faults.append)
        page.on("console", lambda said: "Failed to load resource" in said.text or faults.append(said.text))
        page.goto(link)
        expect(page.locator("h1")).to_be_visible()
        yield page, faults
    assert faults == []


@pytest.fixture(scope="module")
def tab(browser, station):
    with visiting(browser, station.relay()[1]) as opened:
        yield opened


@pytest.fixture
def page(tab, station):
    yield tab[0]
    station.empty_the_queue()
    assert tab[1] == []


@pytest.fixture(scope="module")
def cluster():
    with closing(MadeUpCluster(nodes=210, jobs=1200)) as made:
        yield made


def go(page, address):
    page.evaluate(
        "to => { history.replaceState(null, '', to); dispatchEvent(new Event('hashchange')); }", address
    )


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def test_the_map_follows_each_gpus_state_and_holder_and_the_node_keeps_its_history(page, station):
    station.machine.nvidia_state(GPUS[0], utilization(0))
    station.client.request("POST", "/v1/server/reload")
    station.machine.nvidia_state(GPUS[0], "")
    station.submit("train", gpus=3, model="a100")
    owner = station.wait_for("train", "running")["owner"]
    go(page, "#/")
    states = page.locator(".gpu .line b")
    # The reading of 0% is from before the job.
    expect(states).to_have_text(["Busy", "Busy", "Busy", "Free", "Free", "Free"])
    expect(page.locator("[data-state=idle]")).to_contain_text("3 unmeasured")
    expect(page.locator(".gpu .holder")).to_have_text([f"{owner} train"] * 3)

    station.reconfigure(f"sample_s = 0.2\n{CONFIG}")
    for address, percent in zip(GPUS[:2], (0, 93), strict=True):
        station.machine.nvidia_state(address, utilization(percent))
    why = {"WHY": "<i>fan</i>\x1b[2J"}
    said = station.out(f'gpuyard gpu disable {GPUS[4]} --reason "$WHY"; gpuyard gpu status; :', variables=why)
    assert r"<i>fan</i>\x1b[2J" in said
    station.client.request("POST", "/v1/server/reload")
    # The third gives no reading.
    expect(states).to_have_text(["Idle", "Busy", "Busy", "Free", "Free", "Unhealthy"])
    expect(page.locator(".owners li")).to_have_text(f"{owner}3 GPUs, 1 idle")
    shape = """marks => marks.map(mark => getComputedStyle(mark)).map(style =>
        (style.background + style.borderWidth).replace(/rgb\\(.*?\\)/g, "colour"))"""
    assert len(set(page.locator(".totals .mark").evaluate_all(shape))) == 4
    page.get_by_role("button", name="Allocated but idle").click()
    expect(page.locator(".gpu:not(.faded) .line b")).to_have_text(["Idle"])

    station.out(f"gpuyard gpu enable {GPUS[4]}")
    station.client.request("POST", "/v1/server/reload")
    page.locator(".node h3 a").click()
    history = [
        re.compile("GPU 4: it is back in service"),
        re.compile("GPU 4: it was disabled on .*<i>fan</i>.u001b"),
    ]
    expect(page.locator(".history li")).to_have_text(history)
    expect(page.locator(".matrix tr").nth(1).locator("td")).to_have_text(["", "NV12", "PHB", "PHB", "PHB"])
    expect(page.locator(".ring line")).to_have_count(1)
    expect(page.locator(".divided b")).to_have_text(["3g.40gb", "1g.10gb"])
    expect(page.get_by_role("row").filter(has_text=GPUS[1])).to_contain_text("93%")
    go(page, "#/node?name=nowhere")
    expect(page.locator(".notice")).to_contain_text("There is no node nowhere")


def test_a_jobs_page_plots_its_use_and_the_usage_page_sums_it(page, station):
    station.reconfigure(f"sample_s = 0.2\n{CONFIG}")
    for address, state in zip(GPUS, (reading(80, 300), reading(0, 60), reading()), strict=False):
        station.machine.nvidia_state(address, state)
    job = station.submit("plotted", gpus=3, model="a100", project="speech")
    go(page, f"#/job?id={job['id']}")
    expect(page.locator(".advice")).to_contain_text("1 of 3 GPUs was never used")
    busy = page.locator(".use td[data-title=Busy]")
    expect(busy.locator("b, .dim")).to_have_text(["80%", "0%", "no reading"])
    heights = [
        line.get_attribute("points").split()[0].split(",")[1]
        for line in busy.locator("polyline:nth-of-type(1)").all()
    ]
    assert heights == ["7.8", "35.0"]
    expect(page.locator(".use td[data-title=Power] b")).to_have_text(["300 W", "60 W"])
    go(page, "#/usage")
    by_project = page.locator(".panel", has_text="Allocated and used")
    expect(by_project.get_by_role("row").filter(has_text="speech")).to_contain_text("40%")
    expect(page.locator(".panel", has_text="By month")).to_contain_text(time.strftime("%B %Y"))


def test_a_lost_gpu_keeps_its_tile_and_a_disabled_mig_card_its_holders(browser, tmp_path):
    with closing(Workstation(tmp_path)) as station, visiting(browser, station.relay()[1]) as (page, _):
        station.submit("slice", mig="3g.40gb")
        station.wait_for("slice", "running")
        station.out(f"gpuyard gpu disable {GPUS[3]} --reason fan")
        station.machine.nvidia_state(GPUS[1], None)
        (station.machine.root / "sys/bus/pci/devices" / GPUS[1]).unlink()
        shutil.rmtree(station.machine.root / "proc/driver/nvidia/gpus" / GPUS[1], ignore_errors=True)
        station.client.request("POST", "/v1/server/reload")
        tiles = page.locator(".gpu")
        expect(tiles.locator(".line b")).to_have_text(["Free", "Lost", "Free", *["Unhealthy"] * 2, "Free"])
        expect(tiles).to_contain_text([f"GPU {number}" for number in (0, 1, 2, 3, 3, 4)])
        expect(tiles.nth(3).locator(".holder")).to_contain_text("slice")


def test_the_queue_says_why_and_when_and_a_job_is_held_released_and_cancelled_by_keyboard(page, station):
    station.submit("first", gpus=3, model="a100", runtime_s=7230, project="vision")
    second = station.submit("second", gpus=2, model="a100", queues=["long.q"])["id"]
    station.wait_for("first", "running")
    go(page, "#/usage")
    press(page, "g", "q")
    rows, names = page.locator("tbody tr"), page.locator("tbody a.name")
    expect(names).to_have_text(["first", "second"])
    expect(rows.nth(1)).to_contain_text(re.compile("needs 2 a100 GPUs; 0 of 3 free.*in (2 h|1 h 5)"))
    for label, value, found in (("Project", "vision", "first"), ("Queue", "long.q", "second")):
        page.get_by_label(label, exact=True).select_option(value)
        expect(names).to_have_text([found])
        page.get_by_label(label, exact=True).select_option("")
    page.locator("main").focus()
    press(page, "/", *"SEC")
    expect(page.get_by_role("status")).to_have_text("1 job")
    page.reload()
    expect(names).to_have_text(["second"])
    press(page, "/", "ArrowDown", "Enter")
    expect(page.locator(".callout:visible")).to_contain_text("Room is being kept for it")

    press(page, "Tab", "Enter")
    expect(page.locator(".title .state")).to_have_text("held")
    assert station.job("second")["held"]
    press(page, "Enter")
    expect(page.locator(".title .state")).to_have_text("pending")
    press(page, "Tab", "Enter")
    expect(page.get_by_role("dialog")).to_contain_text(f"Cancel job {second}?")
    press(page, "Escape")
    expect(page.locator("dialog")).to_have_count(0)
    assert station.job("second")["state"] == "pending"
    press(page, "Enter", "Tab", "Enter")
    expect(page.locator(".title .state")).to_have_text("cancelled")
    go(page, "#/queue?state=ended")
    expect(names.first).to_have_text("second")


def test_output_is_live_and_like_names_it_stays_text(page, station):
    (station.folder / "said").write_bytes(
        f"{MARKUP}\n\x1b[31mred\x1b[0m\n10%\r99%\r\n\u202e".encode() + b"\xff\n"
    )
    script = "cat said; until [ -e go ]; do sleep 0.05; done; echo later; echo wrong >&2; sleep 600"
    job = station.submit(MARKUP, script, gpus=1, model="10de:fff0")["id"]
    go(page, f"#/job?id={job}")
    shown = f"{MARKUP}\nred\n99%\n\\u202e\ufffd\n"
    expect(page.get_by_role("log", name="stdout")).to_have_text(shown)
    (station.folder / "go").touch()
    expect(page.get_by_role("log", name="stdout")).to_have_text(f"{shown}later")
    expect(page.get_by_role("log", name="stderr")).to_have_text("wrong")
    expect(page).to_have_title(f"{job} {MARKUP} · gpuyard")
    for link in (None, ".panel td a[href*=node]", "nav [data-key=q]", "nav [data-key=m]"):
        if link:
            page.locator(link).click()
        expect(page.locator("main bdi", has_text=MARKUP).first).to_be_visible()
        assert page.locator("main img").count() == 0
    expect(page.locator(".gpu.busy .model")).to_have_text("b-Odd-31m-One")


@pytest.mark.parametrize("paths", [{}, {"stdout_path": "long.$TASK_ID"}], ids=["kept", "file"])
def test_long_output_is_shown_from_its_end_for_the_chosen_task(page, station, paths):
    job = station.submit("long", 'seq "${SGE_TASK_ID}00000"', kind="batch", tasks="1-9:8", **paths)["id"]
    assert station.client.wait(job)["state"] == "succeeded"
    go(page, f"#/job?id={job}&task=9")
    screen = page.get_by_role("log", name="stdout")
    expect(screen).to_contain_text("899999 900000")
    lines = screen.text_content().split()[1:]
    assert lines == [str(number) for number in range(900_001 - len(lines), 900_001)]
    assert len(lines) < 20_000
    expect(page.get_by_text("only the end is shown").first).to_be_visible()


def test_both_themes_have_readable_text_and_the_choice_lasts(page):
    contrast = """() => {
        const light = (name) => {
            document.body.style.outlineColor = `var(--${name})`;
            const [r, g, b] = getComputedStyle(document.body).outlineColor.match(/\\d+/g)
                .map((part) => ((part / 255 + 0.055) / 1.055) ** 2.4);
            return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
        };
        const least = (inks) => Math.min(...inks.flatMap((ink) => ["page", "panel", "sunk"].map((ground) =>
            Math.max(light(ink) / light(ground), light(ground) / light(ink)))));
        const text = least(["ink", "dim", "link", "unhealthy"]);
        return [light("page") < 0.5, text, least(["free", "busy", "idle"])];
    }"""
    for is_dark in (False, True):
        page.reload()
        # WCAG 2 asks 4.5 of text, and 3 of shapes.
        seen_dark, text, shapes = page.evaluate(contrast)
        assert (seen_dark, text >= 4.5, shapes >= 3) == (is_dark, True, True)
        page.locator("#theme").click()


def test_a_large_cluster_on_the_servers_own_port_as_a_user_who_is_no_manager(browser, cluster):
    jobs = cluster.client("user2").request("GET", "/v1/jobs")["jobs"]
    waiting = cluster.client("user2").request("GET", "/v1/jobs/waiting")["jobs"]
    with visiting(browser, link := cluster.link("user2")) as (page, _):
        expect(page.locator(".dots a.small")).to_have_count(210)
        held = sum(len(job["assigned_gpus"]) for job in jobs)
        expect(page.locator(".dots :is(.busy, .idle)")).to_have_count(held)
        expect(page.locator(".stack h2 >> nth=0")).to_contain_text("inference70 nodes")
        press(page, "/", "ArrowDown", "ArrowRight")
        expect(page.get_by_role("tooltip")).to_contain_text(re.compile(r"gpu006.*user\d"))
        place = page.locator(":focus").bounding_box()
        press(page, "ArrowDown")
        below = page.locator(":focus").bounding_box()
        assert (below["x"], below["y"] > place["y"]) == (place["x"], True)
        press(page, "/", *"gpu002", "ArrowDown", "Enter")
        expect(page.locator(".history")).to_contain_text("GPU 5: it reported Xid 79")

        for state in ("running", "pending"):
            go(page, f"#/queue?state={state}")
            names = [
                job["name"] for job in (waiting if state == "pending" else jobs) if job["state"] == state
            ]
            expect(page.locator("[role=status]")).to_have_text(f"{len(names)} jobs")
            assert page.locator("tbody a.name").all_text_contents() == names[:50]
        go(page, "#/queue?state=pending&owner=USER3")
        theirs = [job for job in waiting if job["owner"] == "user3"]
        expect(page.get_by_role("status")).to_have_text(f"{len(theirs)} jobs")
        page.get_by_role("button", name="Next").click()
        expect(page.locator("tbody a.name")).to_have_text([job["name"] for job in theirs[50:100]])
        shared = page.url
        page.locator("tbody a.name").first.click()
        expect(page.locator(".ahead a").first).to_have_text(waiting[0]["name"])
        expect(page.locator("main")).to_contain_text("Only user3 and managers may read it")
        assert page.locator("main button, .command").count() == 0
        page.go_back()
        expect(page.locator("tbody a.name")).to_have_text([job["name"] for job in theirs[50:100]])

        press(page, "g", "u")
        usage = cluster.client("user2").request("GET", "/v1/usage")["usage"]
        used = sum(row["gpu_hours"] for row in usage if row["project"] == "vision")
        part = used / sum(row["gpu_hours"] for row in usage)
        bar = page.locator(".chart li", has_text="vision")
        expect(bar).to_contain_text(f"{part:.0%} used, 33% share")
        within, over = (bar.locator(name).bounding_box()["width"] for name in (".within", ".over"))
        assert (within + over) / within == pytest.approx(part * 3, rel=0.02)
        expect(page.locator(".chart").last.locator("li")).to_have_count(12)
        with page.expect_download() as download:
            page.get_by_role("button", name="Export CSV").click()
        lines = Path(download.value.path()).read_text("utf-8-sig").splitlines()
        assert [row["user"] for row in csv.DictReader(lines)] == [row["user"] for row in usage]

        page.get_by_role("button", name="Sign out").click()
        expect(page.locator("h1")).to_have_text("Sign in from a terminal")
        page.goto(link)
        expect(page.locator(".notice")).to_contain_text("This link has been used")
        assert "login" not in page.url
        page.goto(shared)
        expect(page.locator(".notice")).to_contain_text("You are not signed in")
        page.goto(cluster.link("user2"))
        expect(page.locator("tbody a.name")).to_have_text([job["name"] for job in theirs[50:100]])
        assert "page=2" in page.url


def test_the_map_finds_one_user_or_address_and_its_card_stays_fresh(browser, cluster):
    with visiting(browser, cluster.link("user1")) as (page, _):
        nodes = cluster.client("user1").request("GET", "/dashboard/data/map")["nodes"]
        owners = [each["owner"] for node in nodes for gpu in node["gpus"] for each in gpu["holders"]]
        assert "user10" in owners
        for search, count in (("User1", owners.count("user1")), ("88:00.0", 140)):
            page.get_by_label("Search the map").fill(search)
            expect(page.locator(".nodes .mark:not(.faded)")).to_have_count(count)
        expect(page.locator(".owners li")).to_have_count(8)
        page.locator("[data-list=owners]").click()
        expect(page.locator(".owners li")).to_have_count(len(set(owners)))
        page.locator("[data-name=gpu001]").focus()
        expect(page.get_by_role("tooltip")).to_contain_text("GPU 7 88:00.0")
        drain = {"action": "drain", "nodes": ["gpu001"], "reason": "new fan"}
        cluster.client("user1").request("POST", "/v1/nodes/actions", drain)
        expect(page.get_by_role("tooltip")).to_contain_text("new fan")
        cluster.client("user1").request("POST", "/v1/nodes/actions", drain | {"action": "resume"})


def test_the_failed_tasks_of_an_array_lead_to_their_output(page, station):
    script = 'echo "task $SGE_TASK_ID"; case $SGE_TASK_ID in 0|110) exit 3; esac'
    job = station.submit("sweep", script, kind="batch", tasks="0-119")["id"]
    station.client.wait(job)
    go(page, f"#/job?id={job}")
    expect(page.locator(".cell.succeeded")).to_have_count(118)
    page.get_by_role("link", name="Failed 2").click()
    expect(page.locator(".cell")).to_have_text(["0", "110"])
    page.get_by_role("row").filter(has_text="exit status 3").last.get_by_role("link", name="Output").click()
    expect(page.get_by_role("log", name="stdout")).to_have_text("task 110")
    page.get_by_role("link", name="Task 0: failed").click()
    expect(page.get_by_role("log", name="stdout")).to_have_text("task 0")
    said = station.out(f"gpuyard jobs {job} --failed; gpuyard why {job}")
    assert re.findall(r"gpuyard logs (\S+)", said) == [f"{job}.0", f"{job}.110"]
    assert re.search(r"succeeded +118 +1-109:1,111-119:1", said)
    assert "2 tasks failed, the first being task 0 with exit status 3" in said


def test_every_run_has_its_output_and_unreadable_output_has_its_cause(page, station):
    script = r"echo x >> count; printf 'rux\bn %s\r\r\n' $(wc -l < count); sleep 600"
    job = station.submit("again", script, rerun=True)["id"]
    go(page, f"#/job?id={job}")
    screen = page.get_by_role("log", name="stdout")
    expect(screen).to_have_text("run 1")
    station.client.act("requeue", [str(job)])
    expect(screen).to_have_text("run 2")
    page.get_by_role("link", name="Output").first.click()
    expect(screen).to_have_text("run 1")
    expect(page.locator("main")).to_contain_text("This is run 1 of 2")

    job = station.submit("gone", "rm gone.txt", stdout_path="gone.txt")["id"]
    station.client.wait(job)
    go(page, f"#/job?id={job}")
    expect(page.locator(".pane.stdout")).to_contain_text("gone.txt can't be read: No such file")
    go(page, "#/queue?state=all")
    expect(page.locator("tbody tr:nth-child(-n+2) .state")).to_have_text(["succeeded", "running"])


def test_a_slow_double_click_on_hold_holds(page, station):
    job = station.submit("later", not_before=time.time() + 3600)["id"]
    go(page, f"#/job?id={job}")
    page.get_by_role("button", name="Hold").click()
    expect(page.get_by_role("button", name="Release")).to_be_visible()
    sent = []
    page.on("request", lambda request: request.method == "POST" and sent.append(request.url))
    page.get_by_role("button", name="Release").dispatch_event("click", {"detail": 2})
    page.wait_for_event("requestfinished")
    assert (sent, station.job("later")["status"]) == ([], "held")


def test_a_manager_drains_a_gpu_and_a_node_from_its_page_also_on_a_phone(page, station):
    name = station.client.request("GET", "/v1/nodes")["nodes"][0]["name"]
    page.set_viewport_size({"width": 390, "height": 800})
    go(page, f"#/node?name={name}")
    for what, words in ((f"GPU {GPUS[1]}", f"GPU {GPUS[1]} was drained by"), ("node", "drained")):
        page.get_by_role("button", name=f"Drain {what}").click()
        press(page, *"fan", "Enter")
        expect(page.get_by_role("button", name=f"Resume {what}")).to_be_visible()
        assert re.search(f"{words}.*fan", station.out("gpuyard nodes"))
        rights = page.locator(".list td").evaluate_all(
            "all => all.map(each => each.getBoundingClientRect().right)"
        )
        assert max(rights) <= 390
        page.get_by_role("button", name=f"Resume {what}").click()
        expect(page.get_by_role("button", name=f"Drain {what}")).to_be_visible()
    page.set_viewport_size({"width": 1280, "height": 800})
    said = station.out(f"gpuyard drain {name} --gpu {GPUS[3]} --reason heat --wait")
    assert said == f"GPU {GPUS[3]} of node {name} is drained.\n"
    expect(page.locator("td .reason", has_text="heat")).to_have_count(2)
    assert "is resumed" in station.out(f"gpuyard resume {name} --gpu {GPUS[3]}")


def test_usage_for_a_month_is_the_same_on_the_page_and_in_the_shell(page, station):
    with closing(Store(station.home.database)) as store, store.transaction():
        # Two hours late in February, and one early in March.
        hour = datetime(2024, 3, 1).timestamp() // 3600
        for hours, gpu_s in ((-3, 7200), (-2, 3600), (1, 36000)):
            ended_at = (hour + hours) * 3600
            store.usage.charge(Usage(ended_at, Account("user1", "", "all.q"), 1, gpu_s, 0), ended_at)
    go(page, "#/usage?from=2024-02-01&to=2024-02-29")
    expect(page.locator(".heading .dim")).to_have_text("3 GPU-hours")
    page.get_by_label("To").fill("2024-03-01")
    expect(page.locator(".heading .dim")).to_have_text("13 GPU-hours")
    for period, hours in (("--month 2024-02", "3.0"), ("--from 2024-03-01 --to 2024-03-01", "10.0")):
        (row,) = csv.DictReader(station.out(f"gpuyard usage {period} --csv").splitlines())
        assert row["gpu_hours"] == hours


def test_the_page_says_that_a_hung_or_stopped_server_is_not_live_and_recovers(browser, new_yard, tmp_path):
    yard = new_yard(a100_box(tmp_path / "box"))
    with visiting(browser, yard.start("dashboard", "--no-browser").stdout.readline().strip()) as (page, _):
        pid, banner = yard.client.request("GET", "/v1/server")["pid"], page.locator("#offline")
        os.kill(pid, signal.SIGSTOP)
        try:
            expect(banner).to_contain_text("Not live", timeout=15_000)
        finally:
            os.kill(pid, signal.SIGCONT)
        expect(banner).to_be_hidden()
        stop_server(yard.home)
        page.reload()
        expect(banner).to_contain_text("gpuyard serve starts it")
        yard("jobs")
        expect(page.locator(".gpu").first).to_be_visible()
        expect(banner).to_be_hidden()
