"""A store in the schema `agentflow` of a PostgreSQL database: its URL, its format and its notices."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from typing import Any
from urllib.parse import unquote

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg.sql import Identifier

from ..._values.errors import ConfigError, StoreError
from .. import schema
from ..notices import Line, Parcel
from ..transaction import Transaction, Work
from .connection import Connection, Silence
from .session import Session

_DEFAULTS = {
    "application_name": "agentflow",
    "connect_timeout": "5",
    "keepalives_idle": "5",
    "keepalives_interval": "2",
    "keepalives_count": "3",
    "tcp_user_timeout": "15000",
}
_RECEIPTS = "CREATE TABLE receipts (connection TEXT PRIMARY KEY, number BIGINT NOT NULL, time TIMESTAMPTZ NOT NULL)"
_SECOND_FORMAT = (
    "CREATE SEQUENCE run_numbers",
    # Any role of the database may listen on a channel whose name it knows, so only readers of this table know ours.
    "CREATE TABLE channel AS SELECT md5(gen_random_uuid()::text) AS name",
)


class PostgresDriver:
    def __init__(self, url: str, name: str, *, create: bool) -> None:
        self.name = name
        self._create = create
        self._is_checked = False
        self._settings = {**_DEFAULTS, **_parsed(url, name), "client_encoding": "UTF8"}
        self._silence = Silence()

    def serve(self, work: Work) -> None:
        with closing(Connection(self._settings, self.name, self._silence)) as connection:
            if not self._is_checked:
                self._check(connection)
                self._is_checked = True
            while work.wait():
                work.drain(connection)

    @contextmanager
    def line(self) -> Iterator[Line]:
        try:
            with closing(Session(self._settings, listens=True)) as session:
                yield _Channels(session)
        except psycopg.Error:
            raise ConnectionError from None

    def _check(self, connection: Connection) -> None:
        # Not patient: a wrong address or password should be told at once.
        version = connection.transact(self._version, write=False, patient=False)
        if version == 0 and not self._create:
            raise StoreError(f"There is no store in {self.name}.")
        if version < len(schema.MIGRATIONS):
            connection.transact(self._migrate, write=True)

    def _version(self, tx: Transaction) -> int:
        if (encoding := tx.value("SHOW server_encoding")) not in ("UTF8", "SQL_ASCII"):
            raise StoreError(f"The store {self.name} needs a database in UTF8, not {encoding}.")
        tables = {name for (name,) in tx.rows("SELECT tablename FROM pg_tables WHERE schemaname = 'agentflow'")}
        if tables and not tables >= {"migrations", "receipts"}:
            raise StoreError(f"The schema `agentflow` in {self.name} is another program's, not an agentflow store.")
        return schema.applied(tx, self.name) if tables else 0

    def _migrate(self, tx: Transaction) -> None:
        tx.lock_store()
        version = self._version(tx)
        schema.refuse_if_in_use(tx, version, self.name)
        if version == 0:
            # An administrator may have made it, for a role that cannot.
            if not tx.row("SELECT 1 FROM pg_namespace WHERE nspname = 'agentflow'"):
                tx.execute("CREATE SCHEMA agentflow")
            tx.execute(_RECEIPTS)
        # A view that is replaced, not dropped, keeps its grants and the views that users have built on it.
        schema.migrate(
            tx, version, key="BIGINT PRIMARY KEY", real="DOUBLE PRECISION", renew_view="CREATE OR REPLACE VIEW"
        )
        if version < 2:
            for statement in _SECOND_FORMAT:
                tx.execute(statement)
            tx.skip_used_run_numbers()


class _Channels:
    """Notices go in transactions of their own, because those that notify commit one at a time."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._topics: set[str] = set()
        [(self._secret,)] = session.rows("SELECT name FROM agentflow.channel")

    def fileno(self) -> int:
        return self._session.fileno()

    def listen(self, topics: Collection[str]) -> None:
        for topic in self._topics.symmetric_difference(topics):
            verb = "LISTEN" if topic in topics else "UNLISTEN"
            self._session.rows(f"{verb} {Identifier(self._secret + topic).as_string()}")
        self._topics = set(topics)

    def send(self, parcels: Sequence[Parcel]) -> None:
        topics, payloads = map(list, zip(*parcels, strict=True))
        sql = "SELECT count(pg_notify($1 || c, p)) FROM unnest($2::text[], $3::text[]) AS sent (c, p)"
        self._session.rows(sql, self._secret, topics, payloads)

    def receive(self) -> list[Parcel]:
        return [(channel.removeprefix(self._secret), payload) for channel, payload in self._session.notifications()]


def _parsed(url: str, name: str) -> dict[str, Any]:
    """libpq's errors quote the URL, and would quote a password that it took for a host, a port or a database."""
    address, _, query = url.partition("://")[2].partition("?")
    has_stray_at = address.count("@") > 1 or "@" in address.partition("/")[2] or "@" in query
    with suppress(psycopg.Error, ValueError):
        if not has_stray_at and not name.endswith("://...") and "\0" not in unquote(url):
            return conninfo_to_dict(url)
    raise ConfigError(
        f"The URL of the store {name} is malformed. Check its parameters, and percent-encode any of @ / ? % "
        "in its user and password."
    )
