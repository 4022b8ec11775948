"""The options of a run."""

from __future__ import annotations

import os
import sys
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cache
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypedDict, get_args, get_type_hints

from pydantic import AfterValidator, Field, InstanceOf, TypeAdapter, ValidationError

from .._values.budget import Budget
from .._values.calls import Middleware
from .._values.errors import ConfigError

if TYPE_CHECKING:
    from .._store import Store
    from .._values.events import Event, Question

OnError = Literal["raise", "continue"]
OnChange = Literal["raise", "rerun", "keep"]

MOST_CHATS_BY_DEFAULT = 512
MOST_CHATS_IN_A_WAVE = 50_000
LONGEST_NAME = 256


class CommonOptions(TypedDict, total=False):
    max_concurrency: int | None
    on_error: OnError
    on_event: Callable[[Event], object] | None
    human: Callable[[Question], Awaitable[str] | str] | None
    store: str | os.PathLike[str] | Store | None
    run_id: str | None
    on_change: OnChange
    reuse: str | None
    scope: str | None
    session: str | None
    budget: Budget | None
    middleware: Sequence[Middleware]
    deps: Any
    batch_api: bool | None


class OptionKeywords(CommonOptions, total=False):
    inputs: Mapping[str, Any] | None


OPTION_NAMES = frozenset(OptionKeywords.__annotations__)


def _printable(name: str) -> str:
    if not name.isprintable():
        raise ValueError("it has a control character")
    return name


Name = Annotated[str, Field(min_length=1, max_length=LONGEST_NAME), AfterValidator(_printable)]
_NAME = f"printable text of 1 to {LONGEST_NAME} characters"


@dataclass(frozen=True, slots=True)
class Options:
    """pydantic checks each value against its type. The text beside a type is what the error says is expected."""

    inputs: Annotated[InstanceOf[Mapping[str, Any]] | None, "a dict"] = None
    max_concurrency: Annotated[int | None, Field(gt=0), "a whole number above 0"] = None
    on_error: Annotated[OnError, "'raise' or 'continue'"] = "raise"
    on_event: Annotated[Callable[[Any], object] | None, "a callable"] = None
    human: Annotated[Callable[[Any], Awaitable[str] | str] | None, "a callable"] = None
    store: Any = None
    run_id: Annotated[Name | None, _NAME] = None
    on_change: Annotated[OnChange, "'raise', 'rerun' or 'keep'"] = "raise"
    scope: Annotated[Name | None, _NAME] = None
    session: Annotated[Name | None, _NAME] = None
    budget: Annotated[InstanceOf[Budget] | None, "a Budget"] = None
    middleware: Annotated[Sequence[Callable[..., Any]], "a list of async functions"] = ()
    deps: Any = field(default=None, repr=False)
    batch_api: Annotated[bool | None, "True or False"] = None
    """None leaves a resumed run as it was stored."""
    reuse: Annotated[Name | None, _NAME] = None
    history: Any = field(default=None, repr=False)
    """Earlier messages that a chat client keeps itself. A flow's asks and swarms continue them."""

    def __post_init__(self) -> None:
        for name, (validator, expected) in _validators().items():
            value = getattr(self, name)
            try:
                validator.validate_python(value, strict=True)
            except ValidationError:
                raise ConfigError(f"`{name}` must be {expected}, not {value!r:.80}.") from None

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> Options:
        if not keywords:
            return _defaults()
        if unknown := keywords.keys() - OPTION_NAMES:
            raise TypeError(f"Unknown option {min(unknown)!r}. The options are {', '.join(sorted(OPTION_NAMES))}.")
        return cls(**keywords)

    @property
    def chat_limit(self) -> int:
        """How many chats a scheduler may have begun. Those that wait for a wave hold none of the `places`."""
        return MOST_CHATS_IN_A_WAVE if self.batch_api else self.places

    @property
    def places(self) -> int:
        return self.max_concurrency or _default_chat_limit()

    @property
    def need_a_run(self) -> bool:
        """These cannot apply to a part of a run, so a call that has them inside a chat starts its own."""
        own = (self.store, self.run_id, self.scope, self.session, self.budget, self.on_event, self.human, self.reuse)
        return bool(self.middleware or self.batch_api) or own.count(None) < len(own)

    def stored(self) -> dict[str, Any]:
        """What whoever resumes the run needs, as JSON."""
        budget = self.budget and asdict(self.budget)
        return {
            "budget": budget,
            "max_concurrency": self.max_concurrency,
            "on_error": self.on_error,
            "on_change": self.on_change,
            **({"batch_api": True} if self.batch_api else {}),
            **({"has_middleware": True} if self.middleware else {}),
            **({"reuse": self.reuse} if self.reuse else {}),
        }


def _default_chat_limit() -> int:
    if sys.platform == "win32":
        return MOST_CHATS_BY_DEFAULT
    import resource

    files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if files == resource.RLIM_INFINITY:
        return MOST_CHATS_BY_DEFAULT
    # A chat holds a connection, and may leave an idle one to another host. The program needs files too.
    return max(1, min(MOST_CHATS_BY_DEFAULT, (files - 32) // 3))


@cache
def _defaults() -> Options:
    return Options()


@cache
def _validators() -> dict[str, tuple[TypeAdapter[Any], str]]:
    """They are built at first use, which keeps the import quick."""
    hints = get_type_hints(Options, include_extras=True)
    return {name: (TypeAdapter(hint), get_args(hint)[-1]) for name, hint in hints.items() if hint is not Any}
