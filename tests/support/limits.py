"""Built-in limits that no option sets, and that a test would take too long to reach."""

import pkgutil

MODULES = {
    "_concurrency.bridge": ["MAX_THREADS"],
    "_http.direct": ["IDLE_SECONDS"],
    "_models.batch.apis": ["FILE_POLL_SECONDS", "OpenAI", "Anthropic", "Gemini"],
    "_models.batch.waves": ["FIRST_POLL_SECONDS", "LONGEST_POLL_SECONDS", "QUIET_SECONDS"],
    "_models.config": ["TIMEOUT"],
    "_models.response": ["ERROR_BODY_SECONDS", "LINGER_SECONDS", "STALE_SECONDS"],
    "_models.retry": ["backoff"],
    "_store.owners": ["LEASE_SECONDS"],
    "_store.postgres": ["OUTAGE_PATIENCE", "SILENCE_SECONDS", "UNANSWERED_SECONDS", "FROZEN_SECONDS", "_REST_SECONDS"],
    "_store.sessions": ["MOST_ROWS_READ"],
    "_store.sqlite": ["LOCK_PATIENCE", "UNCHECKED_SECONDS"],
    "_store.store": ["ERASING_PATIENCE", "_PRUNED_AT_ONCE"],
}


def set_limits(monkeypatch, **values):
    """A name may be `Class.attribute`. In a program that a test starts, `monkeypatch` is None."""
    for name, value in values.items():
        [path] = [path for path, names in MODULES.items() if name.partition(".")[0] in names]
        owner, _, attribute = name.rpartition(".")
        holder = pkgutil.resolve_name(f"agentflow.{path}:{owner}")
        assert hasattr(holder, attribute), f"{name} is no longer in agentflow.{path}."
        (monkeypatch.setattr if monkeypatch else setattr)(holder, attribute, value)
