"""Built-in limits that no option sets, and that a test would take too long to reach."""

import pkgutil

MODULES = {
    "_chat.human": ["LAST_ANSWER_SECONDS"],
    "_cli.launch": ["_SPIN_SECONDS"],
    "_concurrency.bridge": ["MAX_THREADS"],
    "_concurrency.single_flight": ["FAILURES_TO_WATCH"],
    "_http.direct": ["IDLE_SECONDS"],
    "_models.batch.apis": ["FILE_POLL_SECONDS", "OpenAI", "Anthropic", "Gemini"],
    "_models.batch.waves": ["FIRST_POLL_SECONDS", "LONGEST_POLL_SECONDS", "QUIET_SECONDS"],
    "_models.config": ["TIMEOUT"],
    "_models.exchange": ["ERROR_BODY_SECONDS", "LINGER_SECONDS", "STALE_SECONDS"],
    "_models.retry": ["backoff"],
    "_run.chat_task": ["MOST_CHATS", "MOST_CHATS_AHEAD"],
    "_run.execute": ["LAST_EVENTS_SECONDS"],
    "_run.spool": ["MOST_BYTES_IN_MEMORY"],
    "_runtime.attempt": ["MOST_CRASHES"],
    "_runtime.live": ["MOST_UNREAD"],
    "_runtime.local": ["PAUSE_SECONDS", "SCAN_SECONDS", "MOST_SETBACKS"],
    "_state.event_bus": ["BACKLOG"],
    "_state.budget": ["BLOCKED_SECONDS"],
    "_state.flow_order": ["PATIENCE_SECONDS"],
    "_state.flow_record": ["FINISHING_SECONDS", "UNWINDING_SECONDS"],
    "_state.run": ["GRACE_SECONDS"],
    "_store.owners": ["LEASE_SECONDS"],
    "_store.postgres.connection": ["OUTAGE_PATIENCE", "UNANSWERED_SECONDS", "REST_SECONDS"],
    "_store.postgres.locks": ["FROZEN_SECONDS"],
    "_store.postgres.session": ["SILENCE_SECONDS"],
    "_store.search": ["GLANCE_SECONDS"],
    "_store.sessions": ["MOST_ROWS_READ"],
    "_store.sqlite": ["LOCK_PATIENCE", "UNCHECKED_SECONDS"],
    "_store.store": ["ERASING_PATIENCE", "_PRUNED_AT_ONCE"],
    "_viewer.captions": ["CHARACTERS_READ"],
    "_viewer.reading": ["UNATTENDED_SECONDS"],
    "_viewer.reports": ["SERIES_DRAWN", "GROUPS_LISTED", "PAGE"],
}


def limit(name):
    return getattr(*_place_of(name))


def set_limits(monkeypatch, **values):
    """A name may be `Class.attribute`. In a program that a test starts, `monkeypatch` is None."""
    for name, value in values.items():
        (monkeypatch.setattr if monkeypatch else setattr)(*_place_of(name), value)


def _place_of(name):
    [path] = [path for path, names in MODULES.items() if name.partition(".")[0] in names]
    owner, _, attribute = name.rpartition(".")
    holder = pkgutil.resolve_name(f"agentflow.{path}:{owner}")
    assert hasattr(holder, attribute), f"{name} is no longer in agentflow.{path}."
    return holder, attribute
