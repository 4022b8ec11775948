import json
import os
import traceback
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agentflow.oai.openai_utils import (
    config_list_from_dotenv,
    config_list_from_json,
    config_list_from_models,
    config_list_openai_aoai,
    filter_config,
    get_config_list,
)

KEY = "sk-made-up"
ENTRY = {"model": "é", "api_key": KEY, "base_url": "http://127.0.0.1:1/v1"}
CLEAN = json.dumps(ENTRY, indent=2, ensure_ascii=False)
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"]


@pytest.fixture(autouse=True)
def own_environment():
    with mock.patch.dict(os.environ):
        yield


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize(
    "text",
    [
        f"[{CLEAN}]",
        CLEAN,
        f"// mine\n[{CLEAN}, /* old */\n]",
        f"# mine\n[{CLEAN}]",
        repr([ENTRY]),
        f'{{"config_list": [{CLEAN}]}}',
    ],
    ids=["list", "object", "comments", "hash", "python", "wrapped"],
)
def test_files_as_people_save_them(text, encoding):
    Path("list").write_text(text, encoding, newline="\r\n")
    assert config_list_from_json("list") == [ENTRY]


def parsed(text):
    Path("list").write_text(text, "utf-8")
    return config_list_from_json("list")


def test_comment_marks_and_escapes_in_a_value_stay():
    assert parsed(r'{"a": "#\" // \ud83d\ude00",} # end') == [{"a": '#" // 😀'}]


def test_a_variable_holds_json_or_a_path_and_comes_first(tmp_path):
    Path("folder").mkdir()
    Path("folder/LIST").write_text('[{"model": "file"}]')
    assert config_list_from_json("LIST", "folder") == [{"model": "file"}]
    os.environ["LIST"] = json.dumps([ENTRY] * 100)
    assert config_list_from_json("LIST", "folder") == [ENTRY] * 100
    os.environ["LIST"] = str(tmp_path / "folder/LIST")
    assert config_list_from_json("LIST", filter_dict={"model": ["file"]}) == [{"model": "file"}]
    with pytest.raises(FileNotFoundError, match="ABSENT"):
        config_list_from_json("ABSENT")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f'[{{"api_key": "{KEY}"\n"model": "m"}}]', "line 2, column 1: a comma"),
        (f'[{{\n"api_key": {KEY}}}]', "line 2, .* not in quotes"),
        (f'[{{"api_key": "{KEY}\n}}]', "line 1, .* quote is not closed"),
        (f'[{{"api_key": “{KEY}”}}]', "line 1, .* curly"),
        (f'[{{"api_key": "{KEY}"}}', "ends before"),
        (f'["{KEY}"]', "entry 1 must be an object"),
        ("\n", "empty"),
        ("```json\n[]\n```", "Markdown fence"),
        ("[" * 100_000, "too deeply"),
        (" " * (250_001), "larger than"),
        (f'\n["{KEY}\udce9"]', "line 2: .* UTF-8"),
    ],
    ids=range(11),
)
def test_a_broken_file_gets_its_cause_and_never_its_keys(text, cause):
    Path("list").write_text(text, "utf-8", "surrogateescape")
    with pytest.raises(ValueError, match=f"^list.*{cause}") as caught:
        config_list_from_json("list")
    assert caught.value.__context__ is None
    assert KEY not in "".join(traceback.format_exception(caught.value)) + repr(vars(caught.value))


@given(
    st.lists(st.dictionaries(st.sampled_from(["model", "api_key"]), st.text() | st.integers()), min_size=1, max_size=3),
    st.booleans(),
)
def test_comments_and_commas_change_no_value(entries, ascii_only):
    text = json.dumps(entries, indent=1, ensure_ascii=ascii_only)
    assert parsed(f"// note\n{text[:-1]}, # end\n]") == entries


@given(st.integers(0, len(CLEAN)), st.integers(0, 5), st.text('{}[]",:\\/#\n x', max_size=3))
def test_damage_gives_entries_or_a_clean_error(position, removed, added):
    try:
        entries = parsed(CLEAN[:position] + added + CLEAN[position + removed :])
    except ValueError as error:
        assert str(error).startswith("list") and "made" not in str(error)
    else:
        assert all(isinstance(entry, dict) for entry in entries)


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_dotenv(encoding):
    Path(".env").write_text(f'MINE="{KEY}" # mine\n\nexport SET=new\n', encoding, newline="\r\n")
    os.environ["SET"] = "old"
    models = {"a": "MINE", "b": {"api_key_env_var": "SET", "api_type": "azure"}, "c": "ABSENT"}
    assert config_list_from_dotenv(None, models) == [
        {"api_key": KEY, "model": "a"},
        {"api_key": "old", "api_type": "azure", "model": "b"},
    ]


def test_a_broken_dotenv_sets_nothing():
    Path(".env").write_text(f'FIRST=1\n\n\nOPENAI_API_KEY="{KEY}\n')
    with pytest.raises(ValueError, match=r"^\.env, line 4: expected NAME=value, with any quote closed\.$"):
        config_list_from_dotenv(".env")
    assert "FIRST" not in os.environ


def test_key_files_come_before_variables():
    os.environ.update(OPENAI_API_KEY="unused", AZURE_OPENAI_API_KEY="z", AZURE_OPENAI_API_BASE="url")
    Path("key_openai.txt").write_text("a\r\nb\r\n", "utf-8-sig")
    azure = {"api_key": "z", "base_url": "url", "api_type": "azure", "api_version": "2024-02-01"}
    assert config_list_openai_aoai() == [{"api_key": "a"}, {"api_key": "b"}, azure]
    assert config_list_from_models(exclude="openai", model_list=["m"]) == [azure | {"model": "m"}]
    with pytest.raises(AssertionError, match="1 keys but 2"):
        get_config_list(["a"], ["u", "v"])


def test_filter_config():
    small, large = {"model": "gpt-4", "tags": ["x", "y"]}, {"model": "gpt-4o"}
    assert filter_config([small, large], {"tags": {"x"}, "model": ["gpt-4", "gpt-4o"]}) == [small]
    assert filter_config([small, large], {"tags": ["x"]}, exclude=True) == [large]
    assert filter_config([small, large], {"model": "gpt-4o"}) == [large]
    assert filter_config([small, large], None, exclude=True) == [small, large]
