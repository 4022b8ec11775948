"""Each module, class and function of AG2 is here, or importing it says what to use."""

import importlib

import pytest

from .oracle import ask_oracle

pytestmark = pytest.mark.oracle


def test_each_name_is_here_or_explains_itself():
    modules = dict(ask_oracle("names", None, "AGENTFLOW_AG2_ORACLE", "autogen==0.14.1"))
    assert "initiate_group_chat" in modules["agentchat.group.multi_agent_chat"]
    del modules["cache.cosmos_db_cache"]  # It has an error of its own.
    unexplained = []
    for path, names in modules.items():
        try:
            module = importlib.import_module(f"agentflow.{path}".rstrip("."))
        except ImportError as error:
            assert "leaves out" in str(error)
            continue
        for name in names:
            try:
                exec(f"from {module.__name__} import {name}", {})
            except ImportError as error:
                if "leaves out" not in str(error) or hasattr(module, name):
                    unexplained.append(f"{path}.{name}")
    assert unexplained == []
