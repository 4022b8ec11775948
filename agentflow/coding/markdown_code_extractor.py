"""The Markdown extractor, at AutoGen's import path."""

from .._services.executors.base import MarkdownCodeExtractor

__all__ = ["MarkdownCodeExtractor"]
