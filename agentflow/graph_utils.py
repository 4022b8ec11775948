"""Checking and inverting a group's speaker transitions, at AutoGen's import path."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from ._values.errors import ConfigError
from ._values.left_out import explaining_missing

__all__ = [
    "check_graph_validity",
    "has_self_loops",
    "invert_disallowed_to_allowed",
    "visualize_speaker_transitions_dict",
]

_Transitions = Mapping[Any, Sequence[Any]]
_log = logging.getLogger(__name__)


def has_self_loops(allowed_speaker_transitions: _Transitions) -> bool:
    """Whether any agent may speak right after itself."""
    return any(agent in successors for agent, successors in allowed_speaker_transitions.items())


def invert_disallowed_to_allowed(
    disallowed_speaker_transitions_dict: _Transitions, agents: Sequence[Any]
) -> dict[Any, list[Any]]:
    """For each agent, the agents that are not barred from speaking after it."""
    barred = disallowed_speaker_transitions_dict
    return {agent: [other for other in agents if other not in barred.get(agent, ())] for agent in agents}


def check_graph_validity(allowed_speaker_transitions_dict: _Transitions, agents: Sequence[Any]) -> None:
    """Raise `ValueError` for a graph that cannot be used, and log a warning for agents that it leaves out."""
    graph = allowed_speaker_transitions_dict
    if not isinstance(graph, dict) or not all(isinstance(successors, list) for successors in graph.values()):
        raise ConfigError("Speaker transitions must be a dict from each agent to a list of agents.")
    successors = [agent for group in graph.values() for agent in group]
    if strangers := [agent for agent in (*graph, *successors) if agent not in agents]:
        raise ConfigError(f"The speaker transitions name agents that are not in the group: {_names(strangers)}.")
    if isolated := [agent for agent in agents if not graph.get(agent) and agent not in successors]:
        _log.warning("No speaker transition leads to or from these agents: %s.", _names(isolated))


def visualize_speaker_transitions_dict(
    speaker_transitions_dict: _Transitions, agents: Sequence[Any], export_path: str | None = None
) -> None:
    """Draw who may speak after whom, on the screen or into the file `export_path`. Needs the `graph` extra."""
    try:
        import networkx
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("Drawing needs the extra `graph`: install agentflow-chats[graph].") from error
    graph: networkx.DiGraph[str] = networkx.DiGraph()
    graph.add_nodes_from(agent.name for agent in agents)
    for speaker, successors in speaker_transitions_dict.items():
        graph.add_edges_from((speaker.name, successor.name) for successor in successors)
    with pyplot.rc_context({"text.parse_math": False}):  # A name with dollar signs is no formula.
        figure, axes = pyplot.subplots()
        networkx.draw_circular(graph, ax=axes, with_labels=True, node_color="lightblue")
        if export_path is None:
            pyplot.show()
        else:
            figure.savefig(export_path)
            pyplot.close(figure)


def _names(agents: Sequence[Any]) -> str:
    return ", ".join(dict.fromkeys(str(getattr(agent, "name", agent)) for agent in agents))


__getattr__ = explaining_missing(__name__)
