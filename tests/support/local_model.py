"""A real model on loopback. Import the fixture where it is used, and mark those tests `real_model`."""

import importlib.util
import os

import pytest

from examples import local_model as launcher

MODEL = "SmolLM2-360M-Instruct"


@pytest.fixture(scope="session")
def local_model():
    """The base URL, ending in /v1, of llama.cpp's server. It answers to any model name, and needs no key."""
    give_up = pytest.fail if os.environ.get("CI") else pytest.skip
    if not all(map(importlib.util.find_spec, ("gguf", "huggingface_hub", "platformdirs", "xllamacpp"))):
        give_up("examples/local_model/requirements.txt is not installed")
    try:
        launcher.prepared(f"HuggingFaceTB/{MODEL}")
    except launcher.LocalModelError as error:
        give_up(str(error))
    with launcher.serve(f"HuggingFaceTB/{MODEL}") as base_url:
        yield base_url
