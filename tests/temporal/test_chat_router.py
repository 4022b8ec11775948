"""`chat_router` on Temporal and PostgreSQL."""

from tests.runtime.test_chat_router import *  # noqa: F403
