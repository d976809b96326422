"""The copies of one home's files that another fetches. tests/lab/test_standby.py uses them for real."""

import asyncio
import os
from contextlib import closing

import pytest

from gpuyard.batch.storage.database import Database
from gpuyard.batch.storage.file_copies import FileCopies, check_present
from gpuyard.common.errors import NotFoundError

ENTRY = "spool/7.1.1"


@pytest.fixture
def homes(postgresql, tmp_path):
    with closing(Database(postgresql.new_url())) as database:
        made = [(tmp_path / name, FileCopies(database)) for name in ("first", "second")]
        for root, copies in made:
            (root / "spool").mkdir(parents=True)
            copies.start(root)
        yield made


def write(folder, **files):
    folder.mkdir(exist_ok=True)
    for name, data in files.items():
        (folder / name.replace("_", ".")).write_bytes(data)


def read(folder):
    return {each.name: (each.read_bytes(), int(each.stat().st_mtime)) for each in folder.iterdir()}


def test_an_entry_follows_the_leader_there_and_back(homes):
    (first, of_first), (second, of_second) = homes
    write(first / ENTRY, status=b"", stdout=os.urandom(2_500_000), delivery_json=b"{}", written_0_tar=b"x")
    os.utime(first / ENTRY / "stdout", (5, 5))
    asyncio.run(of_first.save(first / ENTRY, owner="user1"))
    assert (list(of_second.entries_in(second / "spool")), of_second.has_unfetched_files(second / ENTRY)) == (
        [second / ENTRY],
        True,
    )
    of_second.fetch_deliveries("user2")
    assert not (second / ENTRY).exists()
    of_second.fetch_deliveries("user1")
    assert read(second / ENTRY) == read(first / ENTRY)

    (second / ENTRY / "delivery.json").rename(second / ENTRY / "delivered.json")
    asyncio.run(of_second.save(second / ENTRY, owner="user1"))
    of_first.drop_outdated()
    of_first.fetch(first / ENTRY)
    assert read(first / ENTRY) == read(second / ENTRY)

    of_second.delete([second / ENTRY], leave_note=True)
    of_first.drop_outdated()
    of_first.fetch(first / ENTRY)
    assert ((first / ENTRY).exists(), of_first.entries_in(first / "spool")) == (False, {})


def test_a_file_that_is_rewritten_with_the_same_size_is_copied_again(homes):
    (first, of_first), (second, of_second) = homes
    for text in (b"one", b"two"):
        write(first / "steps", nonce=text)
        of_first.save_now(first / "steps/nonce")
    of_second.fetch(second / "steps/nonce")
    assert (second / "steps/nonce").read_bytes() == b"two"


def test_what_is_too_large_to_copy_stays_where_it_is_and_says_so(homes):
    (first, of_first), (second, of_second) = homes
    write(first / ENTRY, stdout=bytes(2 << 20), stderr=b"small")
    asyncio.run(of_first.save(first / ENTRY, limit_mib=1))
    of_second.fetch(second / ENTRY)
    assert (second / ENTRY / "stderr").read_bytes() == b"small"
    with pytest.raises(NotFoundError, match=f"stdout of job 7 has 2.0M.*{first}"):
        check_present(second / ENTRY / "stdout")

    of_second.drop_outdated()
    assert not (second / ENTRY).exists()
    # The same folder under a new name, as in a new pod on the same volume.
    first.rename(moved := first.with_name("moved"))
    of_first.start(moved)
    of_first.drop_outdated()
    assert (moved / ENTRY / "stdout").stat().st_size == 2 << 20
