import asyncio
import signal
import subprocess
import textwrap
import threading
from pathlib import Path

import pytest

import agentflow
from tests.support.python import ROOT, run_python

PRELUDE = """
import asyncio, os, sys, threading
from concurrent.futures import ThreadPoolExecutor
import autogen

CONFIG = {{"model": "bot", "base_url": {url!r}, "api_key": "lab-secret-key", "price": [1.0, 2.0]}}
user = autogen.UserProxyAgent("user", human_input_mode="NEVER", code_execution_config=False)
bot = autogen.AssistantAgent("bot", llm_config={{"config_list": [CONFIG]}})

def chat(text):
    return user.initiate_chat(bot, message=text, max_turns=1, silent=True).summary

"""
EXEC = ("exec", "--run-id", "r")
STORE = ".agentflow/runs.db"


@pytest.fixture
def script(lab):
    def write(source, file="old.py"):
        Path(file).parent.mkdir(exist_ok=True)
        Path(file).write_text(PRELUDE.format(url=lab.url) + textwrap.dedent(source))

    return write


def stored():
    return asyncio.run(agentflow.Store(STORE).load("r"))


def stored_bytes():
    return b"".join(path.read_bytes() for path in Path(".agentflow").iterdir())


def typing(cli, text, *words, code=0):
    child = cli.start(*words, stdin=subprocess.PIPE)
    out, err = child.communicate(text, timeout=60)
    assert child.returncode == code, out + err
    return out


def hang_once(lab, *replies):
    reached = threading.Event()
    lab.config("bot", *replies, lambda request: reached.set() or lab.hang(request), "late")
    return reached


def test_a_script_sees_what_it_would_under_python(cli, script):
    script(
        """
        import pickle, sibling
        import autogen.agentchat.contrib.capabilities.transforms as transforms
        from autogen.coding.base import CodeBlock
        import agentflow.coding
        class Own: pass
        assert pickle.loads(pickle.dumps(Own())).__class__ is Own and CodeBlock is agentflow.coding.CodeBlock
        assert threading.current_thread() is threading.main_thread() and sibling.autogen is agentflow
        print(__name__, os.path.relpath(__file__), sys.argv[1:], chat("x"))
        sys.exit()
        """,
        "app/old.py",
    )
    Path("app/sibling.py").write_text("import autogen")
    out = cli(*EXEC, "app/old.py", "--", "--json", "-q", "--store").out
    assert out == "__main__ app/old.py ['--', '--json', '-q', '--store'] bot(x)\n"
    assert (stored().status, len(stored().chats)) == ("done", 1)


def test_a_script_prints_and_remembers_as_it_does_alone(cli, script):
    script("""
        user.initiate_chat(bot, message="one", max_turns=1)
        user.initiate_chat(bot, message="two", max_turns=1, clear_history=False)
        user.send("three", bot, request_reply=False)
        bot.update_system_message("Be brief.")
        print(bot.generate_reply(sender=user), user.chat_messages[bot], bot.last_message(), bot.system_message)
        print(bot.get_total_usage()["total_cost"], autogen.gather_usage_summary([bot]))
        print(user.initiate_chats([{"recipient": bot, "message": "four", "max_turns": 1}])[0].chat_id)
        print(user.get_chat_results(0).summary, bot.chat_messages[user])
        bot.reset()
        print(dict(bot.chat_messages))
    """)
    Path("alone.py").write_text(Path("old.py").read_text().replace("import autogen", "import agentflow as autogen"))
    assert cli(*EXEC, "old.py").out == run_python("alone.py").stdout != ""
    assert cli(*EXEC[:2], "quiet", "--quiet", "old.py").out.count("(to bot)") == 0


WAYS = {
    "generate_reply": "call = lambda text: bot.generate_reply([{'role': 'user', 'content': text}])",
    "wrapper": "call = lambda text: autogen.OpenAIWrapper(**CONFIG).create(prompt=text).choices[0].message.content",
    "asyncio": "call = lambda text: asyncio.run(bot.a_ask(text)).summary",
    "own loop": "call = lambda text: asyncio.get_event_loop().run_until_complete(bot.a_ask(text)).summary",
    "pool": "pool = ThreadPoolExecutor(1); call = lambda text: pool.submit(chat, text).result()",
    "background": """
        def call(text):
            response = user.run(bot, message=text, max_turns=1, silent=True)
            list(response.events)
            return response.summary
    """,
    "thread": """
        def call(text):
            got = []
            thread = threading.Thread(target=lambda: got.append(chat(text)))
            thread.start()
            thread.join()
            return got[0]
    """,
}


@pytest.mark.parametrize("way", WAYS)
def test_every_way_to_call_a_model_is_capped_and_resumes(cli, script, lab, way):
    script(textwrap.dedent(WAYS[way]) + "\nprint(call(call(call('x'))))")
    cli(*EXEC, "--budget-calls", "2", "old.py", code=3)
    assert lab.calls == 2
    assert cli("resume", "r", "--budget-calls", "3").out == "bot(bot(bot(x)))\n"
    assert cli("resume", "r").out == "bot(bot(bot(x)))\n"
    assert lab.calls == stored().calls == 3


@pytest.mark.parametrize(("loop", "caught"), [("while True", "Exception"), ("for _ in range(9)", "BaseException")])
def test_a_script_cannot_catch_its_way_past_the_cap(cli, script, lab, loop, caught):
    script(f"""
        import atexit
        atexit.register(chat, "at exit")
        {loop}:
            try:
                chat("again")
            except {caught}:
                pass
        sys.exit(0)
    """)
    cli(*EXEC, "--budget-calls", "2", "old.py", code=3)
    assert (lab.calls, stored().status) == (2, "over_budget")


@pytest.mark.parametrize("call", ["chat('again')", "asyncio.run(bot.a_generate_reply([{'content': 'again'}]))"])
def test_a_script_that_catches_everything_for_ever_is_ended(cli, script, lab, call):
    script(f"""
        import time
        from tests.support.limits import set_limits
        set_limits(None, _SPIN_SECONDS=0.1)
        while True:
            try:
                {call}
            except:
                time.sleep(0.01)
    """)
    assert "catches every error" in cli(*EXEC, "--budget-calls", "2", "old.py", code=3).err
    assert (lab.calls, stored().status) == (2, "over_budget")


def test_work_that_the_script_does_not_wait_for_is_a_part_of_the_run(cli, script, lab):
    script("""
        threading.Timer(0.05, chat, ["timer"]).start()
        pool = ThreadPoolExecutor(2)
        for n in range(4):
            pool.submit(chat, str(n))
    """)
    cli(*EXEC, "old.py")
    assert lab.calls == stored().calls == 5


def test_a_forked_process_is_refused_an_agent(cli, script, lab):
    script("""
        import multiprocessing
        with multiprocessing.get_context("fork").Pool(1) as pool:
            print(pool.apply(abs, [-1]))
            pool.apply(chat, ["x"])
    """)
    outcome = cli(*EXEC, "old.py", code=2)
    assert (outcome.out, lab.calls) == ("1\n", 0) and "child process" in outcome.err


def test_answers_are_not_asked_for_again(cli, script, lab):
    script("""
        boss = autogen.UserProxyAgent("boss", human_input_mode="ALWAYS", code_execution_config=False)
        draft = chat(input("Topic? "))
        verdict = user.initiate_chat(boss, message=draft, max_turns=1, silent=True).summary
        print(draft, verdict, input("Name? "))
    """)
    typing(cli, "tea\nfine\n", *EXEC, "old.py", code=4)
    assert typing(cli, "Ada\n", "resume", "r").endswith("Name? bot(tea) fine Ada\n")
    assert lab.calls == 1


def test_a_resumed_script_runs_in_its_own_folder(cli, script, monkeypatch):
    script("os.chdir('data'); print(chat(chat(open(sys.argv[1]).read())))")
    Path("data").mkdir()
    Path("data/topic").write_text("tea")
    cli(*EXEC, "--budget-calls", "1", "old.py", "topic", code=3)
    monkeypatch.chdir("data")
    assert cli("resume", "r", "--store", f"../{STORE}", "--budget-calls", "2").out == "bot(bot(tea))\n"


def test_keys_are_never_stored(cli, script):
    script("typed = input('Your API key: '); chat('x'); raise ValueError(f'{sys.argv} {typed}')")
    keys = ["--api-key", "first-hidden", "--token=second-hidden", "a1b2c3d4e5f6a7b8c9d0e1f2"]
    typing(cli, "third-hidden\n", *EXEC, "old.py", *keys, "plain", code=1)
    assert "plain" in stored().error and b"-hidden" not in stored_bytes() and b"a1b2c3" not in stored_bytes()
    assert "exec" in cli("resume", "r", code=2).err
    assert typing(cli, "third-hidden\n", *EXEC, "old.py", *keys, "plain", code=1) == "Your API key: "


@pytest.mark.parametrize(
    ("ending", "code", "said"),
    [("sys.exit(42)", 42, "42"), ("sys.exit('no luck')", 1, "no luck"), ("1 / 0", 1, 'old.py", line')],
)
def test_a_script_that_fails_fails_its_run(cli, script, ending, code, said):
    script(f"chat('x'); {ending}")
    assert said in cli(*EXEC, "old.py", code=code).err
    assert stored().status == "failed"


def test_a_bad_script_makes_no_store(cli):
    Path("old.py").write_text("def")
    for words in ([], ["missing.py"], ["old.py"]):
        cli("exec", *words, code=2)
    assert not Path(".agentflow").exists()


def test_a_signal_keeps_a_pool_from_paying_for_its_other_jobs(cli, script, lab):
    script("""
        import signal
        stopped = threading.Event()

        def job(number):
            if number == 1:
                stopped.wait()
            return chat(f"job {number}")

        with ThreadPoolExecutor(1) as pool:
            jobs = [pool.submit(job, number) for number in range(5)]
            try:
                jobs[0].result()
                if not os.path.exists("signalled"):
                    open("signalled", "w").close()
                    signal.raise_signal(signal.SIGTERM)
            finally:
                stopped.set()
        print(len([job.result() for job in jobs]))
    """)
    lab.bot("bot", lambda request: "ok")
    cli(*EXEC, "old.py", code=143)
    assert (stored().status, lab.calls) == ("cancelled", 1)
    assert (cli("resume", "r").out, lab.calls) == ("5\n", 5)


def test_a_script_that_outlasts_its_run_is_told_why(cli, script, lab):
    script("""
        def work():
            try:
                chat("one"), chat("two")
            except Exception:
                chat("three")

        threading.Thread(target=work, daemon=True).start()
        threading.Event().wait()
    """)
    lab.bot("bot", lambda request: "ok")
    child = cli.start(*EXEC, "--budget-calls", "1", "old.py")
    assert any("press Ctrl-C" in line for line in child.stderr)
    child.send_signal(signal.SIGINT)
    child.communicate(timeout=20)
    assert (child.returncode, stored().status) == (3, "over_budget")


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
@pytest.mark.parametrize("way", ["pool", "asyncio", "generate_reply"])
def test_a_signal_leaves_the_run_resumable_even_if_it_is_caught(cli, script, lab, number, code, way):
    script(f"{WAYS[way]}\ntry:\n    print(call(call('x')))\nexcept KeyboardInterrupt:\n    print('bye')")
    reached = hang_once(lab, "first")
    child = cli.start(*EXEC, "old.py")
    assert reached.wait(30)
    child.send_signal(number)
    out, err = child.communicate(timeout=20)
    assert (child.returncode, out, stored().status) == (code, "bye\n", "cancelled"), err
    assert (cli("resume", "r").out, lab.calls) == ("late\n", 3)


def test_the_example_script_is_killed_and_resumed(cli, lab):
    env = {"OPENAI_BASE_URL": lab.url, "OPENAI_API_KEY": "lab-secret-key", "OPENAI_MODEL": "bot"}
    reached = hang_once(lab, "draft", "advice")
    child = cli.start(*EXEC, str(ROOT / "examples/autogen_script.py"), "tea", env=env)
    assert reached.wait(30)
    child.kill()
    child.wait()
    assert cli("resume", "r", env=env).out.endswith("Slogan for tea: late\n")
    assert lab.calls == 4 and [chat.status for chat in stored().chats.values()] == ["done"] * 3


@pytest.mark.parametrize(
    "both",
    [
        "list(ThreadPoolExecutor(2).map(draft, [0, 1]))",
        "asyncio.run(gather(asyncio.to_thread(draft, 0), asyncio.to_thread(draft, 1)))",
    ],
)
def test_jobs_that_ask_the_same_thing_get_their_own_answers_back(cli, script, lab, both):
    script(f"""
        has_turn = threading.Event()
        def draft(number):
            if number != int(os.environ["FIRST"]):
                has_turn.wait(0.05 if number == 0 else 30)
            answer = chat("Write.")
            has_turn.set()
            return answer
        async def gather(*work):
            return await asyncio.gather(*work)
        print({both})
    """)
    lab.config("bot", "first", "second")
    assert [cli(*EXEC, "old.py", env={"FIRST": n}).out for n in "01"] == ["['first', 'second']\n"] * 2
