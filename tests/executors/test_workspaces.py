"""Whose folder code works in, and how long that lasts."""

import shutil
import stat
from datetime import timedelta
from pathlib import Path

import anyio
import pytest

import agentflow
from agentflow.code_utils import execute_code
from agentflow.coding import CodeExecutorFactory, LocalCommandLineCodeExecutor
from agentflow.coding.func_with_reqs import FunctionWithRequirements
from tests.support.lab import entry
from tests.support.postgres import postgres, postgres_url  # noqa: F401

ON_HOST = {"use_docker": False}
COUNT = "echo x >> note; wc -l < note"


def fenced(code):
    return f"```sh\n{code}\n```"


def output(result):
    return result.summary.partition("Code output:")[2].strip()


@pytest.fixture
def run(lab):
    def run(*codes, config=ON_HOST, **options):
        user, runner = lab.plain("user"), lab.plain("runner", code_execution_config=config)
        queue = [
            entry(user, runner, fenced(code), finished_chat_indexes_to_exclude_from_carryover=list(range(n)))
            for n, code in enumerate(codes)
        ]
        return [output(result) for result in agentflow.initiate_chats(queue, **options)]

    return run


@pytest.fixture
def attempt(lab):
    """A stored chat that runs `first`, and then gets `second` from its model."""

    def attempt(first, second, config=ON_HOST, store="runs.db", **options):
        runner = lab.plain("runner", code_execution_config=config)
        queue = [entry(lab.bot("bot", second), runner, fenced(first), max_turns=2)]
        [result] = agentflow.initiate_chats(queue, store=store, run_id="r", on_error="continue", **options)
        return result

    return attempt


def test_an_unstored_runs_folder_is_its_own_and_ends_with_it(run):
    first, second, folder, mode = run(COUNT, COUNT, "pwd", "ls -ld .")
    assert (first, second, mode[:10], Path(folder).exists()) == ("1", "2", "drwx------", False)
    assert run(COUNT) == ["1"]


def test_on_postgresql_the_folder_survives_a_resume_and_goes_with_the_run(attempt, postgres_url):  # noqa: F811
    async def delete():
        async with agentflow.Store(postgres_url) as store:
            await store.delete("r")

    assert attempt(COUNT, 400, store=postgres_url).status == "failed"
    assert output(attempt(COUNT, fenced(COUNT), store=postgres_url)) == "2"
    root = Path.home() / ".agentflow/code"
    assert len(list(root.rglob("note"))) == 1
    anyio.run(delete)
    assert list(root.iterdir()) == []


def test_a_resumed_run_finds_its_files(attempt):
    assert attempt(COUNT, 400).status == "failed"
    assert output(attempt(COUNT, fenced(COUNT))) == "2"
    assert {stat.S_IMODE(path.stat().st_mode) for path in Path().glob("runs.db-code/**/")} == {0o700}


@pytest.mark.parametrize("way_out", ["go back", "make it"])
def test_on_another_machine_it_is_an_error_until_the_folder_is_there(attempt, monkeypatch, way_out):
    attempt(COUNT, 400)
    monkeypatch.setenv("AGENTFLOW_CODE_DIR", "elsewhere")
    error = attempt(COUNT, fenced(COUNT)).error
    assert isinstance(error, agentflow.ConfigError)
    if way_out == "go back":
        monkeypatch.delenv("AGENTFLOW_CODE_DIR")
    else:
        Path(str(error).partition(" not in ")[2].partition(". Resume")[0]).mkdir(parents=True)
    assert output(attempt(COUNT, 400)) == ("2" if way_out == "go back" else "1")


def test_code_that_left_no_files_goes_on_anywhere(attempt, monkeypatch):
    config = {"executor": "commandline-local", "commandline-local": {"work_dir": None}}
    attempt("echo 1", 400, config)
    monkeypatch.setenv("AGENTFLOW_CODE_DIR", "elsewhere")
    assert output(attempt("echo 1", fenced("echo 2"), config)) == "2"


def test_a_relative_work_dir_that_now_names_another_folder_is_an_error(attempt, monkeypatch, tmp_path):
    options = {"config": ON_HOST | {"work_dir": "coding"}, "store": tmp_path / "runs.db"}
    attempt(COUNT, 400, **options)
    Path("other").mkdir()
    monkeypatch.chdir("other")
    assert "other/coding" in str(attempt(COUNT, fenced(COUNT), **options).error)


def test_a_sessions_runs_share_a_folder_until_the_last_is_deleted(run, monkeypatch):
    options = {"store": "runs.db", "session": "s"}
    assert run(COUNT, run_id="a", **options) + run(COUNT, run_id="b", **options) == ["1", "2"]
    assert run(COUNT, scope="other", **options) == ["1"]
    with monkeypatch.context() as elsewhere, pytest.raises(agentflow.ConfigError, match="not in"):
        elsewhere.setenv("AGENTFLOW_CODE_DIR", "elsewhere")
        run(COUNT, run_id="c", **options)
    for run_id, left in [("a", 2), ("b", 2), ("c", 1)]:
        anyio.run(agentflow.Store("runs.db").delete, run_id)
        assert len(list(Path().rglob("note"))) == left


def test_pruning_removes_the_folders(run):
    run(COUNT, store="runs.db")
    assert anyio.run(lambda: agentflow.Store("runs.db").prune(older_than=timedelta())) == 1
    assert list(Path("runs.db-code").iterdir()) == []


def test_a_new_run_never_gets_the_files_of_an_earlier_one_with_its_id(run):
    for _ in range(2):
        assert run(COUNT, store="runs.db", run_id="r") == ["1"]
        Path("runs.db").unlink()


@pytest.mark.parametrize("name", [None, "commandline-local", "commandline-sandbox", "commandline-docker"])
def test_each_scope_has_its_own_part_of_a_work_dir(run, sandbox, name):
    config = {"work_dir": "coding"}
    if name:
        config = {"executor": CodeExecutorFactory.create({"executor": name, name: config})}
    scopes = ["acme", "Acme", "../acme", "acme", None]
    assert [run(COUNT, config=config, scope=scope)[0] for scope in scopes] == ["1", "1", "1", "2", "1"]
    assert Path("coding/_scopes/acme/note").read_text() == "x\nx\n"
    assert {stat.S_IMODE(path.stat().st_mode) for path in Path().glob("coding/**/")} == {0o700}
    if name == "commandline-docker":
        config["executor"].stop()


@pytest.mark.anyio
async def test_any_scope_gets_one_folder_inside_the_work_dir(lab):
    scopes = [".", "..", "/", "a/b", "a_b", "A_b", "a\\b", "é" * 256, "é" * 255, "_scopes", " "]
    executor, folders = LocalCommandLineCodeExecutor(work_dir="coding"), []
    for scope in scopes:
        chat = entry(lab.plain("a"), lab.plain("b"), lambda *_: folders.append(executor.work_dir) or "hi")
        await agentflow.a_initiate_chats([chat], scope=scope)
    assert {folder.resolve().parent for folder in folders} == {Path("coding/_scopes").resolve()}
    assert len({folder.name.lower() for folder in folders}) == len(scopes)


def test_code_with_no_scope_cannot_reach_the_scopes_folders(run, sandbox, docker):
    run(COUNT, config={"work_dir": "coding"}, scope="acme")
    assert execute_code("find . -name note", lang="sh", work_dir="coding")[:2] == (0, "")
    assert execute_code("1", filename="_scopes/acme/x.py", work_dir="coding")[0] == 1
    execute_code("true", lang="sh", work_dir="coding", use_docker=True)
    assert "/workspace/_scopes:ro" in docker.calls("run")[0]


def test_a_link_in_place_of_a_scopes_folder_is_refused(run):
    Path("coding").mkdir()
    Path("coding/_scopes").symlink_to("..")
    with pytest.raises(agentflow.ConfigError, match="link"):
        run(COUNT, config=ON_HOST | {"work_dir": "coding"}, scope="acme")


def test_code_that_a_callback_runs_stays_in_its_scope(lab):
    runner = lab.plain("runner")
    runner.register_reply(
        [agentflow.Agent], lambda *_, **__: (True, execute_code(COUNT, lang="sh", work_dir="w", **ON_HOST)[1])
    )
    agentflow.initiate_chats([entry(lab.plain("user"), runner)], scope="acme")
    assert list(Path().rglob("note")) == [Path("w/_scopes/acme/note")]


def test_each_scope_gets_the_executors_functions(run):
    twice = FunctionWithRequirements.from_str("def twice(x): return 2 * x")
    config = {"executor": LocalCommandLineCodeExecutor(work_dir="coding", functions=[twice])}
    assert [run("grep -c twice functions.py", config=config, scope=scope) for scope in "ab"] == [["1"], ["1"]]


def test_a_first_releases_run_goes_on_in_an_empty_folder_as_it_did_there(attempt):
    """The fixture is of `attempt(COUNT, 400)` on that release, whose folders ended with the process."""
    shutil.copy(Path(__file__).parents[1] / "fixtures/code-v1.db", "runs.db")
    assert output(attempt(COUNT, fenced(COUNT))) == "1"


@pytest.mark.anyio
async def test_removing_a_folder_follows_no_link(lab):
    kept = Path("kept").resolve()
    kept.mkdir(mode=0o755)
    code = f"```sh\nmkdir -p locked/inner; ln -s {kept} link; chmod 500 locked; pwd\n```"
    runner = lab.plain("runner", code_execution_config={"use_docker": False})
    results = await agentflow.a_initiate_chats([entry(lab.plain("user"), runner, code)], store="runs.db", run_id="r")
    folder = Path(results[0].summary.partition("Code output: ")[2].strip())
    assert (folder / "link").is_symlink()
    await agentflow.Store("runs.db").delete("r")
    assert not folder.exists() and stat.S_IMODE(kept.stat().st_mode) == 0o755
