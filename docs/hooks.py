"""A MkDocs hook that makes the README the site's home page."""

import re
from pathlib import Path
from typing import Any

README = Path(__file__).parents[1] / "README.md"
LOCAL_LINK = re.compile(r"(!?)\[([^\]]*)\]\((?!https?:|#)([^)]+)\)")


def _relink(link: re.Match[str]) -> str:
    """The site holds only ``docs/``, so a link to any other file becomes its text."""
    bang, text, target = link.groups()
    return f"{bang}[{text}]({target.removeprefix('docs/')})" if target.startswith("docs/") else text


def relinked(readme: str) -> str:
    return LOCAL_LINK.sub(_relink, readme)


def on_page_read_source(page: Any, **_: Any) -> str | None:
    return relinked(README.read_text("utf-8")) if page.file.src_uri == "index.md" else None
