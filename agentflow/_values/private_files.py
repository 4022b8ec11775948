"""Creating files and folders that only their owner can read, since they hold what people and models have said."""

from __future__ import annotations

import os
from pathlib import Path

from .errors import StoreError

DEFAULT_STORE = os.path.join(".agentflow", "runs.db")
"""Where the command line and a `Runtime` keep runs when nobody names a store."""


def opener(path: str | os.PathLike[str], flags: int) -> int:
    """Pass this to `open`. A file that exists keeps its mode."""
    return os.open(path, flags, 0o600)


def make_folder(folder: Path) -> Path:
    """Make the folder and its missing parents, which `mkdir(parents=True)` would leave open to everyone."""
    if not folder.parent.exists():
        make_folder(folder.parent)
    folder.mkdir(mode=0o700, exist_ok=True)
    return folder


def make_default_folder(store_path: str) -> None:
    folder = Path(store_path).parent
    try:
        if not folder.is_dir():
            folder.mkdir(mode=0o700, exist_ok=True)
            (folder / ".gitignore").write_text("*\n")  # Transcripts should not be committed.
    except OSError as error:
        raise StoreError(
            f"The folder {folder} cannot be made: {error.strerror}. Name a store with AGENTFLOW_STORE."
        ) from None
