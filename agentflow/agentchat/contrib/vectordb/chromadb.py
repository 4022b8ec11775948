"""Chroma as a vector store, for programs that have collections there."""

from __future__ import annotations

from typing import Any

from agentflow import ConfigError

from .._support import require
from ._protocol import Document, EmbeddingFunction, ItemID, QueryResults, VectorDB
from .embeddings import SentenceEmbedding
from .utils import chroma_results_to_query_results, filter_results_by_distance

__all__ = ["ChromaVectorDB"]


class ChromaVectorDB(VectorDB):
    """Uses the Chroma `client`, or else one of its own at `path`, with telemetry off."""

    type = "chroma"

    def __init__(
        self,
        *,
        client: Any = None,
        path: str | None = "tmp/db",
        embedding_function: EmbeddingFunction | None = None,
        metadata: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        if client is None:
            chromadb = require("chromadb", "chroma")
            kwargs.setdefault("settings", chromadb.Settings(anonymized_telemetry=False))
            client = chromadb.Client(**kwargs) if path is None else chromadb.PersistentClient(str(path), **kwargs)
        self.client, self.path, self.metadata = client, path, metadata
        self.embedding_function = self._embed = embedding_function or SentenceEmbedding()

    def create_collection(self, collection_name: str, overwrite: bool = False, get_or_create: bool = True) -> Any:
        if any(collection.name == collection_name for collection in self.client.list_collections()):
            if overwrite:
                self.delete_collection(collection_name)
            elif not get_or_create:
                raise ConfigError(f"The collection {collection_name!r} exists already.")
        self.client.get_or_create_collection(collection_name, metadata=self.metadata, embedding_function=None)
        return self.get_collection(collection_name)

    def get_collection(self, collection_name: str | None = None) -> Any:
        if collection_name is not None:
            self.active_collection = collection = self.client.get_collection(collection_name, embedding_function=None)
            return collection
        if self.active_collection is None:
            raise ConfigError("No collection is active. Give a `collection_name`.")
        return self.active_collection

    def delete_collection(self, collection_name: str) -> None:
        self.client.delete_collection(collection_name)

    def insert_docs(
        self, docs: list[Document], collection_name: str | None = None, upsert: bool = False, **kwargs: Any
    ) -> None:
        collection = self.get_collection(collection_name)
        size = self.client.get_max_batch_size()
        write = collection.upsert if upsert else collection.add
        for start in range(0, len(docs), size):
            batch = docs[start : start + size]
            texts = [doc["content"] for doc in batch]
            vectors: Any = [doc.get("embedding") for doc in batch]
            if any(vector is None for vector in vectors):
                vectors = self._embed(texts)
            ids = [str(doc["id"]) for doc in batch]
            metadatas = [doc.get("metadata") or None for doc in batch]
            write(ids=ids, documents=texts, embeddings=vectors, metadatas=metadatas, **kwargs)

    def update_docs(self, docs: list[Document], collection_name: str | None = None, **kwargs: Any) -> None:
        self.insert_docs(docs, collection_name, upsert=True, **kwargs)

    def delete_docs(self, ids: list[ItemID], collection_name: str | None = None, **kwargs: Any) -> None:
        self.get_collection(collection_name).delete([str(id) for id in ids], **kwargs)

    def retrieve_docs(
        self,
        queries: list[str],
        collection_name: str | None = None,
        n_results: int = 10,
        distance_threshold: float = -1,
        **kwargs: Any,
    ) -> QueryResults:
        vectors = self._embed([queries] if isinstance(queries, str) else queries)
        found = self.get_collection(collection_name).query(query_embeddings=vectors, n_results=n_results, **kwargs)
        found["contents"] = found.pop("documents")
        return filter_results_by_distance(chroma_results_to_query_results(found), distance_threshold)

    def get_docs_by_ids(
        self,
        ids: list[ItemID] | None = None,
        collection_name: str | None = None,
        include: list[str] | None = None,
        **kwargs: Any,
    ) -> list[Document]:
        wanted = None if ids is None else [str(id) for id in ids]
        found = self.get_collection(collection_name).get(
            wanted, include=include or ["metadatas", "documents"], **kwargs
        )
        names = {"id": "ids", "content": "documents", "metadata": "metadatas", "embedding": "embeddings"}
        columns = {key: found[name] for key, name in names.items() if found[name] is not None}
        documents: list[Any] = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        return documents
