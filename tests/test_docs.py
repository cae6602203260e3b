"""Runs the examples in the README, the manual and the tutorials, and checks the site's contents."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import lit_ctr
from lit_ctr.cli import main
from lit_ctr.data import synthetic_clicks
from tests.data import benchmark_files
from tests.notebooks import NOTEBOOK_PATHS, TUTORIAL_DIRECTORY, build_notebook

ROOT_DIRECTORY = Path(__file__).parent.parent
DOCS_DIRECTORY = ROOT_DIRECTORY / "docs"
MANUAL_PATHS = [ROOT_DIRECTORY / "README.md", *sorted(DOCS_DIRECTORY.glob("*.md"))]
PAGE_PATHS = sorted([*ROOT_DIRECTORY.glob("*.md"), *DOCS_DIRECTORY.rglob("*.md")])
CODE_BLOCK_PATTERN = re.compile(
    r"^(<!-- not run -->\n+)?```(python|sh)\n(.*?)^```$", re.MULTILINE | re.DOTALL
)
ONNX_USAGE_PATTERN = re.compile(r"\blit-ctr export\b|\bexport\(|\bScorer\(")
ROW_COUNTS = {"train.csv": 600, "valid.csv": 200, "test.csv": 200, "today.csv": 200, "new.csv": 20}


class CodeBlock(NamedTuple):
    language: str
    code: str
    line_offset: int


def get_page_id(page_path):
    return page_path.relative_to(ROOT_DIRECTORY).as_posix()


def extract_code_blocks(page_path):
    """Return the page's Python and shell blocks, except those marked `<!-- not run -->`."""
    text = page_path.read_text(encoding="utf-8")
    return [
        CodeBlock(match[2], match[3], text.count("\n", 0, match.start(3)))
        for match in CODE_BLOCK_PATTERN.finditer(text)
        if not match[1]
    ]


def run_commands(script):
    """Run a shell block. `lit-ctr` runs in this process, to avoid importing torch for every line."""
    for line in script.replace("\\\n", " ").splitlines():
        arguments = shlex.split(line, comments=True)
        if arguments[:1] == ["lit-ctr"]:
            # On the synthetic dataset, sampling noise decides if the promotion gate exits with 0 or 3.
            assert main(arguments[1:]) in ((0, 3) if "--min_gain" in arguments else (0,)), line
        elif arguments:
            subprocess.run(line, shell=True, check=True)


def run_page(page_path):
    """Run the page's code blocks in order, and return their global variables."""
    namespace = {"__name__": "__main__"}
    for block in extract_code_blocks(page_path):
        if block.language == "sh":
            run_commands(block.code)
        else:
            exec(compile("\n" * block.line_offset + block.code, page_path, "exec"), namespace)
    return namespace


def run_notebook(notebook_path):
    """Run the notebook's code cells in order, and return their global variables."""
    namespace = {"__name__": "__main__"}
    for cell in json.loads(notebook_path.read_text(encoding="utf-8"))["cells"]:
        if cell["cell_type"] == "code":
            exec(compile("".join(cell["source"]), f"{notebook_path.name}:{cell['id']}", "exec"), namespace)
    return namespace


def iterate_nav_pages(nav):
    if isinstance(nav, str):
        yield nav
    else:
        for entry in nav.values() if isinstance(nav, dict) else nav:
            yield from iterate_nav_pages(entry)


def create_page_parameter(page_path):
    """Return the test parameter of a page, with `requires_onnxruntime` if its examples use an ONNX export."""
    uses_export = any(ONNX_USAGE_PATTERN.search(block.code) for block in extract_code_blocks(page_path))
    marks = [pytest.mark.requires_onnxruntime] if uses_export else []
    return pytest.param(page_path, id=get_page_id(page_path), marks=marks)


@pytest.mark.slow
@pytest.mark.parametrize(
    "page_path", [create_page_parameter(path) for path in MANUAL_PATHS if extract_code_blocks(path)]
)
def test_manual_examples_run(page_path, hub, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)  # Activates the venv.
    monkeypatch.setattr(sys, "path", sys.path.copy())  # MLflow prepends a loaded model's code.
    for seed, (file_name, row_count) in enumerate(ROW_COUNTS.items()):
        synthetic_clicks(row_count, seed).frame.write_csv(file_name)
    run_page(page_path)


@pytest.mark.parametrize("notebook_path", NOTEBOOK_PATHS, ids=get_page_id)
def test_notebook_matches_its_page(notebook_path):
    expected_notebook = build_notebook(notebook_path.with_suffix(".md"))
    notebook = json.loads(notebook_path.read_text(encoding="utf-8"))
    assert notebook == expected_notebook, "Edit the page, then run `python -m tests.notebooks`."


@pytest.mark.slow
@pytest.mark.requires_onnxruntime
def test_csv_to_server_tutorial_serves_online_features():
    """Run the notebook, whose code cells are the page's code blocks."""
    variables = run_notebook(TUTORIAL_DIRECTORY / "csv-to-server.ipynb")

    assert variables["metrics"]["test_auc"] > variables["metrics"]["test_auc_unfed"] > 0.5
    model, request_rows = variables["model"], variables["request_rows"]
    assert not set(request_rows["item_id"]) & set(variables["train_rows"]["item_id"])
    frozen_probabilities = np.sort(model.predict(request_rows))[::-1][:3]
    model.observe(variables["test_rows"].head(-len(request_rows)))
    online_probabilities = np.sort(model.predict(request_rows))[::-1][:3]
    assert online_probabilities != pytest.approx(frozen_probabilities, abs=1e-3)
    for name, expected in {"frozen": frozen_probabilities, "online": online_probabilities}.items():
        served_probabilities = [candidate["probability"] for candidate in variables[f"{name}_ranking"]]
        assert served_probabilities == pytest.approx(expected, abs=1e-5), name


@pytest.mark.slow
def test_reproduce_a_paper_tutorial_runs_on_synthetic_libfm_files():
    shutil.copytree(ROOT_DIRECTORY / "configs", "configs")
    Path("data/frappe").mkdir(parents=True)
    benchmark_files.write_frappe("data/frappe")

    variables = run_page(TUTORIAL_DIRECTORY / "reproduce-a-paper.md")

    hyperparameters = lit_ctr.from_pretrained("runs/gdcn-frappe").hyperparameters
    assert {name: hyperparameters[name] for name in variables["model_options"]} == variables["model_options"]
    assert set(variables["results"]["model"]) == {"DCNv2", "GDCN"}


@pytest.mark.slow
def test_write_a_model_tutorial_round_trips_the_model():
    variables = run_page(TUTORIAL_DIRECTORY / "write-a-model.md")

    loaded_model, rows = lit_ctr.from_pretrained("runs/pooled"), variables["rows"]
    assert type(loaded_model) is variables["Pooled"]
    np.testing.assert_array_equal(loaded_model.predict(rows), variables["model"].predict(rows))
    assert set(variables["results"]["model"]) == {"FM", "Pooled"}


@pytest.mark.parametrize("page_path", PAGE_PATHS, ids=get_page_id)
def test_link_targets_exist(page_path):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page_path.read_text(encoding="utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!\w+:)([^)#\s]+)", prose)
    assert [target for target in targets if not (page_path.parent / target).exists()] == []


def test_nav_lists_every_page_once():
    nav = tomllib.loads((ROOT_DIRECTORY / "zensical.toml").read_text(encoding="utf-8"))["project"]["nav"]
    expected_pages = [path.relative_to(DOCS_DIRECTORY).as_posix() for path in DOCS_DIRECTORY.rglob("*.md")]
    assert sorted(iterate_nav_pages(nav)) == sorted(expected_pages)


def test_api_reference_lists_every_top_level_name():
    reference = "".join(path.read_text(encoding="utf-8") for path in DOCS_DIRECTORY.glob("reference/*.md"))
    documented_names = set(re.findall(r"^::: lit_ctr\.(\w+)$", reference, re.MULTILINE))
    assert documented_names == set(lit_ctr.__all__)


def test_architecture_page_matches_the_source_tree():
    text = (DOCS_DIRECTORY / "architecture.md").read_text(encoding="utf-8")
    source_paths = set(re.findall(r"`([\w/]+(?:\.py|/))`", text)) - {"lit_ctr/"}
    assert sorted(path for path in source_paths if not (ROOT_DIRECTORY / "lit_ctr" / path).exists()) == []

    pyproject = tomllib.loads((ROOT_DIRECTORY / "pyproject.toml").read_text(encoding="utf-8"))
    layers = pyproject["tool"]["importlinter"]["contracts"][0]["layers"]
    expected_names = [name for layer in reversed(layers) for name in layer.split(" | ") if name != "__main__"]
    package_table = text.partition("## Packages")[2].partition("\n## ")[0]
    first_column = " ".join(re.findall(r"^\| (`.*?) \|", package_table, re.MULTILINE))
    assert re.findall(r"`(\w+)", first_column) == expected_names
