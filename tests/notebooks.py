"""Converts tutorial pages to Jupyter notebooks. `python -m tests.notebooks` rewrites the committed ones."""

import json
import re
from pathlib import Path

TUTORIAL_DIRECTORY = Path(__file__).parent.parent / "docs" / "tutorials"
NOTEBOOK_PATHS = [TUTORIAL_DIRECTORY / "csv-to-server.ipynb"]
PYTHON_BLOCK_PATTERN = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def build_notebook(page_path):
    """Return the page in nbformat 4.5: a code cell per Python block, and Markdown cells between them."""
    cells = []
    for index, source in enumerate(PYTHON_BLOCK_PATTERN.split(page_path.read_text(encoding="utf-8"))):
        if not source.strip():
            continue
        cell = {"cell_type": "markdown", "id": f"cell-{index}", "metadata": {}}
        if index % 2:  # re.split returns the captured code at odd indices.
            cell |= {"cell_type": "code", "execution_count": None, "outputs": []}
        cells.append(cell | {"source": source.strip().splitlines(keepends=True)})
    metadata = {
        "kernelspec": {"display_name": "Python 3", "language": "python", "name": "python3"},
        "language_info": {"name": "python"},
    }
    return {"cells": cells, "metadata": metadata, "nbformat": 4, "nbformat_minor": 5}


def write_notebooks():
    for notebook_path in NOTEBOOK_PATHS:
        notebook = build_notebook(notebook_path.with_suffix(".md"))
        notebook_path.write_text(json.dumps(notebook, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")


if __name__ == "__main__":
    write_notebooks()
