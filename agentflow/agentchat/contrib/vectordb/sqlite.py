"""The default vector store: SQLite files, searched by sqlite-vec."""

from __future__ import annotations

import json
import os
from array import array
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from types import EllipsisType
from typing import Any

from agentflow import ConfigError, scope_folder

from .._support import current_scope, require
from ._protocol import Document, EmbeddingFunction, ItemID, QueryResults, VectorDB
from .embeddings import SentenceEmbedding
from .utils import filter_results_by_distance

__all__ = ["SQLiteVectorDB"]

_SCHEMA = """
PRAGMA foreign_keys = ON;
PRAGMA secure_delete = ON;
CREATE TABLE IF NOT EXISTS collections (
    key INTEGER PRIMARY KEY, scope TEXT NOT NULL, name TEXT NOT NULL, UNIQUE (scope, name)
);
CREATE TABLE IF NOT EXISTS documents (
    collection INTEGER NOT NULL REFERENCES collections ON DELETE CASCADE,
    id NOT NULL, content TEXT NOT NULL, metadata TEXT NOT NULL, embedding BLOB NOT NULL,
    PRIMARY KEY (collection, id)
);
"""
_NEAREST = """
SELECT id, content, metadata, vec_distance_l2(embedding, ?) AS distance FROM documents
WHERE collection = ? AND instr(content, ?) ORDER BY distance, rowid LIMIT ?
"""
_BUSY_MILLISECONDS = 60_000


class SQLiteVectorDB(VectorDB):
    """Keeps a file for each scope under the folder `path`. Threads and processes may share them.

    Each call sees only the collections of the scope of the chat that makes it. Given a `scope`, which may be None,
    it uses that scope's collections wherever it is called. Distances are squared Euclidean ones, as in Chroma.
    """

    type = "sqlite"

    def __init__(
        self,
        *,
        path: str | os.PathLike[str] = "tmp/db",
        embedding_function: EmbeddingFunction | None = None,
        scope: str | EllipsisType | None = ...,
    ) -> None:
        self.path = Path(path).absolute()
        self.embedding_function = self._embed = embedding_function or SentenceEmbedding()
        self._scope = scope
        self._active: dict[str, str] = {}

    @property
    def active_collection(self) -> str | None:
        """The name of the collection that this scope created or got last."""
        return self._active.get(self._scope_key)

    @active_collection.setter
    def active_collection(self, name: str) -> None:
        self._active[self._scope_key] = name

    def create_collection(self, collection_name: str, overwrite: bool = False, get_or_create: bool = True) -> str:
        which = (self._scope_key, collection_name)
        with self._transaction(writes=True) as db:
            if overwrite:
                db.execute("DELETE FROM collections WHERE scope = ? AND name = ?", which)
            db.execute("INSERT OR IGNORE INTO collections (scope, name) VALUES (?, ?)", which)
            if not db.changes() and not get_or_create:
                raise ConfigError(f"The collection {collection_name!r} exists already.")
        self.active_collection = collection_name
        return collection_name

    def get_collection(self, collection_name: str | None = None) -> str | None:
        with self._transaction() as db:
            self._key(db, collection_name)
        if collection_name is not None:
            self.active_collection = collection_name
        return collection_name or self.active_collection

    def delete_collection(self, collection_name: str) -> None:
        with self._transaction(writes=True) as db:
            db.execute("DELETE FROM collections WHERE key = ?", (self._key(db, collection_name),))

    def insert_docs(
        self, docs: list[Document], collection_name: str | None = None, upsert: bool = False, **kwargs: Any
    ) -> None:
        _refuse(kwargs)
        if any(doc.get("id") is None or not isinstance(doc.get("content"), str) for doc in docs):
            raise ConfigError("Each document needs an `id`, and a `content` that is a str.")
        texts = [doc["content"] for doc in docs if doc.get("embedding") is None]
        computed = iter(self._vectors(texts))
        rows = []
        for doc in docs:
            given = doc.get("embedding")
            vector = next(computed) if given is None else array("f", given).tobytes()
            rows.append((doc["id"], doc["content"], json.dumps(doc.get("metadata")), vector))
        statement = f"INSERT OR {'REPLACE' if upsert else 'IGNORE'} INTO documents VALUES (?, ?, ?, ?, ?)"
        with self._transaction(writes=True) as db:
            key = self._key(db, collection_name)
            for row in rows:
                _check_size(db, key, row[-1])
                db.execute(statement, (key, *row))

    def update_docs(self, docs: list[Document], collection_name: str | None = None, **kwargs: Any) -> None:
        self.insert_docs(docs, collection_name, upsert=True, **kwargs)

    def delete_docs(self, ids: list[ItemID], collection_name: str | None = None, **kwargs: Any) -> None:
        _refuse(kwargs)
        with self._transaction(writes=True) as db:
            key = self._key(db, collection_name)
            db.executemany("DELETE FROM documents WHERE collection = ? AND id = ?", [(key, id) for id in ids])

    def retrieve_docs(
        self,
        queries: list[str],
        collection_name: str | None = None,
        n_results: int = 10,
        distance_threshold: float = -1,
        **kwargs: Any,
    ) -> QueryResults:
        """The one filter is `where_document={"$contains": text}`."""
        filters = dict(kwargs.pop("where_document", None) or {})
        needle = filters.pop("$contains", "")
        _refuse(kwargs | filters)
        vectors = self._vectors([queries] if isinstance(queries, str) else queries)
        results = []
        with self._transaction() as db:
            key = self._key(db, collection_name)
            for vector in vectors:
                _check_size(db, key, vector)
                rows = db.execute(_NEAREST, (vector, key, needle, max(0, n_results)))
                results.append([(_document(*row), distance**2) for *row, distance in rows])
        return filter_results_by_distance(results, distance_threshold)

    def get_docs_by_ids(
        self,
        ids: list[ItemID] | None = None,
        collection_name: str | None = None,
        include: list[str] | None = None,
        **kwargs: Any,
    ) -> list[Document]:
        """Vectors come along if `include` has "embeddings"."""
        _refuse(kwargs)
        query = """SELECT id, content, metadata, embedding FROM documents
            WHERE collection = ?1 AND (?2 = 'null' OR id IN (SELECT value FROM json_each(?2))) ORDER BY rowid"""
        documents = []
        with self._transaction() as db:
            for *row, vector in db.execute(query, (self._key(db, collection_name), json.dumps(ids))):
                documents.append(_document(*row))
                if include and "embeddings" in include:
                    documents[-1]["embedding"] = array("f", vector).tolist()
        return documents

    @property
    def _scope_key(self) -> str:
        return json.dumps(current_scope() if self._scope is ... else self._scope)

    def _vectors(self, texts: list[str]) -> list[bytes]:
        vectors = [array("f", vector).tobytes() for vector in self._embed(texts)] if texts else []
        if len(vectors) != len(texts):
            raise ConfigError(f"The embedding function gave {len(vectors)} vectors for {len(texts)} texts.")
        return vectors

    def _key(self, db: Any, name: str | None) -> int:
        which = (self._scope_key, name or self.active_collection)
        key: int | None = db.execute("SELECT key FROM collections WHERE scope = ? AND name = ?", which).get
        if key is None:
            raise ConfigError(f"There is no collection {which[1]!r} for the scope {which[0]} in {self.path}.")
        return key

    @contextmanager
    def _transaction(self, *, writes: bool = False) -> Iterator[Any]:
        """Python's own sqlite3 often cannot load extensions, so this uses APSW."""
        apsw = require("apsw", "retrieval")
        extension = require("sqlite_vec", "retrieval")
        with closing(apsw.Connection(str(scope_folder(self.path, self._scope) / "vectors.db"))) as db:
            db.set_busy_timeout(_BUSY_MILLISECONDS)
            db.enable_load_extension(True)
            db.load_extension(extension.loadable_path())
            db.execute(_SCHEMA).fetchall()
            db.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
            yield db
            db.execute("COMMIT")


def _document(id: ItemID, content: str, metadata: str) -> Document:
    return {"id": id, "content": content, "metadata": json.loads(metadata)}


def _check_size(db: Any, collection: int, vector: bytes) -> None:
    size = db.execute("SELECT length(embedding) FROM documents WHERE collection = ? LIMIT 1", (collection,)).get
    if size not in (None, len(vector)):
        raise ConfigError(
            f"The collection holds vectors of {size // 4} numbers, not {len(vector) // 4}. "
            "Use the embedding function that made it, or overwrite it."
        )


def _refuse(options: Mapping[str, Any]) -> None:
    """A filter that was ignored would return documents that the program meant to hide."""
    if options:
        raise ConfigError(f"SQLiteVectorDB has no option or filter {next(iter(options))!r}.")
