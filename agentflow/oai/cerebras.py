from .._values.left_out import NO_SUBMODULES, explaining_missing
from ._entries import CerebrasLLMConfigEntry

__all__ = ["CerebrasLLMConfigEntry"]
__path__ = NO_SUBMODULES
__getattr__ = explaining_missing(__name__)
