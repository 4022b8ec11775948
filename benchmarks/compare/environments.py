"""Who takes part, and the virtual environment of each."""

from __future__ import annotations

import shutil
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]

# uvicorn is faster with httptools, so everyone has it.
_SERVICE = ("fastapi==0.168.4", "uvicorn==0.58.0", "httptools==0.9.0", "pydantic==2.14.4")
_OPENAI = ("openai[aiohttp]==3.76.1", "httpx2==2.18.2", "aiohttp==3.14.5", *_SERVICE)
REQUIREMENTS = {
    "agentflow": (str(CHECKOUT), "trustme", *_SERVICE),
    "ag2": ("autogen[openai]==0.14.1", "openai==2.54.0", "httpx==0.29.0", "pydantic==2.14.4"),
    "langgraph": (
        "langgraph==1.3.6",
        "langgraph-checkpoint-sqlite==3.1.2",
        "langchain-core==1.9.6",
        "langchain-openai==1.8.11",
        *_OPENAI,
    ),
    "pydantic_ai": ("pydantic-ai-slim[openai]==2.82.0", *_OPENAI),
    "openai_agents": ("openai-agents==0.28.0", *_OPENAI),
    "agent_framework": ("agent-framework-core==1.26.0", "agent-framework-openai==1.18.2", *_OPENAI),
}


@dataclass(frozen=True)
class Entrant:
    name: str
    module: str
    environment: str
    stored: bool = False
    tuned: bool = False

    def with_aiohttp(self) -> Entrant:
        return replace(self, name=f"{self.name}+aiohttp", tuned=True)


OURS = Entrant("agentflow", "ours", "agentflow", stored=True)
IN_QUEUE_ORDER = replace(OURS, name="queue order", module="queue_order")
SOCKETS = Entrant("sockets", "sockets", "agentflow")
AG2 = Entrant("ag2-classic", "ag2", "ag2")
LANGGRAPH = Entrant("langgraph", "lang_graph", "langgraph")
LANGGRAPH_SQLITE = replace(LANGGRAPH, name="langgraph+sqlite", stored=True)
TUNABLE = (
    Entrant("agent-framework", "microsoft", "agent_framework"),
    Entrant("openai-agents", "openai_agents", "openai_agents"),
    Entrant("pydantic-ai", "pydantic_agents", "pydantic_ai"),
    LANGGRAPH,
)
PEERS = (*TUNABLE, LANGGRAPH_SQLITE, AG2)


class Environments:
    """With no `cache`, everything runs in this interpreter."""

    def __init__(self, cache: Path | None) -> None:
        self._cache = cache
        self._ready: dict[str, Path] = {}

    def python(self, name: str) -> Path:
        if self._cache is None:
            return Path(sys.executable)
        if name not in self._ready:
            self._ready[name] = _prepared(self._cache / name, REQUIREMENTS[name])
        return self._ready[name]


def _prepared(folder: Path, requirements: tuple[str, ...]) -> Path:
    """The checkout is installed anew each time. Bytecode is compiled, as pip does."""
    python, uv = folder / "bin" / "python", shutil.which("uv")
    if uv is None:
        create = [sys.executable, "-m", "venv", folder]
        install = [python, "-m", "pip", "install", "--quiet"]
    else:
        create = [uv, "venv", "--quiet", "--python", sys.executable, folder]
        install = [uv, "pip", "install", "--quiet", "--compile-bytecode", "--python", python]
        install += ["--reinstall-package", "agentflow-chats"]
    if not python.exists():
        subprocess.run(create, check=True)
    subprocess.run([*install, *requirements], check=True)
    return python
