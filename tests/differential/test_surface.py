"""Every public name of AutoGen is here with the same signature, or is listed as left out."""

import importlib
from functools import reduce

import pytest

from .oracle import ask_oracle
from .surface import signature_of

pytestmark = pytest.mark.oracle

_KEY_SETS = "OpenAIWrapper.aopenai_kwargs OpenAIWrapper.extra_kwargs OpenAIWrapper.openai_kwargs"
_INNER_PARTS = {
    "": _KEY_SETS,
    "agentchat.contrib.agent_builder.AgentBuilder": """AGENT_DESCRIPTION_PROMPT AGENT_FUNCTION_MAP_PROMPT
        AGENT_NAME_PROMPT AGENT_SEARCHING_PROMPT AGENT_SELECTION_PROMPT AGENT_SYS_MSG_PROMPT CODING_PROMPT
        CODING_AND_TASK_SKILL_INSTRUCTION DEFAULT_DESCRIPTION DEFAULT_PROXY_AUTO_REPLY GROUP_CHAT_DESCRIPTION
        UPDATED_AGENT_SYSTEM_MESSAGE online_server_name""",
    "agentchat.contrib.capabilities.text_compressors": "IMPORT_ERROR",
    "agentchat.conversable_agent": "PYTHON_VARIANTS UNKNOWN",
    "cache": "cosmos_db_cache",
    "code_utils": "SENTINEL",
    "coding.docker_commandline_code_executor": "TIMEOUT_MSG",
    "coding.local_commandline_code_executor": "PYTHON_VARIANTS TIMEOUT_MSG WIN32",
    "coding.markdown_code_extractor": "CODE_BLOCK_PATTERN UNKNOWN",
    "oai": _KEY_SETS,
    "oai.client": f"""{_KEY_SETS} ERROR LEGACY_CACHE_DIR LEGACY_DEFAULT_CACHE_SEED
        OPENAIVERSION OPEN_API_BASE_URL_PREFIX TOOL_ENABLED""",
}
LEFT_OUT = {f"{path}.{name}".strip(".") for path, names in _INNER_PARTS.items() for name in names.split()}
"""Besides those of `_values/left_out.py`, which explain themselves when they are used."""

OTHER_DEFAULTS = {
    *(f"ChatResult({name})" for name in ("chat_history", "summary", "cost", "human_input")),  # empty, not None
    "AgentBuilder.build_from_library(embedding_model)",
    "NoEligibleSpeaker(message)",
    "TextMessageCompressor(compression_params)",
    "execute_code(use_docker)",
}


@pytest.fixture(scope="module")
def surface():
    modules = dict(ask_oracle("surface", None))
    assert "ConversableAgent.initiate_chat" in modules[""]
    return [
        (path, name, signature) for path, names in modules.items() for name, signature in {"": None, **names}.items()
    ]


def ours(path, name):
    module = importlib.import_module(f"agentflow.{path}".rstrip("."))
    return reduce(getattr, filter(None, name.split(".")), module)


def is_present(path, name):
    try:
        ours(path, name)
    except (AttributeError, ImportError):
        return False
    return True


def is_here_or_explained(path, name):
    module = f"agentflow.{path}".rstrip(".")
    try:
        if name:  # A missing name is explained to whoever imports it.
            exec(f"from {module} import {name.partition('.')[0]}", {})
        ours(path, name)
    except (AttributeError, ImportError) as error:
        return "leaves out" in str(error)
    return True


def misfits(theirs, own):
    """The parameters of theirs that a call could not pass in the same way here, and those that only we require."""
    places = {name: (place, kind, default) for place, (name, kind, default) in enumerate(own)}
    kinds = {kind for _, kind, _ in own}
    for place, (name, kind, default) in enumerate(theirs):
        if kind.startswith("VAR"):
            fits = kind in kinds
        elif name not in places:
            fits = kind == "KEYWORD_ONLY" and "VAR_KEYWORD" in kinds
        else:
            own_place, own_kind, own_default = places[name]
            fits = kind == "KEYWORD_ONLY" or (own_place, own_kind) == (place, kind)
            fits &= default in ("required", own_default)
        if not fits:
            yield name
    known = {name for name, _, _ in theirs}
    yield from (
        n for n, kind, default in own if default == "required" and n not in known and not kind.startswith("VAR")
    )


def test_each_name_is_here_or_listed(surface):
    missing = {f"{path}.{name}".strip(".") for path, name, _ in surface if not is_here_or_explained(path, name)}
    assert missing == LEFT_OUT


def test_each_call_fits_our_signature(surface):
    differing = {
        f"{name}({parameter})"
        for path, name, theirs in surface
        if theirs is not None and is_present(path, name) and (own := signature_of(ours(path, name))) is not None
        for parameter in misfits(theirs, own)
    }
    assert differing == OTHER_DEFAULTS
