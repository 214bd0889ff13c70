"""MkDocs hooks that bring the files outside docs/ into the site, so that a link works there and in the repository."""

import re
from pathlib import Path
from typing import Any

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]
PAGES = {"README.md": "index.md", "CONTRIBUTING.md": "contributing.md"}
LINKED_FILES = ("examples/*.py", "notebooks/*.ipynb", "scripts/*.sbatch", "tests/promises/surface.txt")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Adds the pages at the top of the repository, and the files that pages link to."""
    for name, in_site in PAGES.items():
        files.append(File.generated(config, in_site, abs_src_path=str(ROOT / name)))
    for pattern in LINKED_FILES:
        for path in ROOT.glob(pattern):
            files.append(File.generated(config, path.relative_to(ROOT).as_posix(), abs_src_path=str(path)))
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    """Points links to where `on_files` has put things, which is beside the pages of docs/."""
    markdown = re.sub(r"\]\((?:\.\./|docs/)", "](", markdown)
    for name, in_site in PAGES.items():
        markdown = markdown.replace(f"]({name}", f"]({in_site}")
    return markdown
