"""The capabilities from AutoGen's contrib package. Its agents are left out."""

from ..._values.left_out import explain_missing


def __getattr__(name: str) -> object:
    raise explain_missing(__name__, name)
