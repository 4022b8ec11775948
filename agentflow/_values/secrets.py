"""Taking keys out of an error's text, before it reaches a model, the store, a log, a span or a client."""

from __future__ import annotations

import json
import logging
import os
import re
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from urllib.parse import quote

HIDDEN = "[hidden]"
SHORTEST_KEY = 8
"""A shorter value is a placeholder such as "none", and hiding it would hide ordinary words."""
MOST_KEYS = 10_000

_CREDENTIAL = r"key|token|secret|passw(?:or)?d|passphrase|authorization|cookie"
_CREDENTIAL_NAME = re.compile(rf"(?i)(?:{_CREDENTIAL}|[-_](?:pass|pat|auth))$")
_SECRET_SETTING = re.compile(rf"{_CREDENTIAL_NAME.pattern}|(?:credentials?|connection_string)$")

# A repetition either has a bound or never gives back what it took, so the time is linear in the text's length.
_LOGIN = re.compile(r"""(?<=://)(?:[^\s/?#"<>]{1,512}|[^\s/:@"<>]{0,128}+:(?!\d++[/?,'])[^\s@"<>]{1,256}+)(?=@)""")
_PARAMETER = re.compile(r"""(?P<lead>[?&](?P<name>[\w.%\[\]-]{1,64}+)=)(?P<value>[^\s&#'"<>?]++)""")
_SECRET_PARAMETER = re.compile(rf"(?i)(?:{_CREDENTIAL}|credential|signature|(?<![a-z])(?:sig|auth|pwd|pass|app_?id))$")
_FIELD = re.compile(
    r"""(?ix)
    (?P<lead>
        (?P<name>
            (?:api|access|secret|private|subscription|account|auth|app|functions)[-_ ]?key | x-[a-z-]{1,30}-key
            | token | secret | passw(?:or)?d | passphrase | pwd | authorization | cookie
        )
        (?P<sign> (?:\\?["'])? [ ]?[:=][ ]? | ',[ ](?=b') | ",[ ](?=b") | ',[ ](?='[^']{1,4096}+'\)) )
        (?P<quote> b?\\?["'] )?+
        (?P<scheme> (?:bearer|basic|token|digest|bot|api-?key)[ ] )?+
    )
    (?P<value> (?(quote) [^"'\\\n]++ | (?:[^\s"'\\,;&()<>{}\[\]] | ;[ ](?=[\w.-]{1,64}+=))++ ) )
    """
)
_BY_SHAPE = re.compile(
    r"""(?x)
    (?<![\w-]) (?:sk-|[sr]k_live_|gsk_|hf_|gh[opsu]_|github_pat_|glpat-|xox[abprs]-|AIza|ya29\.|eyJ)
        (?=[\w.-]{0,64}[A-Z\d]) [\w-][\w.-]{18,}[\w-]
    | \b A[KS]IA[A-Z\d]{16} \b
    | (?<=[Bb]earer[ ]) (?=[\w.~+/-]{0,64}\d) [\w.~+/=-]{8,}+
    | (?<=Illegal[ ]header[ ]value[ ]b') [^']++
    | (?<=/bot) \d{6,12}:[\w-]{30,}+
    | (?<=hooks\.slack\.com/services/) [\w/]++
    | (?<=discord\.com/api/webhooks/) [\w/-]++
    """
)

_known: OrderedDict[str, None] = OrderedDict()


@lru_cache(maxsize=1024)
def names_a_credential(name: str) -> bool:
    """Whether a header, a variable or a config's key of this name holds a secret."""
    return _CREDENTIAL_NAME.search(name) is not None


def remember(*keys: str) -> None:
    """Hide these from now on, in the whole process. Past `MOST_KEYS`, the one unused for longest is forgotten."""
    for key in keys:
        if len(key) >= SHORTEST_KEY:
            _known.pop(key, None)
            _known[key] = None
    while len(_known) > MOST_KEYS:
        _known.popitem(last=False)


def scrub(text: str, also: Iterable[str] = ()) -> str:
    """The text without the keys that we know of, those in `also`, and whatever stands where a credential would."""
    keys = {*also, *_known.copy(), *_in_environment()}
    if "%" in text:
        keys |= {quote(key, safe="", errors="replace") for key in keys}
    # The longest goes first, because one key may be a part of another.
    for key in sorted((key for key in keys if key in text), key=len, reverse=True):
        text = text.replace(key, HIDDEN)
    text = _LOGIN.sub(HIDDEN, text)
    text = _PARAMETER.sub(_without_parameter, text)
    text = _FIELD.sub(_without_field, text)
    return _BY_SHAPE.sub(HIDDEN, text)


def without_credentials(body: bytes, settings: object) -> bytes:
    """A request's JSON without the keys in these settings of it, such as a gateway's or a remote tool's."""
    for key in _credentials_in(settings, is_secret=False):
        for spelled in {json.dumps(key), json.dumps(key, ensure_ascii=False)}:
            body = body.replace(spelled.encode(errors="replace"), f'"{HIDDEN}"'.encode())
    return body


def _credentials_in(value: object, *, is_secret: bool) -> Iterator[str]:
    if isinstance(value, str):
        if len(value) >= SHORTEST_KEY and (is_secret or ("://" in value and scrub(value) != value)):
            yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _credentials_in(item, is_secret=is_secret)
    elif isinstance(value, dict) and "function" not in value:  # A function's description is written for the model.
        for name, item in value.items():
            if isinstance(item, str | list | tuple | dict) and name not in ("messages", "prompt_cache_key"):
                names_one = isinstance(item, str) and _SECRET_SETTING.search(str(name)) is not None
                yield from _credentials_in(item, is_secret=is_secret or names_one or str(name).endswith("headers"))


def scrub_error(error: BaseException) -> None:
    """Change the error itself, for code that catches it and passes its text on. Its class and attributes stay."""
    with suppress(Exception):  # Its `__str__` may fail, and its `args` may be read-only.
        text = str(error)
        if scrub(text) != text:
            error.args = tuple(map(_scrubbed_argument, error.args))


def _scrubbed_argument(argument: object) -> object:
    text = str(argument)
    clean = scrub(text)
    return argument if clean == text else clean


def _in_environment() -> list[str]:
    values = (os.environ.get(name, "").strip() for name in list(os.environ) if names_a_credential(name))
    return [value for value in values if len(value) >= SHORTEST_KEY]


def _without_parameter(match: re.Match[str]) -> str:
    if _SECRET_PARAMETER.search(match["name"]) or _looks_random(match["value"], 24):
        return match["lead"] + HIDDEN
    return match[0]


def _without_field(match: re.Match[str]) -> str:
    """Prose and code use these names too, as in "password: too short" and `connect(token=token)`."""
    name = match["name"].lower()
    value = match["value"]
    before = match.string[match.start() - 1 : match.start()]
    after = match.string[match.end() : match.end() + 1]
    is_header = "-" in name or before == "-" or "=" in value
    is_setting = match["sign"] == "=" and after not in (",", "(", ")", "[")
    if name == "token" and not (before.isalpha() or before in ("_", "-")):
        is_secret = _looks_random(value, SHORTEST_KEY)  # Parsers complain of tokens too.
    elif match["quote"] or match["scheme"] or is_header or is_setting:
        is_secret = True
    else:
        is_secret = _looks_random(value, 6) or (len(value) >= 16 and after not in ("(", "["))
    return match["lead"] + HIDDEN if is_secret else match[0]


def _looks_random(value: str, shortest: int) -> bool:
    has_both = any(map(str.isdigit, value)) and any(map(str.isalpha, value))
    return len(value) >= shortest and has_both


def scrub_record(record: logging.LogRecord) -> bool:
    """A logger's filter. A traceback that holds a key becomes text, since a handler would format it again."""
    message = record.getMessage()
    clean = scrub(message)
    if clean != message:
        record.msg, record.args = clean, None
    if record.exc_info:
        trace = logging.Formatter().formatException(record.exc_info)
        clean = scrub(trace)
        if clean != trace:
            record.exc_info, record.exc_text = None, clean
    return True


logging.getLogger("agentflow").addFilter(scrub_record)
