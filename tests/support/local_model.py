"""A real model on loopback. Import the fixture where it is used, and mark those tests `real_model`."""

import os

import pytest

from examples import local_model as launcher

MODEL = "SmolLM2-360M-Instruct"


@pytest.fixture(scope="session")
def local_model():
    """The base URL, ending in /v1, of llama.cpp's server. It answers to any model name, and needs no key."""
    give_up = pytest.fail if os.environ.get("CI") else pytest.skip
    try:
        launcher.prepared(f"HuggingFaceTB/{MODEL}")
    except launcher.LocalModelError as error:
        give_up(str(error))
    with launcher.serve(f"HuggingFaceTB/{MODEL}") as base_url:
        yield base_url
