from .._values.left_out import NO_SUBMODULES, explaining_missing
from ._entries import MistralLLMConfigEntry

__all__ = ["MistralLLMConfigEntry"]
__path__ = NO_SUBMODULES
__getattr__ = explaining_missing(__name__)
