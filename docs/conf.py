"""Sphinx's settings. The site's root is the repository's, so links work the same in both."""

import re
import shutil
from pathlib import Path

project = html_title = "beam-jobs"
root_doc = "README"
include_patterns = ["*.md", "docs/**"]
extensions = ["myst_parser"]
html_theme = "furo"
html_show_copyright = False
smartquotes = False  # docstrings quote values
myst_heading_anchors = 3


def add_navigation(_, name, source):
    """Makes the sidebar from the README's tables, each headed by the kind of page that it lists."""
    if name == "README.zh":  # which only the first page links to
        source[0] = f"---\norphan: true\n---\n{source[0]}"
    if name != root_doc:
        return
    manual = source[0].partition("\n## Manual\n")[2]
    for caption, rows in re.findall(r"^\| (\w+) \|.*\n((?:\|.*\n)+)", manual, re.MULTILINE):
        pages = re.findall(r"^\| \[(.+?)\]\((.+?)\.md\)", rows, re.MULTILINE)
        entries = "".join(f"{title} <{page}>\n" for title, page in pages)
        source[0] += f"\n```{{toctree}}\n:hidden:\n:caption: {caption}\n\n{entries}```\n"


def add_index(app, error):
    """Gives the first page the name that a web server looks for."""
    if not error:
        shutil.copy(Path(app.outdir, f"{root_doc}.html"), Path(app.outdir, "index.html"))


def setup(app):
    """Sphinx calls this."""
    app.connect("source-read", add_navigation)
    app.connect("build-finished", add_index)
