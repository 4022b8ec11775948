from .._values.left_out import NO_SUBMODULES, explaining_missing
from ._entries import TogetherLLMConfigEntry

__all__ = ["TogetherLLMConfigEntry"]
__path__ = NO_SUBMODULES
__getattr__ = explaining_missing(__name__)
