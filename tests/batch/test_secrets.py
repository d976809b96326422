"""What the server keeps of a job that has ended."""

import pytest

from tests.support.waiting import until


@pytest.mark.sqlite_only
def test_an_ended_jobs_values_leave_every_file_and_a_script_is_stored_once(yard):
    def count(word):
        return sum(path.read_bytes().count(word) for path in yard.home.path.glob("jobs.db*"))

    body = {"script": ": the script", "environment": {"A": "hunter2"}, "hold": True}
    jobs = [yard.client.submit(body)["id"] for _ in range(3)]
    assert count(b"hunter2")
    yard.client.act("release", jobs)
    until(lambda: not count(b"hunter2"))
    assert count(b": the script") == 1
