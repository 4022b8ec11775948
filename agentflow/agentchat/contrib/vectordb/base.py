"""The protocol that a vector store follows, and the stores by name."""

from __future__ import annotations

from typing import Any, ClassVar

from agentflow import ConfigError

from ._protocol import Document, ItemID, Metadata, QueryResults, Vector, VectorDB
from .chromadb import ChromaVectorDB
from .sqlite import SQLiteVectorDB

__all__ = ["Document", "ItemID", "Metadata", "QueryResults", "Vector", "VectorDB", "VectorDBFactory"]


class VectorDBFactory:
    """Builds a store from its name."""

    PREDEFINED_VECTOR_DB: ClassVar[list[str]] = ["sqlite", "chroma"]

    @staticmethod
    def create_vector_db(db_type: str, **kwargs: Any) -> VectorDB:
        """AutoGen calls its default store "chroma", so that name means ours, unless a Chroma `client` is given."""
        if db_type.lower() not in ("sqlite", "chroma", "chromadb"):
            raise ConfigError(
                f"There is no vector store {db_type!r}. Use 'sqlite', or an object that follows the VectorDB protocol."
            )
        if kwargs.get("client") is not None:
            return ChromaVectorDB(**kwargs)
        kwargs.pop("client", None)
        return SQLiteVectorDB(**kwargs)
