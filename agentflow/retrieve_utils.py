"""Finding documents, reading them and splitting them into chunks, at AutoGen's import path."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from agentflow import ConfigError
from agentflow.agentchat.contrib._support import digest, download, require
from agentflow.agentchat.contrib.vectordb.base import Document, VectorDB, VectorDBFactory
from agentflow.agentchat.contrib.vectordb.embeddings import DEFAULT_MODEL, SentenceEmbedding
from agentflow.token_count_utils import count_token

from .agentchat.contrib.vectordb._protocol import EmbeddingFunction

__all__ = [
    "TEXT_FORMATS",
    "VALID_CHUNK_MODES",
    "create_vector_db_from_dir",
    "extract_text_from_pdf",
    "get_file_from_url",
    "get_files_from_dir",
    "is_url",
    "parse_html_to_markdown",
    "query_vector_db",
    "split_files_to_chunks",
    "split_text_to_chunks",
]

TEXT_FORMATS = [
    *("txt", "json", "csv", "tsv", "md", "mdx", "html", "htm", "rtf", "rst"),
    *("jsonl", "log", "xml", "yaml", "yml", "pdf"),
]
VALID_CHUNK_MODES = frozenset({"one_line", "multi_lines"})

_Path = str | os.PathLike[str]
_File = str | tuple[str, str]
"""A path, or the path of a download with its URL."""
_Splitter = Callable[[str], list[str]]


def split_text_to_chunks(
    text: str,
    max_tokens: int = 4000,
    chunk_mode: str = "multi_lines",
    must_break_at_empty_line: bool = True,
    overlap: int = 0,
) -> list[str]:
    """Chunks of at most `max_tokens` that hold all of the text. Each repeats up to `overlap` lines of the last.

    They break between paragraphs where they can, or else between lines, or else inside a line.
    """
    if chunk_mode not in VALID_CHUNK_MODES:
        raise ConfigError(f"`chunk_mode` is 'one_line' or 'multi_lines', not {chunk_mode!r}.")
    if max_tokens < 1:
        raise ConfigError(f"A chunk holds at least 1 token, not {max_tokens}.")
    if chunk_mode == "one_line":
        chunks = [piece for line in text.split("\n") for piece in _fitting(line, max_tokens)]
    else:
        units = re.split(r"(?<=\n\n)" if must_break_at_empty_line else r"(?<=\n)", text)
        chunks = list(_packed((piece for unit in units for piece in _fitting(unit, max_tokens)), max_tokens, overlap))
    return [chunk.strip("\n") for chunk in chunks if chunk.strip()]


def _fitting(text: str, max_tokens: int) -> Iterator[str]:
    """Halve the text at a line break or a space until each piece fits."""
    if len(text) < 2 or count_token(text) <= max_tokens:
        yield text
        return
    middle = len(text) // 2
    earliest = middle // 2
    cut = text.rfind("\n", earliest, middle) + 1 or text.rfind(" ", earliest, middle) + 1 or middle
    yield from _fitting(text[:cut], max_tokens)
    yield from _fitting(text[cut:], max_tokens)


def _packed(pieces: Iterable[str], max_tokens: int, overlap: int) -> Iterator[str]:
    chunk, size = "", 0
    for piece in pieces:
        tokens = count_token(piece)
        if size + tokens > max_tokens:
            yield chunk
            repeated = "".join(chunk.splitlines(keepends=True)[-overlap:]) if overlap > 0 else ""
            chunk = repeated if count_token(repeated) + tokens <= max_tokens else ""
            size = count_token(chunk)
        chunk += piece
        size += tokens
    yield chunk


def extract_text_from_pdf(file: _Path) -> str:
    """The text of its pages."""
    return "\n\n".join(page.extract_text() for page in require("pypdf", "retrieval").PdfReader(file).pages)


def parse_html_to_markdown(html: str, url: str | None = None) -> str:
    """The page as Markdown, without its scripts and styles."""
    return str(require("markdownify", "retrieval").markdownify(html, heading_style="ATX")).strip()


def split_files_to_chunks(
    files: Sequence[_File],
    max_tokens: int = 4000,
    chunk_mode: str = "multi_lines",
    must_break_at_empty_line: bool = True,
    custom_text_split_function: _Splitter | None = None,
) -> tuple[list[str], list[dict[str, str]]]:
    """The chunks of all the files, and for each chunk `{"source": path or URL}`."""
    chunks: list[str] = []
    sources: list[dict[str, str]] = []
    for file in files:
        path, source = file if isinstance(file, tuple) else (file, os.fspath(file))
        text = _text_in(Path(path))
        if not text.strip():
            continue
        if custom_text_split_function is None:
            pieces = split_text_to_chunks(text, max_tokens, chunk_mode, must_break_at_empty_line)
        else:
            pieces = custom_text_split_function(text)
        chunks += pieces
        sources += [{"source": source} for _ in pieces]
    return chunks, sources


def _text_in(path: Path) -> str:
    if path.suffix.lower() == ".pdf":
        return extract_text_from_pdf(path)
    data = path.read_bytes()
    is_utf16 = data.startswith((b"\xff\xfe", b"\xfe\xff"))
    text = data.decode("utf-16" if is_utf16 else "utf-8-sig", errors="replace").replace("\r\n", "\n")
    if data.startswith(b"PK\x03\x04") or "\0" in text[:1000]:
        raise ConfigError(f"{path} is neither text nor a PDF. Convert it first.")
    return parse_html_to_markdown(text) if path.suffix.lower() in (".html", ".htm") else text


def get_files_from_dir(
    dir_path: _Path | Sequence[_Path], types: Sequence[str] = TEXT_FORMATS, recursive: bool = True
) -> list[_File]:
    """The files that these folders, files and URLs stand for. `types` applies inside folders. URLs are downloaded.

    Hidden files, and links that lead out of a folder, are skipped.
    """
    if not types:
        raise ConfigError("`types` names no file type.")
    suffixes = {f".{kind.lower().lstrip('.')}" for kind in types}
    files: list[_File] = []
    places: Sequence[_Path] = [dir_path] if isinstance(dir_path, str | os.PathLike) else dir_path
    for place in places:
        given = os.fspath(place)
        if is_url(given):
            files.append(get_file_from_url(given))
        elif os.path.isfile(given):
            files.append(given)
        elif os.path.isdir(given):
            found = sorted(Path(given).glob("**/*" if recursive else "*"))
            files += [str(path) for path in found if path.suffix.lower() in suffixes and _belongs(path, Path(given))]
        else:
            raise ConfigError(f"There is no file or folder {given!r}.")
    return files


def _belongs(path: Path, folder: Path) -> bool:
    is_hidden = any(part.startswith(".") for part in path.relative_to(folder).parts)
    return not is_hidden and path.is_file() and path.resolve().is_relative_to(folder.resolve())


def get_file_from_url(url: str, save_path: str | None = None) -> tuple[str, str]:
    """Download to the file or folder `save_path`, and return the file's path with the URL. A page becomes Markdown."""
    data, kind, encoding = download(url)
    suffix = ".pdf" if data.startswith(b"%PDF") else ".md"
    if kind.startswith("text/"):
        text = data.decode(encoding, errors="replace")
        data = (parse_html_to_markdown(text, url) if kind.startswith("text/html") else text).encode()
    path = Path(save_path or "tmp/downloads")
    if save_path is None or path.is_dir():
        path /= digest(url) + suffix
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{os.urandom(8).hex()}")
    draft.write_bytes(data)
    draft.replace(path)  # Another chat may be reading the last download.
    return str(path), url


def is_url(string: str) -> bool:
    """Whether it has a scheme and a host."""
    try:
        parts = urlsplit(string)
    except ValueError:
        return False
    return bool(parts.scheme and parts.netloc)


def create_vector_db_from_dir(
    dir_path: _Path | Sequence[_Path],
    max_tokens: int = 4000,
    client: Any = None,
    db_path: str = "tmp/chromadb.db",
    collection_name: str = "all-my-documents",
    get_or_create: bool = False,
    chunk_mode: str = "multi_lines",
    must_break_at_empty_line: bool = True,
    embedding_model: str = DEFAULT_MODEL,
    embedding_function: EmbeddingFunction | None = None,
    custom_text_split_function: _Splitter | None = None,
    custom_text_types: Sequence[str] = TEXT_FORMATS,
    recursive: bool = True,
    extra_docs: bool = False,
) -> Any:
    """Add the documents to a collection, and return the `client` to query. No earlier document is ever replaced."""
    files = get_files_from_dir(dir_path, custom_text_types, recursive)
    chunked = split_files_to_chunks(files, max_tokens, chunk_mode, must_break_at_empty_line, custom_text_split_function)
    db = _store(client, db_path, embedding_function or SentenceEmbedding(embedding_model))
    db.create_collection(collection_name, get_or_create=get_or_create or extra_docs)
    db.insert_docs(as_documents(*chunked), collection_name, upsert=True)
    return db if client is None else client


def query_vector_db(
    query_texts: list[str],
    n_results: int = 10,
    client: Any = None,
    db_path: str = "tmp/chromadb.db",
    collection_name: str = "all-my-documents",
    search_string: str = "",
    embedding_model: str = DEFAULT_MODEL,
    embedding_function: EmbeddingFunction | None = None,
) -> dict[str, list[list[Any]]]:
    """The "ids", "documents", "metadatas" and "distances" that are nearest to each query."""
    db = _store(client, db_path, embedding_function or SentenceEmbedding(embedding_model))
    filters = {"where_document": {"$contains": search_string}} if search_string else {}
    results = db.retrieve_docs(query_texts, collection_name, n_results, -1, **filters)
    return {
        "ids": [[doc["id"] for doc, _ in hits] for hits in results],
        "documents": [[doc["content"] for doc, _ in hits] for hits in results],
        "metadatas": [[doc.get("metadata") for doc, _ in hits] for hits in results],
        "distances": [[distance for _, distance in hits] for hits in results],
    }


def as_documents(chunks: list[str], sources: list[dict[str, str]]) -> list[Document]:
    """An id follows from the text and its source, so that indexing twice adds nothing."""
    by_id = {digest(source, chunk): (chunk, source) for chunk, source in zip(chunks, sources, strict=True)}
    return [{"id": id, "content": chunk, "metadata": source} for id, (chunk, source) in by_id.items()]


def _store(client: Any, path: str, embedding_function: EmbeddingFunction) -> VectorDB:
    if isinstance(client, VectorDB):
        return client
    return VectorDBFactory.create_vector_db("chroma", client=client, path=path, embedding_function=embedding_function)
