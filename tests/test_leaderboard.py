"""Tests the leaderboard command on synthetic files, and the committed recipes, results and page."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import yaml

import lit_ctr
from benchmarks.leaderboard import page
from benchmarks.leaderboard.__main__ import main
from benchmarks.leaderboard.entries import CONFIG_DIRECTORY, load_entries
from benchmarks.leaderboard.results import RESULTS_PATH, read_current_results, read_results, store_result
from lit_ctr.cli import main as run_cli
from lit_ctr.metrics import functional

RECIPES = {
    "data": {"label": "click", "categorical": ["user", "item"], "batch_size": 64},
    "trainer": {"precision": "32-true", "max_epochs": 2},
    "recipes": {
        "common": {
            "model": {"embedding_dim": 4},
            "data": {"click_stats": False},
            "models": {"LR": {"model": {"embedding_dim": 0}}, "FM": {}},
        }
    },
}
EMPTY_PAGE = f"Before.\n\n{page.START_MARKER}\n{page.END_MARKER}\n\nAfter.\n"


@pytest.fixture
def run_leaderboard():
    """Write a synthetic `frappe_x1`, its recipes and a page, and return a function that runs the command."""
    generator = np.random.default_rng(0)
    Path("tasks/frappe_x1").mkdir(parents=True)
    for split in ("train", "valid", "test"):
        users, items = generator.integers(8, size=(2, 200))
        clicks = (generator.random(200) < (items + 1) / 9).astype(int)
        pl.DataFrame({"click": clicks, "user": users, "item": items}).write_csv(
            f"tasks/frappe_x1/{split}.csv"
        )
    Path("recipes").mkdir()
    write_recipes(RECIPES)
    Path("page.md").write_text(EMPTY_PAGE)
    paths = ["--recipe_directory", "recipes", "--results", "results.csv", "--page", "page.md"]
    return lambda arguments: main([*arguments.split(), *paths])


def write_recipes(recipes):
    Path("recipes/frappe_x1.yaml").write_text(yaml.safe_dump(recipes, sort_keys=False))


def read_results_by_model():
    return {result.model: result for result in read_results(Path("results.csv"))}


@pytest.mark.slow
def test_result_matches_the_saved_model_and_a_fit_of_the_saved_config(run_leaderboard):
    assert run_leaderboard("tasks --models FM") == 0

    (result,) = read_results_by_model().values()
    rows, run_directory = pl.read_csv("tasks/frappe_x1/test.csv"), "runs/leaderboard/frappe_x1/common/FM"
    probabilities = lit_ctr.from_pretrained(f"{run_directory}/model").predict(rows)
    expected_auc = functional.compute_auc(functional.Predictions(probabilities, rows["click"].to_numpy()))[0]
    assert result.test_auc == pytest.approx(expected_auc, abs=1e-4)
    assert (result.epochs, result.stop_reason, result.clock) == (2, "max_epochs", "cpu")
    assert run_cli(["fit", "--config", f"{run_directory}/fit.yaml", "--output", "runs/repeated"]) == 0
    np.testing.assert_array_equal(lit_ctr.from_pretrained("runs/repeated").predict(rows), probabilities)

    text = Path("page.md").read_text(encoding="utf-8")
    assert f"| FM | {expected_auc:.4f} | [0.9671](" in text
    assert "| LR | not run | [0.9356](" in text
    assert result.hardware in text
    assert (text.split()[0], text.split()[-1]) == ("Before.", "After.")


@pytest.mark.slow
def test_command_resumes_and_refits_only_changed_recipes(run_leaderboard):
    assert run_leaderboard("tasks --models LR") == 0
    stored_result = replace(read_results_by_model()["LR"], seconds=1234.0)
    store_result(Path("results.csv"), stored_result)

    assert run_leaderboard("tasks") == 0
    assert read_results_by_model().keys() == {"LR", "FM"}
    assert read_results_by_model()["LR"] == stored_result

    write_recipes(RECIPES | {"trainer": {"max_epochs": 1}})
    assert run_leaderboard("") == 0
    assert Path("page.md").read_text(encoding="utf-8").count("not run") == 2
    assert run_leaderboard("tasks --models LR") == 0
    assert {model: result.epochs for model, result in read_results_by_model().items()} == {"LR": 1, "FM": 2}


@pytest.mark.slow
def test_failed_entry_does_not_cancel_later_entries(run_leaderboard, capsys):
    write_recipes(RECIPES | {"recipes": {"common": {"models": {"FM": {"model": {"lr": -1}}, "LR": {}}}}})

    assert run_leaderboard("tasks --max_time 00:00:00:00") == 1

    assert "These entries failed: frappe_x1/common/FM\n" in capsys.readouterr().err
    assert {model: result.stop_reason for model, result in read_results_by_model().items()} == {
        "LR": "max_time"
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("tasks --models Lr", "--models has ['Lr'], but the choices are ['FM', 'LR']"),
        ("tasks --jobs 0", "--jobs is 0"),
        ("missing", "has neither train.parquet nor train.csv"),
    ],
)
def test_invalid_arguments_are_rejected_before_any_fit(run_leaderboard, capsys, arguments, message):
    with pytest.raises(SystemExit):
        run_leaderboard(arguments)
    assert message in capsys.readouterr().err
    assert not Path("runs").exists()


@pytest.mark.parametrize(("dataset", "name"), [("frappe_x1", "gdcn-frappe"), ("mltag_x1", "gdcn-ml-tag")])
def test_paper_recipe_keeps_the_paper_config(dataset, name):
    config = yaml.safe_load((CONFIG_DIRECTORY / "paper" / f"{name}.yaml").read_text(encoding="utf-8"))
    (options,) = (entry.options for entry in load_entries() if entry.name == f"{dataset}/paper/GDCN")
    assert options["model"] == config["model"]["init_args"]
    assert options["trainer"] == config["trainer"]
    assert options["data"].items() >= {"min_count": 1, "batch_size": 4096, "click_stats": False}.items()


def test_every_stored_result_matches_its_current_recipe():
    entries = load_entries()
    stored_hashes = {result.name: result.options_hash for result in read_results(RESULTS_PATH)}
    assert stored_hashes.items() <= {entry.name: entry.options_hash for entry in entries}.items()


def test_page_matches_the_results_file():
    entries, text = load_entries(), page.PAGE_PATH.read_text(encoding="utf-8")
    table = page.render_table(entries, read_current_results(RESULTS_PATH, entries))
    assert text == page.replace_table(text, table), "Run `python -m benchmarks.leaderboard`."


def test_leaderboard_covers_every_model_and_published_score():
    names = {entry.name for entry in load_entries()}
    for dataset in ("frappe_x1", "mltag_x1"):
        assert {f"{dataset}/common/{model}" for model in lit_ctr.list_models()} <= names
    assert {f"amazon_electronics_x1/contrastive/{model}" for model in ("DIN", "DIEN", "BST", "HSTU")} <= names
    assert page.read_published_scores().keys() <= {(entry.dataset, entry.model) for entry in load_entries()}
