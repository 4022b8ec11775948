"""An agent's ways out: to whom it passes a swarm's conversation, and when."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Self

from pydantic import BaseModel, Field

from ..._values.messages import copied
from ._conditions import AvailableCondition, ContextCondition, LLMCondition
from ._current import swarms_here
from .targets._base import TransitionTarget

__all__ = ["Handoffs", "OnCondition", "OnContextCondition"]


class _Handoff(BaseModel):
    target: TransitionTarget
    available: AvailableCondition | None = None

    def has_target_type(self, target_type: type) -> bool:
        """Whether its target is of this class."""
        return isinstance(self.target, target_type)

    def target_requires_wrapping(self) -> bool:
        """Whether its target is a chat of its own, which speaks in the swarm as one agent."""
        return self.target.needs_agent_wrapper()


class OnCondition(_Handoff):
    """A handoff that the agent's model takes by calling a tool, whose description is the condition."""

    condition: LLMCondition
    llm_function_name: str | None = None


class OnContextCondition(_Handoff):
    """A handoff that is taken with no model call, if its condition holds or it has none."""

    condition: ContextCondition | None = None


class Handoffs(BaseModel):
    """`context_conditions` are tried before a reply, `llm_conditions` in it, and `after_works` after it."""

    context_conditions: list[OnContextCondition] = Field(default_factory=list)
    llm_conditions: list[OnCondition] = Field(default_factory=list)
    after_works: list[OnContextCondition] = Field(default_factory=list)

    def add(self, condition: OnContextCondition | OnCondition) -> Self:
        """Add a handoff of either kind."""
        return self.add_many([condition])

    def add_many(self, conditions: list[OnContextCondition | OnCondition]) -> Self:
        """Add handoffs of either kind."""
        for one in _checked(conditions, OnCondition, OnContextCondition):
            if isinstance(one, OnCondition):
                self.llm_conditions.append(one)
            else:
                self.context_conditions.append(one)
        return self

    def add_context_condition(self, condition: OnContextCondition) -> Self:
        """Add a handoff that the variables decide. The first that holds is taken."""
        return self.add_context_conditions([condition])

    def add_context_conditions(self, conditions: list[OnContextCondition]) -> Self:
        """Add several that the variables decide."""
        return self.add_many(_checked(conditions, OnContextCondition))

    def add_llm_condition(self, condition: OnCondition) -> Self:
        """Add a handoff that the model decides."""
        return self.add_llm_conditions([condition])

    def add_llm_conditions(self, conditions: list[OnCondition]) -> Self:
        """Add several that the model decides."""
        return self.add_many(_checked(conditions, OnCondition))

    def set_after_work(self, target: TransitionTarget) -> Self:
        """Go to this target after a reply that took no handoff, in place of any earlier after-work."""
        self.after_works = [OnContextCondition(target=one) for one in _checked([target], TransitionTarget)]
        return self

    def add_after_work(self, condition: OnContextCondition) -> Self:
        """Add an after-work. The latest one without a condition is the fallback, and stays last."""
        return self.add_after_works([condition])

    def add_after_works(self, conditions: list[OnContextCondition]) -> Self:
        """Add several after-works."""
        every = [*self.after_works, *_checked(conditions, OnContextCondition)]
        fallbacks = [one for one in every if one.condition is None]
        self.after_works = [one for one in every if one.condition is not None] + fallbacks[-1:]
        return self

    def clear(self) -> Self:
        """Remove every handoff."""
        self.context_conditions, self.llm_conditions, self.after_works = [], [], []
        return self

    def get_llm_conditions_by_target_type(self, target_type: type) -> list[OnCondition]:
        """The `llm_conditions` whose target is of this class."""
        return [one for one in self.llm_conditions if one.has_target_type(target_type)]

    def get_context_conditions_by_target_type(self, target_type: type) -> list[OnContextCondition]:
        """The `context_conditions` whose target is of this class."""
        return [one for one in self.context_conditions if one.has_target_type(target_type)]


def handoffs_of(agent: Any) -> Handoffs:
    """Inside a swarm, that swarm's own copy, so that a change reaches no other swarm."""
    if agent._own_handoffs is None:
        agent._own_handoffs = Handoffs()
    handoffs: Handoffs = agent._own_handoffs
    for swarm in reversed(list(swarms_here())):
        if swarm.has(agent):
            if agent not in swarm.handoffs:
                swarm.handoffs[agent] = handoffs.model_copy(update={key: copied(part) for key, part in handoffs})
            handoffs = swarm.handoffs[agent]
    return handoffs


def _checked(given: Iterable[Any], *kinds: type) -> list[Any]:
    items = list(given)
    for item in items:
        if not isinstance(item, kinds):
            raise TypeError(f"This takes {' or '.join(kind.__name__ for kind in kinds)}, not {type(item).__name__}.")
    return items
