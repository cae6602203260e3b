import os
from pathlib import Path
from unittest import mock

import pytest
import yaml

from lit_ctr import from_pretrained
from lit_ctr.cli import main
from tests.data import benchmark_files

CONFIGS = sorted((Path(__file__).parents[2] / "configs" / "paper").glob("*.yaml"))


@pytest.mark.slow
@pytest.mark.parametrize("config", CONFIGS, ids=lambda path: path.stem)
def test_paper_config_trains_one_step_with_library_extensions_disabled(config):
    dataset_name = config.stem.partition("-")[2].replace("-", "_")
    getattr(benchmark_files, f"write_{dataset_name}")("raw")
    with mock.patch.dict(os.environ):  # Lightning stores its seed in the environment.
        arguments = ["--config", str(config), "--data.folder", "raw", "--trainer.max_steps", "1"]
        assert main(["fit", *arguments, "--output", "model"]) == 0
    model = from_pretrained("./model")
    assert model.record["training"]["steps"] == 1
    options = model.hyperparameters
    assert options.items() >= yaml.safe_load(config.read_text())["model"]["init_args"].items()
    assert (options["optimizer"], options["averaging"], options["calibrate"]) == ("dense", 0, False)
    assert options["embedding_lr"] == options["lr"]
    assert not model.encoder.settings.click_stats
    assert model.encoder.schema.dense_count == 0 or "price" in model.encoder.input_columns
