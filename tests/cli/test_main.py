"""The entry point: help, lazy imports, error messages and text encoding."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest

from lit_ctr.cli import COMMANDS, main
from lit_ctr.cli.tables import group_metrics
from tests.cli.helpers import (
    UNBATCHED_DATA_OPTIONS,
)
from tests.helpers import make_click_frame


@pytest.mark.slow
@pytest.mark.parametrize(
    ("args", "heavy_module"),
    [("--help", "polars"), ("cache list", "torch"), ("zoo list", "torch"), ("push --help", "torch")],
)
def test_lightweight_commands_do_not_import_heavy_modules(args, heavy_module):
    command = [sys.executable, "-X", "importtime", "-m", "lit_ctr", *args.split()]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported_modules = {entry.rpartition("|")[2].strip() for entry in result.stderr.splitlines()}
    assert "lit_ctr.cli" in imported_modules
    assert heavy_module not in imported_modules


@pytest.mark.slow
@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_is_listed_and_has_help(run_cli, command):
    assert command in run_cli("").stdout
    assert f"usage: lit-ctr {command}" in run_cli(f"{command} --help").stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command_line", "exit_code", "message"),
    [
        (f"fit {UNBATCHED_DATA_OPTIONS}", 1, "GDCN"),
        (f"fit --model GDNC {UNBATCHED_DATA_OPTIONS}", 2, "GDNC"),
        (f"fit --model GDCN --model.rl 1 {UNBATCHED_DATA_OPTIONS}", 2, "rl"),
        (f"fit --model GDCN --model.lr -1 {UNBATCHED_DATA_OPTIONS}", 1, "lr must be"),
        (f"fit --model GDCN {UNBATCHED_DATA_OPTIONS} --trainer.accelerator abacus", 1, "abacus"),
        (f"fit --model GDCN {UNBATCHED_DATA_OPTIONS} --data.label clack", 1, "clack"),
        ("fit --model GDCN --data.train absent.csv --data.label click", 1, "absent.csv"),
        (
            f"fit --model GDCN {UNBATCHED_DATA_OPTIONS} --data.batch_size big",
            2,
            "batch_size",
        ),
        (
            f"fit --model GDCN {UNBATCHED_DATA_OPTIONS} --trainer.val_check_interval 999",
            1,
            "val_check_interval",
        ),
        (f"fit --model.lr 0.1 {UNBATCHED_DATA_OPTIONS}", 1, "GDCN"),
        (f"fit --model GDCN --pretr saved {UNBATCHED_DATA_OPTIONS}", 2, "--pretr"),
        ("fit --config absent.yaml", 2, "absent.yaml"),
        ("fit --config saved/model.safetensors", 1, "not UTF-8"),
        ("fit --config train.csv", 2, "Unexpected config"),
        (f"fit --model GDCN {UNBATCHED_DATA_OPTIONS} --output my run", 1, "--output takes one path"),
        (f"fit --model GDCN --model.hidden_units 8 {UNBATCHED_DATA_OPTIONS}", 2, "hidden_units"),
        (
            f"shrink --pretrained saved {UNBATCHED_DATA_OPTIONS} --output saved --trainer.fast_dev_run true",
            1,
            "fast_dev_run",
        ),
        ("backtest --model LR --data.train train.csv --output saved --trainer.fast_dev_run 1", 1, "fast_dev"),
        ("test --data.test test.csv", 1, "--pretrained"),
        ("test --pretrained ./absent --data.test test.csv", 1, "absent"),
        ("test --ckpt_path train.csv --data.test test.csv", 1, "train.csv is not a valid checkpoint"),
        ("predict --pretrained saved --output out.csv", 1, "--input"),
        ("predict --pretrained saved --input test.csv --output test.csv", 1, "also the input"),
        ("compare --models LR", 1, "--data.train"),
        (f"compare --models LR {UNBATCHED_DATA_OPTIONS} --trainer.max_epoch 1", 2, "max_epoch"),
        ("compare --data.test test.csv", 1, "either --models"),
        ("compare --pretrained saved --data.test test.csv", 1, "two or more"),
        ("compare --pretrained saved saved --data.train test.csv", 1, "--data.test"),
        ("compare --pretrained saved saved --data.test test.csv --seeds 2", 1, "--seeds"),
        ("export --pretrained saved", 2, "output"),
        ("export --pretrained saved --output onnx --model absent.Model", 2, "absent.Model"),
        ("export --pretrained saved --output onnx --model pathlib.Path", 2, "not a subclass of CTRModel"),
        ("export --pretrained saved --output onnx --model LR", 1, "GDCN"),
        ("zoo", 2, "verify"),
    ],
)
def test_user_error_prints_one_short_message(run_cli, saved_model, command_line, exit_code, message):
    schema_summary = r"\A(([+|]|Wrote the column settings).*\n)*"
    error = re.sub(schema_summary, "", run_cli(command_line, exit_code).stderr)
    assert error.startswith("error: ")
    assert message in error
    assert len(error.splitlines()) <= 2
    assert len(error) < 500


@pytest.mark.parametrize(("name", "option"), [("GDCN", "cross_layers"), ("SASRec", "temperature")])
def test_model_help_lists_the_options_of_either_task(capsys, name, option):
    with pytest.raises(SystemExit, match="0"):
        main(["fit", "--model.help", name])
    assert f"--model.{option}" in capsys.readouterr().out


def test_model_of_another_task_than_pretrained_is_rejected(run_cli, saved_model):
    error = run_cli("fit --pretrained saved --model SASRec --data.train train.csv", exit_code=1).stderr
    assert "--model is a SASRec" in error


def test_missing_dependency_error_names_the_extra(run_cli, saved_model, monkeypatch):
    for module in [name for name in sys.modules if name.startswith("lit_ctr.analysis.")]:
        if "report" in module:
            monkeypatch.delitem(sys.modules, module)
    monkeypatch.setitem(sys.modules, "jinja2", None)
    assert (
        "[report]"
        in run_cli("report --pretrained saved --input test.csv --output page.html", exit_code=1).stderr
    )


@pytest.mark.slow
def test_special_characters_in_column_scenario_and_model_names_are_printed_literally(run_cli):
    scenarios = {"feed": "(all)", "search": "^a/b.*$\n"}
    for seed, name in enumerate(("train.csv", "test.csv")):
        rows = make_click_frame(400, seed).with_columns(pl.col("scenario").replace(scenarios))
        rows.rename({"device": "^user.geo*$", "slot": "*"}).write_csv(name)
    data = "--data.train train.csv --data.test test.csv --data.label click --data.scenario scenario"
    data += " --trainer.max_epochs 1"
    for command_line in (
        f"fit --model GDCN {data} --output special",
        f"""compare --models '{{"^.*$": LR, "*": FM}}' --seeds 1 {data}""",
        "compare --pretrained special special --data.test test.csv",
    ):
        output = run_cli(command_line).stdout
        assert "^a/b.*$" in output
        assert output.count("(all)") in ((1,) if "--models" in command_line else (2, 4))
    assert "^user.geo*$" in run_cli(f"shrink --pretrained special {data} --output small").stderr
    run_cli("report --pretrained special --input test.csv --output page.html")
    assert "^user.geo*$" in Path("page.html").read_text(encoding="utf-8")


def test_control_characters_in_errors_are_escaped(run_cli):
    error = run_cli("fit --unknown\x1b[2J", exit_code=2).stderr
    assert r"--unknown\x1b[2J" in error


RUN_COMMANDS_SCRIPT = """
import shlex, sys
from lit_ctr.cli import main

for command_line in sys.argv[1:]:
    try:
        assert main(shlex.split(command_line)) == 0, command_line
    except SystemExit as error:
        assert error.code == 0, command_line
"""


@pytest.mark.slow
@pytest.mark.usefixtures("run_cli")
def test_commands_work_in_a_non_utf8_locale():
    rows = make_click_frame().with_columns(pl.col("scenario").replace("feed", "首页"))
    rows.rename({"scenario": "场景"}).write_csv("log.csv")
    config_text = "data: {train: log.csv, label: click, scenario: 场景}\ntrainer: {max_epochs: 1}\n"
    Path("job.yaml").write_text(config_text, encoding="utf-8")
    command_lines = [
        "fit --model.help GDCN",
        "fit --config job.yaml --model LR --output first",
        "fit --config lightning_logs/version_0/config.yaml --output again",
        "test --pretrained again --data.test log.csv",
        "predict --pretrained again --input log.csv --output scores.csv",
        "report --pretrained again --input log.csv --output page.html",
        "compare --config job.yaml --models LR --seeds 1",
        "cache list",
    ]
    locale_variables = {
        "LC_ALL": "C",
        "PYTHONUTF8": "0",
        "PYTHONCOERCECLOCALE": "0",
        "PYTHONIOENCODING": "cp1252",
    }
    command = [sys.executable, "-c", RUN_COMMANDS_SCRIPT, *command_lines]
    result = subprocess.run(command, env=os.environ | locale_variables, capture_output=True, encoding="utf-8")
    assert result.returncode == 0, result.stderr
    assert "λ" in result.stdout
    assert re.search(r"^ *首页 +0\.\d", result.stdout, re.MULTILINE)
    assert "场景" in Path("lightning_logs/version_1/config.yaml").read_text(encoding="utf-8")
    assert "val_auc/search" in pl.read_csv("lightning_logs/version_1/metrics.csv").columns


def test_group_metrics_parses_labels_that_contain_slashes():
    metrics = {"auc": 1, "auc/feed": 2, "auc/a": 1, "auc/a/feed": 2, "auc/a/b": 3, "auc/a/b/feed": 4}
    groups = [(*group_key.values(), row["auc"]) for group_key, row in group_metrics(metrics, ["a", "a/b"])]
    assert groups == [("a", "(all)", 1), ("a/b", "(all)", 3), ("a", "feed", 2), ("a/b", "feed", 4)]


@pytest.mark.slow
def test_demo_auc_is_between_the_frozen_and_bayes_optimal_values(run_cli, monkeypatch):
    memory_maps, rmtree, removed = Path("/proc/self/maps"), shutil.rmtree, []

    def remove_unmapped_entry(directory, **options):
        assert not memory_maps.exists() or str(directory) not in memory_maps.read_text(), (
            "Windows cannot delete a mapped file"
        )
        removed.append(rmtree(directory, **options))

    monkeypatch.setattr(shutil, "rmtree", remove_unmapped_entry)
    monkeypatch.setattr("lit_ctr.data.cache.MIN_CACHED_ROWS", 1)
    output = run_cli("demo --rows 3000").stdout
    assert removed
    online_auc, frozen_auc, optimal_auc = map(
        float, re.search(r"Test AUC (\S+) .* and (\S+) with frozen features;.* is (\S+)\.", output).groups()
    )
    assert max(0.6, frozen_auc) < online_auc < optimal_auc
    assert "synthetic" in output
    assert "true_probability" in output


@pytest.mark.slow
def test_cache_list_shows_entries_and_clear_removes_them(run_cli):
    run_cli(f"fit --model LR {UNBATCHED_DATA_OPTIONS} --trainer.max_epochs 1 --output best")
    assert "train.csv" in run_cli("cache list").stdout
    run_cli("cache clear")
    assert run_cli("cache list").stdout.endswith(": 0\n")
