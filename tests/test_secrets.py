import json
import logging
import string
from pathlib import Path
from urllib.parse import quote

import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import agentflow
from agentflow import ConversableAgent
from agentflow.coding import CodeResult, MarkdownCodeExtractor
from tests.support.lab import entry, tool_calls

SECRET = "wk-0123456789abcdef"
URL = f"http://127.0.0.1/weather?q=Oslo&api_key={SECRET}"
PLACES = [
    "https://me:{}@db.test/x",
    "postgresql://me:a/{}@db.test:5432/x",
    "redis://:p@{}@db.test",
    "https://{}@git.test/x.git",
    "for url 'https://h.test/a?q=1&api_key={}'",
    "url: /v1/x?key={}&q=2 (Caused by",
    "https://h.test/?X-Amz-Signature={}",
    "https://h.test/?next=/a?appid={}",
    "Authorization: Bearer {}",
    "proxy-authorization: Basic {}",
    "X-Api-Key: {}",
    "Ocp-Apim-Subscription-Key: {}",
    "Cookie: a=b; session={}",
    "Headers({{'x-auth-token': '{}', 'accept': '*/*'}})",
    "[(b'api-key', b'{}')]",
    "[('Authorization', 'Token {}')]",
    '{{"client_secret":"{}"}}',
    '{{\\"accessToken\\": \\"{}\\"}}',
    "host=db user=me password={} port=1",
    "Server=db;Pwd={};",
    "Incorrect API key: {}",
    "Illegal header value b'{}\\n'",
]
KEYS = st.text(string.ascii_letters + string.digits + "-_", min_size=10, max_size=60).map("Zq7{}".format)
PROSE = st.text(max_size=40)


def scrub(text):
    """What a model is told of a tool's error with this text."""

    def fail():
        raise Exception(text)

    _, result = ConversableAgent("runner", function_map={"fail": fail}).execute_function({"name": "fail"})
    return result["content"].removeprefix("Error: ")


@pytest.mark.parametrize("place", PLACES)
@settings(max_examples=20)
@given(key=KEYS, before=PROSE, after=PROSE)
def test_a_credential_goes_whatever_stands_around_it(place, key, before, after):
    clean = scrub(f"{before}\n{place.format(key)}\n{after}")
    assert key not in clean
    assert scrub(clean) == clean


@pytest.mark.parametrize(
    "text",
    [
        "503 for url 'http://127.0.0.1:8000/users/@ann?q=Oslo&page=2'",
        "KeyError: 'name'. The key: colour is missing from {'key': 'size'}",
        "password: must have 8 characters",
        "Unexpected token: '}' after max_tokens=4096",
        "client = Client(api_key=api_key, password=os.environ['PW'], secret=read())",
        "Bearer authentication needs sk-learn-is-not-the-name-of-it",
        "missing ['password', 'email']",
    ],
)
def test_ordinary_text_stays(text):
    assert scrub(text) == text


def test_known_keys_go_wherever_they_stand(lab, monkeypatch):
    monkeypatch.setenv("WEATHER_TOKEN", "plain/words+only")
    config = {"model": "m", "base_url": lab.url, "api_key": "the-config-has-it", "price": [0, 0]}
    lab.plain("bot", llm_config=config).generate_reply([{"role": "user", "content": "hi"}])
    text = f"the-config-has-it, plain/words+only, /{quote('plain/words+only', safe='')}/"
    assert scrub(text) == "[hidden], [hidden], /[hidden]/"


@pytest.mark.parametrize("piece", ["://a:", "://", "?a", "token', '", "sk-", "a", "Bearer ", "pwd=; ", "x-", "eyJ."])
def test_text_that_nearly_matches_everywhere_takes_linear_time(piece):
    """Quadratic time would pass the suite's timeout."""
    assert scrub(piece * (200_000 // len(piece)) + "\n" + URL).endswith("api_key=[hidden]")


def weather() -> str:
    """Look up the weather."""
    return httpx.Response(503, request=httpx.Request("GET", URL)).raise_for_status().text


def everything(lab, *more):
    stored = [path.read_text(errors="replace") for path in Path().glob("runs.db*")]
    assert stored
    return json.dumps(lab.requests) + "".join(stored) + repr(more)


def test_a_tools_error_reaches_everyone_without_its_key(lab):
    user, bot, events = lab.plain("user"), lab.bot("bot", tool_calls(("weather", {})), "Sorry."), []
    agentflow.register_function(weather, caller=bot, executor=user)
    [result] = agentflow.initiate_chats([entry(user, bot, max_turns=2)], store="runs.db", on_event=events.append)
    assert "q=Oslo&api_key=[hidden]" in result.chat_history[2]["content"]
    assert SECRET not in everything(lab, events)


def test_a_callbacks_error_is_stored_without_its_key(lab):
    queue, events = [entry(lab.plain("user"), lab.bot("bot"), lambda *_: weather())], []
    with pytest.raises(httpx.HTTPStatusError):
        agentflow.initiate_chats(queue, store="runs.db", on_event=events.append)
    assert "api_key=[hidden]" in repr(events)
    assert SECRET not in everything(lab, events)


def test_a_caught_error_reads_the_same_in_a_resumed_run(lab):
    def opening(*_):
        try:
            return agentflow.step("weather", weather)
        except httpx.HTTPStatusError as error:
            return f"Explain: {error}"

    queue = [entry(lab.plain("user"), lab.bot("bot", "Down.", 400, "Bye."), opening, max_turns=2)]
    with pytest.raises(agentflow.ModelError):
        agentflow.initiate_chats(queue, store="runs.db", run_id="r")
    [result] = agentflow.initiate_chats(queue, store="runs.db", run_id="r")
    assert (result.summary, lab.calls) == ("Bye.", 3)
    assert SECRET not in everything(lab)


def test_the_traceback_of_code_goes_back_without_its_key(lab):
    class Failing:
        code_extractor = MarkdownCodeExtractor()

        def execute_code_blocks(self, code_blocks):
            return CodeResult(exit_code=1, output=f"HTTPError: {URL}")

        def restart(self):
            pass

    user = lab.plain("user", code_execution_config={"executor": Failing()})
    queue = [entry(user, lab.bot("bot", "```python\nfetch()\n```"), max_turns=2)]
    [result] = agentflow.initiate_chats(queue, store="runs.db")
    assert "api_key=[hidden]" in result.chat_history[2]["content"]
    assert SECRET not in everything(lab)


def test_a_logged_traceback_has_no_key_even_in_its_cause(lab, caplog):
    def listener(event):
        try:
            weather()
        except httpx.HTTPError as error:
            raise RuntimeError("no weather") from error

    with caplog.at_level(logging.ERROR, "agentflow"):
        agentflow.initiate_chats([entry(lab.plain("user"), lab.bot("bot"))], on_event=listener)
    assert "Traceback" in caplog.text and "api_key=[hidden]" in caplog.text
    assert SECRET not in caplog.text
