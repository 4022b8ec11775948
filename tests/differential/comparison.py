import logging
import warnings

import agentflow

from .generator import program
from .interpreter import MODES, observe


def differences(seed, expected):
    """For each way to run the program on agentflow, the first thing that differs from AutoGen's run."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            found = {mode: first_difference(expected, observe(agentflow, program(seed), mode)) for mode in MODES}
    finally:
        logging.disable(logging.NOTSET)
    return [f"{mode}: {difference}" for mode, difference in found.items() if difference]


def first_difference(theirs, ours, path=""):
    if theirs == ours:
        return None
    if isinstance(theirs, list) and isinstance(ours, list):
        theirs, ours = dict(enumerate(theirs)), dict(enumerate(ours))
    if isinstance(theirs, dict) and isinstance(ours, dict):
        for key in theirs | ours:
            if found := first_difference(theirs.get(key, "<nothing>"), ours.get(key, "<nothing>"), f"{path}/{key}"):
                return found
    return f"at {path}, AutoGen has {theirs!r:.200} and agentflow {ours!r:.200}"
