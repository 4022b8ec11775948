import shutil
import sqlite3
import tempfile
import threading
from contextlib import closing
from pathlib import Path

import pytest

from agentflow._services.store import Store, claim_run, control, sqlite
from agentflow._values.errors import StoreError
from tests.store.samples import finished, output_of, running, said, spec, sql, texts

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
        await claim_run(Store("runs.db"), spec())
    assert str(Path("runs.db").resolve()) in str(caught.value)
    assert contents() == before and set(threading.enumerate()) <= threads


async def test_a_newer_or_damaged_file_is_left_untouched():
    await finished(Store("runs.db"))
    Path("cut.db").write_bytes(Path("runs.db").read_bytes()[:9000])
    sql("runs.db", "INSERT INTO migrations VALUES (99, 'from_the_future')")
    before = contents()
    for name, cause in (("runs.db", "newer"), ("cut.db", "malformed")):
        with pytest.raises(StoreError, match=f"{name}.*{cause}"):
            await claim_run(Store(name), spec())
    assert contents() == before


async def test_a_missing_folder_is_named():
    with pytest.raises(StoreError, match=r"absent.runs\.db.*folder"):
        await claim_run(Store("absent/runs.db"), spec())
    assert contents() == {}


@pytest.mark.parametrize("name", ["runs.db", "a b?c=d#e%20.db", "caf\u00e9.db"])
async def test_a_path_and_its_url_name_one_file(name):
    Path(name).touch()
    await finished(Store(Path(name)))
    assert (await Store(f"sqlite:///{name}").load("r")).status == "done"
    assert list(contents()) == [Path(name)]


async def test_commits_are_synced_to_a_write_ahead_log():
    async with Store("runs.db") as store:
        settings = await store._write(
            lambda tx: [tx.value(f"PRAGMA {name}") for name in ("journal_mode", "synchronous")]
        )
    assert settings == ["wal", 2]


@pytest.mark.parametrize(("file_mode", "folder_mode"), [(0o444, 0o777), (0o666, 0o555)])
async def test_an_unwritable_file_or_folder_is_named_and_left_untouched(program, file_mode, folder_mode):
    body = """
    await store.runs()  # imports all that it needs, while it still may
    os.chmod(str(store), {})
    os.chmod(os.path.dirname(str(store)), {})
    if os.geteuid() == 0:  # root may write anything
        os.setuid(65534)
    try:
        await claim_run(store, spec("other"))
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
    monkeypatch.setattr(sqlite, "LOCK_PATIENCE", 0.1)
    async with Store("runs.db") as store:
        with closing(sqlite3.connect("runs.db", isolation_level=None)) as other:
            async with running(store, status="failed") as log:
                log.post(said("kept"))
                await log.flush()
                other.execute("BEGIN IMMEDIATE")
                log.post(said("lost"))
                with pytest.raises(StoreError, match=r"runs\.db.*locked"):
                    await log.flush()
                assert await texts(store) == ["kept"]
        await finished(store, "r", said("again"))
        assert await texts(store) == ["kept", "again"]


async def test_a_brief_lock_is_waited_out():
    async with Store("runs.db") as store, running(store) as log:
        other = sqlite3.connect("runs.db", isolation_level=None, check_same_thread=False)
        other.execute("BEGIN IMMEDIATE")
        timer = threading.Timer(0.2, other.close)
        timer.start()
        log.post(said("kept"))
        await log.flush()
        timer.join()
        assert await texts(store) == ["kept"]


async def test_a_full_database_fails_the_write_and_the_run_resumes():
    async with Store("runs.db") as store:
        async with running(store, status="failed") as log:
            await store._write(lambda tx: tx.value("PRAGMA max_page_count = 1"))
            log.post(said("x" * 100_000))
            with pytest.raises(StoreError, match=r"runs\.db.*full"):
                await log.flush()
        assert await control.status(store, "r", None) == "failed"
        await store._write(lambda tx: tx.value("PRAGMA max_page_count = 100000"))
        await finished(store, "r", said("x" * 100_000))
        assert len(await texts(store)) == 1


async def test_a_disk_that_takes_no_more_keeps_all_that_was_flushed(program):
    body = """
    import resource
    log = await claim_run(store, spec())
    resource.setrlimit(resource.RLIMIT_FSIZE, (600_000, 600_000))
    try:
        for count in range(1000):
            log.post(said("x" * 20_000))
            await log.flush()
    except StoreError as error:
        print(count, error)
    await log.release("failed")
    """
    count, message = (await output_of(program("runs.db", body))).split(" ", 1)
    assert "runs.db" in message and "full" in message
    await finished(Store("runs.db"))
    assert len(await texts(Store("runs.db"))) == int(count) > 0
    assert sql("runs.db", "PRAGMA integrity_check") == [("ok",)]
