import os

import pytest
from hypothesis import settings

from tests.support.lab import Lab

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

_PROVIDER_PREFIXES = ("OPENAI_", "AZURE_OPENAI_", "ANTHROPIC_", "GEMINI_", "GOOGLE_", "OLLAMA_", "AGENTFLOW_STORE")


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def clean_surroundings(tmp_path, monkeypatch):
    """No test finds a developer's keys, endpoints or files."""
    for name in list(os.environ):
        if name.startswith(_PROVIDER_PREFIXES) or name.endswith("_API_KEY"):
            monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def lab(monkeypatch):
    with Lab(monkeypatch) as lab:
        yield lab
