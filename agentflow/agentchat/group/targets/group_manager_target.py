"""The manager's model picks the next speaker."""

from __future__ import annotations

from typing import Any

from pydantic import BaseModel

from ...._chat.callbacks import call_method
from ...._queue.participant import stock_methods
from ...._values.left_out import NO_SUBMODULES
from .._current import Route
from ..context_str import ContextStr
from ..context_variables import ContextVariables
from .transition_target import TransitionTarget

__all__ = [
    "GroupManagerSelectionMessage",
    "GroupManagerSelectionMessageContextStr",
    "GroupManagerSelectionMessageString",
    "GroupManagerTarget",
]
__path__ = NO_SUBMODULES


class GroupManagerSelectionMessage(BaseModel):
    """The base of the questions that the manager's model is asked."""

    def get_message(self, agent: Any) -> str:
        """The question after this agent's turn. `{agentlist}` in it stands for the candidates' names."""
        raise NotImplementedError(f"{type(self).__name__} must define get_message.")


@stock_methods
class GroupManagerSelectionMessageString(GroupManagerSelectionMessage):
    """A fixed question."""

    message: str

    def get_message(self, agent: Any) -> str:
        return self.message


@stock_methods
class GroupManagerSelectionMessageContextStr(GroupManagerSelectionMessage):
    """A question that is filled from the context variables."""

    context_str_template: str

    def get_message(self, agent: Any) -> str:
        if not agent.context_variables:
            return self.context_str_template
        values = ContextVariables(agent.context_variables.to_dict() | {"agentlist": "{agentlist}"})
        return ContextStr(template=self.context_str_template).format(values)


class GroupManagerTarget(TransitionTarget):
    """The model in `group_manager_args={"llm_config": ...}` picks the next speaker by the agents' descriptions."""

    _label = "the group manager"

    selection_message: GroupManagerSelectionMessage | None = None

    async def _route(self, group: Any, agent: Any, user: Any, said: str | None) -> Route:
        if self.selection_message is None:
            return {"method": "auto"}
        return {"method": "auto", "prompt": await call_method(self.selection_message, "get_message", agent)}
