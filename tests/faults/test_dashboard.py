from contextlib import closing

import pytest
from playwright.sync_api import expect

from tests.dashboard.browser import chromium
from tests.dashboard.test_pages import go, visiting
from tests.dashboard.workstation import Workstation
from tests.faults.test_one_machine import xid_line
from tests.support.requirements import require_program


@pytest.mark.slow
def test_a_jobs_page_names_the_card_and_the_fault_after_it_has_moved(tmp_path):
    require_program("chromium")
    with closing(Workstation(tmp_path)) as station, chromium() as browser:
        job = station.submit("train", gpus=1, rerun=True)
        card = job["assigned_gpus"][0]["id"]
        with visiting(browser, station.relay()[1]) as (page, _):
            go(page, f"#/job?id={job['id']}")
            station.machine.log(xid_line(card))
            callout = page.locator(".callout", has_text=f"hardware fault of GPU {card}")
            expect(callout).to_contain_text("Xid 79")
            expect(callout).to_contain_text("not charged")
