import builtins
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agentflow import AgentflowError, ModelError
from agentflow._replay.errors import described, error_from, rebuilt, recorded, replayed
from agentflow._values import errors

KINDS = [
    kind
    for kind in (vars(builtins) | vars(errors)).values()
    if isinstance(kind, type) and issubclass(kind, Exception) and kind is not ExceptionGroup
    if not kind.__name__.startswith("Stop")
]


class Picky(Exception):
    def __init__(self, code):
        raise AssertionError("a store must not make this run")


@pytest.mark.parametrize("text", ["", "'key': no"])
def test_our_errors_and_pythons_keep_their_class_and_text(text):
    for kind in KINDS:
        error = error_from(description := f"{kind.__name__}: {text}")
        assert (isinstance(error, kind), described(error)) == (True, description)


def test_our_errors_have_their_attributes():
    error = error_from("ModelError: no")
    assert (type(error), error.status) == (ModelError, None)


@pytest.mark.parametrize("name", ["Picky", "StopIteration", "SystemExit", "ExceptionGroup", "exec", "Mapping", "a.b"])
def test_any_other_name_is_only_quoted(name):
    error = error_from(f"{name}: 1")
    assert (type(error), str(error)) == (AgentflowError, f"{name}: 1")


@given(st.text())
def test_any_description_gives_an_error_that_says_it(description):
    error = error_from(description)
    assert description in described(error)


def test_a_users_class_is_rebuilt_without_running_its_code():
    error = rebuilt(__name__, "Picky", "no")
    assert (type(error), str(error)) == (Picky, "no")


def test_an_error_whose_class_is_not_loaded_has_the_bases_that_are():
    record = recorded(type("Late", (ConnectionError, ValueError), {})("no"))
    record = json.loads(json.dumps(record | {"class": ["not_imported_yet", "Late"]}))
    error = replayed(record)
    assert isinstance(error, ConnectionError)
    assert isinstance(error, ValueError)
    assert described(error) == "Late: no"


class ScriptsOwnError(Exception):
    pass


def test_a_scripts_class_is_found_when_the_script_is_imported_instead():
    assert type(rebuilt("__main__", "ScriptsOwnError", "no")) is ScriptsOwnError


class Refused(Exception):
    def __init__(self, code, **more):
        super().__init__(f"refused with {code}")
        vars(self).update(more, code=code)


@pytest.mark.parametrize(
    ("error", "names"),
    [
        (Refused(404, body={"why": ["gone"]}), ["code", "body"]),
        (FileNotFoundError(2, "No such file", "notes.txt"), ["errno", "strerror", "filename"]),
        (KeyError("topic"), []),
        (ValueError("too many", 3), []),
    ],
)
def test_a_replayed_error_has_the_plain_data_that_code_may_branch_on(error, names):
    again = replayed(json.loads(json.dumps(recorded(error))))
    assert isinstance(again, type(error))
    assert (str(again), again.args) == (str(error), error.args)
    assert [getattr(again, name) for name in names] == [getattr(error, name) for name in names]


def test_an_errors_attributes_bring_no_key_into_the_store(monkeypatch):
    monkeypatch.setenv("SEARCH_API_KEY", known := "known-0123456789")
    sent = {"Authorization": "Bearer hunter2hunter2"}
    error = Refused(401, api_key="hunter2hunter2", sent=sent, login={"password": "hunter2"}, url=[known], peer=object())
    assert recorded(error)["details"] == {"code": 401}
