"""Helpers for those who write a vector store."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import Any

from ._protocol import QueryResults

__all__ = ["chroma_results_to_query_results", "filter_results_by_distance", "get_logger"]
__path__: list[str] = []  # With it, importing a name that is left out says what to use.


def get_logger(name: str, level: int = logging.INFO) -> logging.Logger:
    """An ordinary logger with this level."""
    logger = logging.getLogger(name)
    logger.setLevel(level)
    return logger


def filter_results_by_distance(results: QueryResults, distance_threshold: float = -1) -> QueryResults:
    """Keep what is nearer than the threshold, if that is positive."""
    if distance_threshold <= 0:
        return results
    return [[hit for hit in hits if hit[1] < distance_threshold] for hits in results]


def chroma_results_to_query_results(data_dict: Mapping[str, Any], special_key: str = "distances") -> QueryResults:
    """Turn columns such as "ids" into documents with an "id", each paired with its value under `special_key`."""
    columns = {
        key.removesuffix("s"): column
        for key, column in data_dict.items()
        if key not in (special_key, "included") and column is not None
    }
    results: list[Any] = []
    for query, distances in enumerate(data_dict[special_key]):
        documents = [{key: column[query][row] for key, column in columns.items()} for row in range(len(distances))]
        results.append(list(zip(documents, distances, strict=True)))
    return results
