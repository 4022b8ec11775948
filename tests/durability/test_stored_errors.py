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
