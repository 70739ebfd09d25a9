"""`make docs`: one site from the README, these pages, the docstrings and the notebooks with their stored outputs."""

import json
import re
from pathlib import Path

from sphinx.application import Sphinx

project, root_doc, html_theme, html_title = "dial-nb", "README", "furo", "dial-nb"
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
include_patterns = ["*.md", "data/README.md", "docs/*.md", "nbs/**.ipynb"]
html_show_copyright = False
myst_enable_extensions, myst_heading_anchors = ["dollarmath"], 3
nb_execution_mode, nb_render_markdown_format = "off", "gfm"
autodoc_default_options = {"members": True, "inherited-members": "tuple, BaseException", "member-order": "bysource"}
autodoc_typehints, default_role, napoleon_use_ivar = "none", "literal", True

LAYERS = [
    *("core", "runtime", "features", "storage", "inference", "logs", "stats", "gate"),
    *("envs", "llm", "rollout", "methods", "report", "study", "paper", "cli"),
]
MANUAL = dict.fromkeys(re.findall(r"\]\((docs/[\w-]+)\.md\) \|", Path("../README.md").read_text(encoding="utf-8")))
SECTIONS = {
    "Tutorials": ["nbs/tutorials/*"],
    "Analyses": ["nbs/analyses/*"],
    "Manual": [*MANUAL, "data/README", "CHANGELOG"],
    "Source": ["nbs/*"],
    **{f"Source: {layer}": [f"nbs/{layer}/**"] for layer in LAYERS},
}


def build_toctrees() -> str:
    return "".join(
        f"\n```{{toctree}}\n:caption: '{caption}'\n:hidden:\n:glob:\n:titlesonly:\n\n" + "\n".join(pages) + "\n```\n"
        for caption, pages in SECTIONS.items()
    )


def strip_directives(text: str) -> str:
    "Remove nbdev's directives and hidden cells from the notebook JSON `text`."
    notebook = json.loads(text)
    cells = [cell | {"source": "".join(cell["source"])} for cell in notebook["cells"]]
    visible_cells = [cell for cell in cells if not re.search(r"(?m)^#\| (hide|default_exp)", cell["source"])]
    notebook["cells"] = [cell | {"source": re.sub(r"(?m)^#\|.*\n", "", cell["source"])} for cell in visible_cells]
    notebook["metadata"]["language_info"] = {"name": "python", "pygments_lexer": "ipython3"}
    return json.dumps(notebook)


def preprocess_source(app: Sphinx, name: str, source: list[str]) -> None:
    if name == root_doc:
        source[0] += build_toctrees()
    elif name.startswith("nbs/"):
        source[0] = strip_directives(source[0])


def setup(app: Sphinx) -> None:
    app.connect("source-read", preprocess_source)
