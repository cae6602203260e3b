import os
import shlex
from typing import NamedTuple
from unittest import mock

import pytest

from lit_ctr import GDCN, CTRDataModule
from lit_ctr.cli import main
from tests.helpers import make_click_frame, train_model


class CapturedOutput(NamedTuple):
    stdout: str
    stderr: str


@pytest.fixture
def run_cli(capsys):
    """Write the three splits as CSV, and return a function that runs a command and checks its exit code."""
    for seed, (name, row_count) in enumerate({"train": 600, "valid": 200, "test": 200}.items()):
        make_click_frame(row_count, seed).write_csv(f"{name}.csv")

    def run_command(command_line, exit_code=0):
        capsys.readouterr()
        try:
            actual_exit_code = main(shlex.split(command_line))
        except SystemExit as error:  # Raised by --help and --print_config.
            actual_exit_code = error.code
        output = CapturedOutput(*capsys.readouterr())
        assert actual_exit_code == exit_code, output.stderr
        return output

    with mock.patch.dict(os.environ):  # Lightning stores its seed in the environment.
        yield run_command


@pytest.fixture(scope="session")
def trained_model():
    datamodule = CTRDataModule(train=make_click_frame(), label="click", scenario="scenario", batch_size=128)
    return train_model(GDCN(embedding_dim=4, hidden_units=[8], cross_layers=1, lr=0.02), datamodule)


@pytest.fixture
def saved_model(trained_model):
    """Save the trained model to the directory `saved`, and return it."""
    trained_model.save_pretrained("saved")
    return trained_model
