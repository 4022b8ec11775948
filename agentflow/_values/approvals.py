"""Reading a person's answer to an approval: a yes, a refusal, or neither."""

from __future__ import annotations

import re

from .errors import ConfigError

HOW_TO_ANSWER = "Answer 'yes' to allow the call exactly as it is, or 'no', which a reason may follow."
NOT_APPROVED = "Error: this call was not approved, so it did not run."
NOT_RUN = "The turn stopped while it waited for an approval, so this call did not run."
"""A call's result in a session's turn, until the run goes on."""

# Stored runs replay by this set, so it never changes. Any other yes is recorded as "yes".
_RECORDED_YES = {"y", "yes", "ok", "approve", "approved", "true"}
_YES = re.compile(
    r"\b(?:y|yes|yeah|yep|yup|ok|okay|true|sure(?: thing)?|of course|absolutely|certainly|definitely|alright|all right"
    r"|(?:i )?(?:approve|confirm|accept|agree|allow)(?: it| this)?|approved|confirmed|accepted|agreed|allowed"
    r"|go ahead|go for it|do it|please do|proceed|lgtm|(?:that's |that is )?fine|(?:looks|sounds) good)\b"
)
_COURTESY = re.compile(r"\b(?:please|thanks|thank you)\b|[ ,.!;\-\u2013\u2014]")
_NO = re.compile(
    r"(?:(?:please|sorry|i),? )?"
    r"(?:n|no|nope|nah|false|never|deny|denied|reject|rejected|refuse|refused|decline|declined|cancel|stop|abort|exit"
    r"|don't|do not|not (?:now|yet|ok|okay|approved|allowed)|(?:absolutely|certainly|definitely|of course) not)"
    r"(?![\w/'?])"
    r"(?! (?:problem|objection|worries|worry|issue|concern|doubt|idea|clue|know|mind|care|understand)s?\b)"
)


class UnclearAnswer(ConfigError):
    """An answer to an approval is neither a yes nor a refusal."""


def clear_answer(text: str) -> str | None:
    """The answer as it is to be recorded. None if it is unclear, as is a yes with a condition."""
    if approves(text):
        return text
    words = " ".join(text.lower().replace("\u2019", "'").split())
    if _NO.match(words):
        return text
    rest, yeses = _YES.subn("", words)
    if yeses and not _COURTESY.sub("", rest):
        return "yes"
    return None


def approves(recorded: str) -> bool:
    return recorded.strip().rstrip(".!").lower() in _RECORDED_YES
