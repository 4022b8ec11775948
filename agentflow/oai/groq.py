from .._values.left_out import NO_SUBMODULES, explaining_missing
from ._entries import GroqLLMConfigEntry

__all__ = ["GroqLLMConfigEntry"]
__path__ = NO_SUBMODULES
__getattr__ = explaining_missing(__name__)
