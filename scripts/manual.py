"""Build the manual as a site in build/manual/site. With `serve`, show it in a browser.

The site has the README, the changelog, the pages under docs/, the examples, and a reference made from the docstrings.
"""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BUILD = ROOT / "build" / "manual"
PAGES = BUILD / "docs"
# A row of the table in docs/reference.md. A name that ends in `.*` brings its submodules along.
MODULE_ROW = re.compile(r"^\| `(agentflow[\w.]*?)(\.\*)?` \|", re.MULTILINE)
# A row of the README's table of pages: a section's name in bold, or a link.
PAGE_ROW = re.compile(r"^\| (?:\*\*(.+)\*\*|\[(.+?)\]\((.+?)\))", re.MULTILINE)

REFERENCE_OPTIONS = {
    "filters": ["!^_"],
    "heading_level": 1,
    "inherited_members": True,
    "merge_init_into_class": True,
    "separate_signature": True,
    "show_bases": False,
    "show_if_no_docstring": True,
    "show_root_heading": True,
    "show_signature_annotations": True,
    "show_source": False,
}


def copy_pages():
    shutil.rmtree(PAGES, ignore_errors=True)
    shutil.copytree(ROOT / "docs", PAGES)
    shutil.copytree(ROOT / "examples", PAGES / "examples", ignore=shutil.ignore_patterns(".*", "__pycache__"))
    shutil.copy(ROOT / "README.md", PAGES / "index.md")
    shutil.copy(ROOT / "CHANGELOG.md", PAGES)
    for page in PAGES.glob("*.md"):
        page.write_text(page.read_text().replace("](docs/", "](").replace("](../examples/", "](examples/"))


def write_reference():
    """Write a page for each module, and return their entries for the navigation."""
    index = PAGES / "reference.md"
    entries = [index.name]
    for module, submodules in MODULE_ROW.findall(index.read_text()):
        page = PAGES / f"{module}.md"
        page.write_text(f"::: {module}\n    options:\n      show_submodules: {bool(submodules)}\n")
        entries.append({module.removeprefix("agentflow.").removeprefix("agentchat."): page.name})
    index.write_text(MODULE_ROW.sub(r"| [`\1\2`](\1.md) |", index.read_text()))
    return entries


def navigation(reference):
    sections = [{"Home": "index.md"}]
    for section, title, page in PAGE_ROW.findall((PAGES / "index.md").read_text()):
        if section:
            pages = []
            sections.append({section: pages})
        elif page == "reference.md":
            pages.append({title: reference})
        else:
            pages.append({title: page})
    return sections


if __name__ == "__main__":
    copy_pages()
    config = {
        "site_name": "agentflow",
        "nav": navigation(write_reference()),
        "theme": {"font": False, "features": ["content.code.copy", "navigation.sections", "navigation.footer"]},
        "plugins": [{"mkdocstrings": {"handlers": {"python": {"paths": [str(ROOT)], "options": REFERENCE_OPTIONS}}}}],
    }
    (BUILD / "mkdocs.yml").write_text(json.dumps(config))  # JSON is valid YAML.
    arguments = sys.argv[1:] or ["build", "--strict", "--clean"]
    sys.exit(subprocess.run([sys.executable, "-m", "zensical", *arguments], cwd=BUILD).returncode)
