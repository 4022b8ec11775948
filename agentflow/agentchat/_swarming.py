"""The part of `ConversableAgent` that holds its handoffs, variables and guardrails. `group` loads on first use."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from .._queue.participant import stock_methods
from .._run.api import blocking
from ._state import AgentState

if TYPE_CHECKING:
    from .group.context_variables import ContextVariables
    from .group.guardrails import Guardrail, GuardrailResult
    from .group.handoffs import Handoffs, OnCondition, OnContextCondition


@stock_methods
class Swarming(AgentState):
    _own_handoffs: Any = None
    _own_variables: Any = None

    @property
    def handoffs(self) -> Handoffs:
        """Where this agent passes a swarm's conversation. Inside a swarm, that swarm's own copy."""
        from .group.handoffs import handoffs_of

        return handoffs_of(self)

    @handoffs.setter
    def handoffs(self, handoffs: Handoffs) -> None:
        self._own_handoffs = handoffs

    @property
    def context_variables(self) -> ContextVariables:
        """The variables of the swarm that asks, or else this agent's own."""
        from .group.context_variables import variables_of

        return variables_of(self)

    @context_variables.setter
    def context_variables(self, variables: ContextVariables) -> None:
        from .group.context_variables import give_variables

        give_variables(self, variables)

    @property
    def _group_manager(self) -> Any:
        from .group._current import current_swarm

        swarm = current_swarm()
        return None if swarm is None else swarm.manager

    @property
    def input_guardrails(self) -> list[Guardrail]:
        """In a group, these check the conversation before this agent replies."""
        return self._live_settings.input_guardrails

    @input_guardrails.setter
    def input_guardrails(self, guardrails: list[Guardrail]) -> None:
        self._live_settings.input_guardrails = guardrails

    @property
    def output_guardrails(self) -> list[Guardrail]:
        """In a group, these check this agent's reply before anyone gets it."""
        return self._live_settings.output_guardrails

    @output_guardrails.setter
    def output_guardrails(self, guardrails: list[Guardrail]) -> None:
        self._live_settings.output_guardrails = guardrails

    def register_handoff(self, condition: OnCondition | OnContextCondition) -> None:
        """The same as `handoffs.add`."""
        self.handoffs.add(condition)

    def register_handoffs(self, conditions: list[OnCondition | OnContextCondition]) -> None:
        """The same as `handoffs.add_many`."""
        self.handoffs.add_many(conditions)

    def register_input_guardrail(self, guardrail: Guardrail) -> None:
        """Add one to `input_guardrails`."""
        self.input_guardrails.append(guardrail)

    def register_input_guardrails(self, guardrails: Iterable[Guardrail]) -> None:
        """Add several to `input_guardrails`."""
        self.input_guardrails.extend(guardrails)

    def register_output_guardrail(self, guardrail: Guardrail) -> None:
        """Add one to `output_guardrails`."""
        self.output_guardrails.append(guardrail)

    def register_output_guardrails(self, guardrails: Iterable[Guardrail]) -> None:
        """Add several to `output_guardrails`."""
        self.output_guardrails.extend(guardrails)

    def run_input_guardrails(self, messages: list[dict[str, Any]] | None = None) -> GuardrailResult | None:
        """The result of the first input guardrail that these messages activate."""
        from .group.guardrails import run_input_guardrails

        return blocking(run_input_guardrails, self, messages)

    def run_output_guardrails(self, reply: str | dict[str, Any]) -> GuardrailResult | None:
        """The result of the first output guardrail that this reply activates."""
        from .group.guardrails import run_output_guardrails

        return blocking(run_output_guardrails, self, reply)
