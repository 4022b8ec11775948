import os
import shutil
import sqlite3
import stat
import tempfile
import threading
from contextlib import closing
from pathlib import Path

import pytest

from agentflow import Cache, Store, StoreError
from tests.store.runs import Meter, copy, finished, output_of, run, sql, texts
from tests.support.limits import set_limits

pytestmark = pytest.mark.anyio


def contents():
    """SQLite's shared-memory file is only an index, which every reader rebuilds."""
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*") if not path.name.endswith("-shm")}


def foreign(*statements):
    with closing(sqlite3.connect("runs.db", isolation_level=None)) as connection:
        for statement in (*statements, "CREATE TABLE runs (x)"):
            connection.execute(statement)


def foreign_with_a_log():
    with closing(sqlite3.connect("live.db", isolation_level=None)) as connection:
        connection.execute("PRAGMA journal_mode = WAL")
        connection.execute("CREATE TABLE notes (x)")
        for suffix in ("", "-wal"):
            shutil.copy(f"live.db{suffix}", f"runs.db{suffix}")


@pytest.mark.parametrize(
    ("prepare", "cause"),
    [
        (lambda: Path("runs.db").write_text("x"), "not a database"),
        (lambda: Path("runs.db").write_text("my notes\n" * 500), "not a database"),
        (lambda: Path("runs.db").mkdir(), "must be a file"),
        (foreign, "another program's"),
        (lambda: foreign("PRAGMA journal_mode = WAL"), "another program's"),
        (lambda: foreign("PRAGMA application_id = 7"), "another program's"),
        (foreign_with_a_log, "another program's"),
    ],
)
async def test_a_file_that_is_not_ours_is_named_and_left_untouched(prepare, cause):
    prepare()
    before, threads = contents(), set(threading.enumerate())
    with pytest.raises(StoreError, match=cause) as caught:
        await finished(Store("runs.db"))
    assert str(Path("runs.db").resolve()) in str(caught.value)
    assert contents() == before and set(threading.enumerate()) <= threads


async def test_a_newer_or_damaged_file_is_left_untouched():
    await finished(Store("runs.db"))
    Path("cut.db").write_bytes(Path("runs.db").read_bytes()[:9000])
    sql("runs.db", "INSERT INTO migrations VALUES (99, 'from_the_future')")
    before = contents()
    for name, cause in (("runs.db", "newer"), ("cut.db", "malformed")):
        with pytest.raises(StoreError, match=f"{name}.*{cause}"):
            await finished(Store(name))
    assert contents() == before


async def test_a_missing_folder_is_named():
    with pytest.raises(StoreError, match=r"absent.runs\.db.*folder"):
        await finished(Store("absent/runs.db"))
    assert contents() == {}


@pytest.mark.parametrize("name", ["runs.db", "a b?c=d#e%20.db", "caf\u00e9.db"])
async def test_a_path_and_its_url_name_one_file(name):
    Path(name).touch()
    await finished(Store(Path(name)))
    assert (await Store(f"sqlite:///{name}").load("r")).status == "done"
    assert list(contents()) == [Path(name)]


@pytest.mark.parametrize(("file_mode", "folder_mode"), [(0o444, 0o777), (0o666, 0o555)])
async def test_an_unwritable_file_or_folder_is_named_and_left_untouched(program, file_mode, folder_mode):
    body = """
    await store.runs()
    await finished("other.db")  # imports all that it needs, while it still may
    os.chmod(str(store), {})
    os.chmod(os.path.dirname(str(store)), {})
    if os.geteuid() == 0:  # root may write anything
        os.setuid(65534)
    try:
        await finished(store, "other")
    except StoreError as error:
        print(error)
    """
    with tempfile.TemporaryDirectory() as folder:  # unlike pytest's, any user can reach it
        path = Path(folder, "runs.db")
        await finished(Store(path))
        before = path.read_bytes()
        message = await output_of(program(path, body.format(file_mode, folder_mode)))
        assert "runs.db" in message and "writable" in message
        assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])


async def test_a_locked_file_fails_the_write_and_the_run_resumes(monkeypatch):
    async def lock(request):
        other.execute("BEGIN IMMEDIATE")
        return "lost"

    set_limits(monkeypatch, LOCK_PATIENCE=0.1)
    chat = Meter(lock, "again").chat("kept")
    async with Store("runs.db") as store:
        with closing(sqlite3.connect("runs.db", isolation_level=None)) as other:
            with pytest.raises(StoreError, match=r"runs\.db.*locked"):
                await run(store, chat)
            assert await texts(store) == ["kept"]
        await run(store, chat)
        assert await texts(store) == ["kept", "again"]


async def test_a_brief_lock_is_waited_out():
    async def lock(request):
        other = sqlite3.connect("runs.db", isolation_level=None, check_same_thread=False)
        other.execute("BEGIN IMMEDIATE")
        threading.Timer(0.2, other.close).start()
        return "kept"

    await run("runs.db", Meter(lock).chat())
    assert await texts(Store("runs.db")) == ["hi", "kept"]


async def test_a_disk_that_takes_no_more_keeps_all_that_was_flushed(program):
    body = """
    import resource

    async def fill(request):
        resource.setrlimit(resource.RLIMIT_FSIZE, (900_000, 900_000))
        return os.urandom(10_000).hex()

    meter = Meter(then=fill)
    try:
        await run(store, meter.chat(max_turns=1000))
    except StoreError as error:
        print(len(meter.requests), error)
    """
    count, message = (await output_of(program("runs.db", body))).split(" ", 1)
    assert "runs.db" in message and "full" in message
    kept = (await texts(Store("runs.db")))[1::2]
    assert len(kept) >= int(count) - 1 > 0
    await run("runs.db", Meter(then="TERMINATE").chat(max_turns=1000))
    after = (await texts(Store("runs.db")))[1::2]
    assert (after[: len(kept)], after[-1]) == (kept, "TERMINATE")
    assert sql("runs.db", "PRAGMA integrity_check") == [("ok",)]


@pytest.fixture
def read_only(monkeypatch):
    """Root may write anything, so this also has `os.access` deny it. Gives the folder for temporary files."""
    access = os.access
    monkeypatch.setattr(os, "access", lambda path, mode: "backup" not in Path(path).parts and access(path, mode))
    monkeypatch.setattr(tempfile, "tempdir", str(Path("temporary").resolve()))
    Path("backup").mkdir()
    Path("temporary").mkdir()
    return Path("temporary")


@pytest.mark.parametrize("suffixes", [[""], ["", "-wal"], ["", "-wal", "-shm"]])
async def test_a_read_only_backup_is_read_and_copied_and_left_untouched(read_only, suffixes):
    await finished(Store("runs.db"), "old", "in the file")
    async with Store("runs.db") as store:
        await finished(store, "new", "in the log")
        for suffix in suffixes:
            shutil.copy(f"runs.db{suffix}", "backup")
    before = {path: data for path, data in contents().items() if "backup" in path.parts}
    expected = ["new", "old"] if "-wal" in suffixes else ["old"]
    async with Store("backup/runs.db") as backup:
        assert [run.run_id for run in await backup.runs()] == expected
        with pytest.raises(StoreError, match=r"backup.runs\.db is read-only"):
            await backup.delete("old")
        assert await texts(backup, "old") == ["in the file"]
        assert await copy(backup, "restored.db") == len(expected)
    assert {path: data for path, data in contents().items() if "backup" in path.parts} == before
    assert (len(os.listdir("backup")), list(read_only.iterdir())) == (len(suffixes), [])


async def test_a_read_only_backup_of_the_first_format_is_read(read_only):
    fixture = Path(__file__).parents[1] / "fixtures" / "store-v1.db"
    path = Path(shutil.copy(fixture, "backup"))
    assert (await Store(path).load("second", scope="acme")).results["ask"].summary == "Ana"
    assert (path.read_bytes(), os.listdir("backup")) == (fixture.read_bytes(), [path.name])
    assert list(read_only.iterdir()) == []


async def test_a_read_only_store_that_another_user_changes_gives_no_stale_answer(read_only):
    await finished(Store("runs.db"))
    async with Store(shutil.copy("runs.db", "backup")) as backup:
        await backup.runs()
        with closing(sqlite3.connect("backup/runs.db", isolation_level=None)) as other:
            other.execute("UPDATE runs SET state = 'failed'")
            with pytest.raises(StoreError, match="was changed"):
                await backup.runs()


async def test_stores_copies_and_caches_are_for_their_owner_alone():
    earlier = os.umask(0)
    try:
        Cache.disk(7, "deep/cache").set("key", "value")
        async with Store("runs.db") as store, Store("copy.db") as other:
            await finished(store)
            await copy(store, other)
            modes = {path: stat.S_IMODE(path.stat().st_mode) for path in Path().rglob("*")}
    finally:
        os.umask(earlier)
    assert {Path("runs.db-wal"), Path("copy.db-shm"), Path("deep/cache/7")} <= modes.keys()
    assert modes == {path: 0o700 if path.is_dir() else 0o600 for path in modes}


async def test_a_deleted_runs_text_is_in_none_of_the_files():
    def is_kept(word):
        return any(word in data for data in contents().values())

    async with Store("runs.db") as store:
        await finished(store, "kept", "public " * 100)
        await finished(store, "gone", "a secret", "secret " * 100, "a secret\n" * 3000)
        await store.delete("gone")
        assert (is_kept(b"secret"), is_kept(b"public")) == (False, True)
