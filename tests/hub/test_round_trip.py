"""Save and reload trained models through directories, checkpoints and the Hub."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from lit_ctr import GDCN, CTRDataModule, CTRModel, SATrans, from_pretrained
from lit_ctr.errors import ModelFolderError, SettingsError
from lit_ctr.training import registry
from tests.helpers import make_click_frame, make_trainer, train_model

PREDICT_SCRIPT = """
import json, sys, lit_ctr
print(json.dumps([lit_ctr.from_pretrained(name).predict("new.csv").tolist() for name in sys.argv[1:]]))
"""


@pytest.fixture(scope="module")
def model():
    return train_model(GDCN(embedding_dim=4, hidden_units=[8]))


@pytest.mark.slow
def test_moved_and_pushed_models_predict_the_same_in_a_new_process(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("LIT_CTR_CACHE", str(tmp_path / "data/cache"))
    Path("data").mkdir()
    make_click_frame().write_csv("data/train.csv")
    make_click_frame(3, seed=1).drop("click").write_csv("new.csv")
    data = CTRDataModule(train=tmp_path / "data/train.csv", label="click", scenario="scenario")
    model, trainer = SATrans(embedding_dim=8, layers=1, heads=2), make_trainer()
    trainer.fit(model, data)
    trainer.save_checkpoint("last.ckpt")
    model.save_pretrained("first")
    model.push_to_hub("me/ranker")
    shutil.rmtree("data")
    Path("first").rename("moved")

    process = subprocess.run(
        [sys.executable, "-c", PREDICT_SCRIPT, "moved", "me/ranker"], stdout=subprocess.PIPE, check=True
    )
    np.testing.assert_allclose(json.loads(process.stdout), [model.predict("new.csv")] * 2, atol=1e-6, rtol=0)
    assert "state_dict" in torch.load("last.ckpt", weights_only=True)
    for path in Path("moved").rglob("*.*"):
        assert path.suffix in (".json", ".md", ".parquet", ".safetensors")
        assert str(tmp_path).encode() not in path.read_bytes()


@pytest.mark.slow
def test_card_usage_example_runs(hub, model, capsys):
    model.push_to_hub("me/ranker", subfolder="small")
    text = hub.repositories["me/ranker"].get_files()["small/README.md"].decode()
    exec(re.search(r"```python\n(.*?)```", text, re.DOTALL)[1], {})
    assert 0 < float(capsys.readouterr().out.splitlines()[-1].strip("[]")) < 1


@pytest.mark.parametrize(
    "changes",
    [{"architecture": "os.system"}, {"architecture": "DNN"}, {"hyperparameters": {"cross_layers": 1}}],
)
def test_weights_that_mismatch_the_config_raise(model, changes):
    model.save_pretrained("model")
    path = Path("model/config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(ModelFolderError):
        from_pretrained("model")


def test_from_pretrained_of_another_class_raises(model):
    model.save_pretrained("model")
    assert type(GDCN.from_pretrained("model")) is GDCN
    with pytest.raises(ModelFolderError, match="not a SATrans"):
        SATrans.from_pretrained("model")


@pytest.fixture
def define_class(monkeypatch):
    """Provide a factory of `GDCN` subclasses by module and name, and unregister them after the test."""
    registry.list_models()
    monkeypatch.setattr(registry, "_classes", dict(registry._classes))
    yield lambda module, name: type(name, (GDCN,), {"__module__": module})
    for model_class in GDCN.__subclasses__():  # Until it is collected, it makes `--model GDCN` ambiguous.
        if model_class.__name__ == "GDCN":
            model_class.__name__ = model_class.__qualname__ = "Unregistered"


def save_directory_and_checkpoint(model_class, name):
    model, trainer = model_class(embedding_dim=2, hidden_units=[2]), make_trainer(max_steps=1)
    trainer.fit(model, CTRDataModule(train=make_click_frame(), label="click", val_fraction=0))
    model.save_pretrained(name)
    trainer.save_checkpoint(f"{name}.ckpt")
    return model, trainer


@pytest.mark.slow
def test_classes_with_the_same_name_reload_as_their_own_class(define_class):
    model_classes = {
        "built_in": GDCN,
        "ads": define_class("ads", "GDCN"),
        "feed": define_class("feed", "GDCN"),
    }
    for name, model_class in model_classes.items():
        save_directory_and_checkpoint(model_class, name)
    for name, model_class in model_classes.items():
        assert (
            type(from_pretrained(name)) is type(CTRModel.load_from_checkpoint(f"{name}.ckpt")) is model_class
        )
    with pytest.raises(ModelFolderError, match=r"contains a ads\.GDCN, not a feed\.GDCN"):
        model_classes["feed"].load_from_checkpoint("ads.ckpt")

    del registry._classes["ads.GDCN"]
    with pytest.raises(ModelFolderError, match=r"ads\.GDCN"):
        from_pretrained("ads")
    with pytest.raises(SettingsError, match=r"ads\.GDCN"):
        GDCN.load_from_checkpoint("ads.ckpt")
    assert type(model_classes["feed"].from_pretrained("ads")) is model_classes["feed"]


def test_subclass_that_hard_codes_parent_options_reloads(define_class):
    class FixedDepthGDCN(GDCN):
        def __init__(self, embedding_dim, hidden_units):
            super().__init__(embedding_dim=embedding_dim, hidden_units=hidden_units, cross_layers=1)

    model, _ = save_directory_and_checkpoint(FixedDepthGDCN, "model")
    for loaded in (from_pretrained("model"), CTRModel.load_from_checkpoint("model.ckpt")):
        assert (type(loaded), loaded.hyperparameters) == (FixedDepthGDCN, model.hyperparameters)


@pytest.mark.slow
def test_class_saved_from_main_is_found_in_a_module(define_class):
    save_directory_and_checkpoint(define_class("__main__", "CustomModel"), "model")
    del registry._classes["__main__.CustomModel"]
    assert define_class("train", "CustomModel") is type(from_pretrained("model"))


def test_saving_a_model_whose_class_was_redefined_raises(define_class):
    model, trainer = save_directory_and_checkpoint(define_class("notebook", "CustomModel"), "model")
    redefined_class = define_class("notebook", "CustomModel")
    for save in (model.save_pretrained, trainer.save_checkpoint):
        with pytest.raises(SettingsError, match="was redefined"):
            save("other")
    model.__class__ = redefined_class
    model.save_pretrained("other")
    assert type(from_pretrained("other")) is redefined_class


def test_loading_a_checkpoint_imports_no_module_that_it_names(tmp_path, monkeypatch):
    save_directory_and_checkpoint(GDCN, "model")
    Path("unimported.py").write_text("class CustomModel: ...\n")
    monkeypatch.syspath_prepend(tmp_path)
    checkpoint = torch.load("model.ckpt")
    checkpoint["hyper_parameters"] |= {
        "_class_path": "unimported.CustomModel",
        "_instantiator": "unimported.CustomModel",
    }
    torch.save(checkpoint, "keys.ckpt")
    assert type(CTRModel.load_from_checkpoint("keys.ckpt")) is GDCN
    for changes in ({"architecture": "unimported.CustomModel"}, {"lit_ctr_format": 1}):
        torch.save(checkpoint | changes, "named.ckpt")
        with pytest.raises(SettingsError, match=r"no model 'unimported\.CustomModel'"):
            CTRModel.load_from_checkpoint("named.ckpt")
    assert "unimported" not in sys.modules


def test_saving_over_format_1_upgrades_the_directory_and_makes_it_private():
    directory = shutil.copytree(Path(__file__).parents[1] / "released/format-1/gdcn", Path("model"))
    model, rows = from_pretrained(directory), Path(__file__).parents[1] / "released/format-1/rows.csv"
    assert model.record["training"]["rows"] > 0
    model.save_pretrained(directory)
    assert json.loads((directory / "config.json").read_bytes())["format_version"] == 3
    assert not any(path.stat().st_mode & 0o077 for path in directory.rglob("*"))
    assert (directory / "README.md").read_bytes().count(b"library_name") == 1
    np.testing.assert_array_equal(from_pretrained(directory).predict(rows), model.predict(rows))
