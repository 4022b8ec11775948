"""The protocol that a vector store follows."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NotRequired, Protocol, TypedDict, runtime_checkable

Metadata = Mapping[str, Any] | None
Vector = Sequence[float] | Sequence[int]
ItemID = str | int
EmbeddingFunction = Callable[[list[str]], Any]


class Document(TypedDict):
    """A piece of text in a collection. Without an `embedding`, the store works one out."""

    id: ItemID
    content: str
    metadata: NotRequired[Metadata]
    embedding: NotRequired[Vector | None]


QueryResults = list[list[tuple[Document, float]]]
"""For each query, its documents with their distances, nearest first."""


@runtime_checkable
class VectorDB(Protocol):
    """Named collections of documents. A `collection_name` of None means the active collection."""

    active_collection: Any = None
    type: str = ""
    embedding_function: EmbeddingFunction | None = None

    def create_collection(self, collection_name: str, overwrite: bool = False, get_or_create: bool = True) -> Any:
        """If it exists, `overwrite` empties it and `get_or_create` keeps it. With neither, that is a `ValueError`."""

    def get_collection(self, collection_name: str | None = None) -> Any:
        """An existing collection."""

    def delete_collection(self, collection_name: str) -> Any:
        """Delete a collection with its documents."""

    def insert_docs(
        self, docs: list[Document], collection_name: str | None = None, upsert: bool = False, **kwargs: Any
    ) -> None:
        """Add documents. One whose id is there already replaces the old one only with `upsert`."""

    def update_docs(self, docs: list[Document], collection_name: str | None = None, **kwargs: Any) -> None:
        """Replace the documents that have these ids."""

    def delete_docs(self, ids: list[ItemID], collection_name: str | None = None, **kwargs: Any) -> None:
        """Delete the documents that have these ids."""

    def retrieve_docs(
        self,
        queries: list[str],
        collection_name: str | None = None,
        n_results: int = 10,
        distance_threshold: float = -1,
        **kwargs: Any,
    ) -> QueryResults:
        """The documents nearest to each query. A positive `distance_threshold` drops those that are not below it."""

    def get_docs_by_ids(
        self,
        ids: list[ItemID] | None = None,
        collection_name: str | None = None,
        include: list[str] | None = None,
        **kwargs: Any,
    ) -> list[Document]:
        """These documents, or all of them if `ids` is None."""
