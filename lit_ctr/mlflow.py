"""The MLflow flavor: log a model or an export as a pyfunc that scores raw rows.

Nothing is pickled. An MLflow model contains a model directory, the source code of this package, and pinned
requirements, so its environment does not depend on a `lit-ctr` distribution. An export's has no torch.
"""

import importlib
import importlib.metadata
import os
import shutil
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import mlflow
import pandas as pd
from mlflow.models import Model, ModelSignature
from mlflow.models.model import ModelInfo
from mlflow.types.schema import AnyType, ColSpec, Schema, TensorSpec

import lit_ctr
from lit_ctr import hub
from lit_ctr.encoder import Encoder
from lit_ctr.errors import ModelFolderError, SettingsError
from lit_ctr.scoring.scorer import Scorer

if TYPE_CHECKING:
    from lit_ctr.sklearn import CTRClassifier
    from lit_ctr.training.module import CTRModel

type LoggableModel = CTRModel | Scorer | CTRClassifier | str | os.PathLike[str]

FLAVOR_NAME = "lit_ctr"
_MODEL_DIRECTORY = "model"
_SCORING_DISTRIBUTIONS = (
    "filelock",
    "fsspec",
    "huggingface-hub",
    "lazy-loader",
    "numpy",
    "pandas",
    "polars",
    "pyarrow",
    "pyyaml",
    "safetensors",
    "tqdm",
    "xopen",
    "xxhash",
)
_TORCH_DISTRIBUTIONS = ("lightning", "torch", "torchmetrics")


def log_model(
    model: LoggableModel,
    name: str = "model",
    *,
    registered_model_name: str | None = None,
    run_id: str | None = None,
    **options: Any,
) -> ModelInfo:
    """Log a trained model to MLflow's current tracking store.

    Args:
        model: A model, a `Scorer` or a `CTRClassifier`; or the directory, URL, zoo name or Hub id of a model
            or an export. It is logged with its current online state.
        name: The name of the logged model.
        registered_model_name: If given, also register it as a new version of this registered model.
        run_id: The run to attach it to, such as an `MLFlowLogger`'s `run_id`. By default, the active run.
        **options: Those of `save_model`, and MLflow's `tags`, `params`, `step` and `await_registration_for`.

    Returns:
        MLflow's description of the logged model, whose `model_uri` loads it.
    """
    return Model.log(
        None,
        sys.modules[__name__],
        registered_model_name,
        name=name,
        run_id=run_id,
        model=_resolve_model(model),  # An invalid model raises before the store has a record of it.
        **options,
    )


def save_model(
    model: LoggableModel,
    path: str | os.PathLike[str],
    *,
    code_paths: Sequence[str] = (),
    extra_pip_requirements: Sequence[str] = (),
    mlflow_model: Model | None = None,
    **options: Any,
) -> None:
    """Write a trained model to a local directory in MLflow's format.

    Args:
        model: As in `log_model`.
        path: The output directory, which must be empty or absent.
        code_paths: Further source files or packages. Those that define the model's class and its feature
            types are always included.
        extra_pip_requirements: Further requirements, such as those of a user-defined model.
        mlflow_model: The MLflow metadata to extend, which `log_model` passes.
        **options: Arguments of `mlflow.pyfunc.save_model`, such as `input_example` and `pip_requirements`.
    """
    model, array_columns = _resolve_model(model), []
    if hasattr(model, "model_"):
        if not hasattr(model, "feature_names_in_"):
            array_columns = [f"x{index}" for index in range(model.n_features_in_)]
        model = model.model_
    encoder, user_modules = model.encoder, _list_user_modules(model)
    mlflow_model = mlflow_model or Model()
    mlflow_model.signature = options.pop("signature", None) or _build_signature(encoder, len(array_columns))
    mlflow_model.add_flavor(FLAVOR_NAME, data=f"data/{_MODEL_DIRECTORY}")
    if "conda_env" not in options:
        requirements = _pin_requirements(encoder, is_export=isinstance(model, Scorer))
        options.setdefault("pip_requirements", [*requirements, *extra_pip_requirements])
    with TemporaryDirectory() as temporary_directory:
        model_directory = Path(temporary_directory, _MODEL_DIRECTORY)
        (model.save if isinstance(model, Scorer) else model.save_pretrained)(model_directory)
        packages = {name.partition(".")[0] for name in (__name__, *user_modules)}
        sources = [_copy_source_code(package, Path(temporary_directory, "code")) for package in packages]
        mlflow.pyfunc.save_model(
            os.fspath(path),
            loader_module=__name__,
            data_path=str(model_directory),
            code_paths=[*map(str, sources), *code_paths],
            mlflow_model=mlflow_model,
            model_config={"modules": user_modules, "array_columns": array_columns},
            **options,
        )


def load_model(model_uri: str, dst_path: str | None = None) -> CTRModel | Scorer:
    """Load a logged model with the installed `lit_ctr`. It runs none of the code that was logged with it.

    Args:
        model_uri: An MLflow model URI, such as `models:/ranker/3`, or a directory from `save_model`.
        dst_path: An existing directory to download to. By default, a temporary one.

    Returns:
        The model, or a `Scorer` for an export.
    """
    directory = Path(mlflow.artifacts.download_artifacts(model_uri, dst_path=dst_path))
    if FLAVOR_NAME not in Model.load(directory).flavors:
        raise ModelFolderError(
            f"{model_uri} has no {FLAVOR_NAME!r} flavor. Load it with `mlflow.pyfunc.load_model`."
        )
    return _load_directory(directory / "data" / _MODEL_DIRECTORY)


class _PyfuncModel:
    """The object that `mlflow.pyfunc.load_model` wraps.

    Args:
        model: Scores the rows.
        array_columns: The names of the columns by index, if the model was fitted on an array.
    """

    def __init__(self, model: CTRModel | Scorer, array_columns: Sequence[str]) -> None:
        self._model, self._array_columns = model, array_columns

    def predict(self, rows: pd.DataFrame, params: Mapping[str, Any] | None = None) -> pd.DataFrame:
        """Return one column per label, with the index of `rows`."""
        if self._array_columns:
            rows = rows.set_axis(self._array_columns, axis=1)
        scores, outputs = self._model.predict(rows), self._model.encoder.outputs  # type: ignore[union-attr]
        return pd.DataFrame(scores.reshape(-1, len(outputs)), rows.index, outputs)

    def get_raw_model(self) -> CTRModel | Scorer:
        return self._model


def _load_pyfunc(data_path: str, model_config: Mapping[str, Any]) -> _PyfuncModel:
    """Load the model. MLflow calls this by name, after it has put the logged code on `sys.path`."""
    for module_name in model_config["modules"]:
        importlib.import_module(module_name)
    return _PyfuncModel(_load_directory(data_path), model_config["array_columns"])


def _load_directory(name: str | os.PathLike[str]) -> CTRModel | Scorer:
    directory = hub.resolve_directory(name)
    if hub.read_manifest(directory, None).format == hub.EXPORT_FORMAT:
        return Scorer(directory)
    return lit_ctr.from_pretrained(directory)


def _resolve_model(model: LoggableModel) -> Any:
    """Load `model` if it is a location, and check that it is trained and scores rows."""
    resolved: Any = _load_directory(model) if isinstance(model, str | os.PathLike) else model
    predictor = getattr(resolved, "model_", resolved)
    if not (hasattr(predictor, "predict") and isinstance(getattr(predictor, "encoder", None), Encoder)):
        raise SettingsError(
            f"`model` is a {type(resolved).__name__} that cannot score rows. Pass a trained CTRModel, a "
            "fitted CTRClassifier, a Scorer or a model directory."
        )
    _list_user_modules(predictor)
    return resolved


def _list_user_modules(model: Any) -> list[str]:
    """Return the modules outside this package that define the class of `model` and its feature types."""
    classes = {type(item) for item in (model, *model.encoder.feature_spec.features)}
    for user_class in classes:
        if user_class.__module__ == "__main__":
            raise SettingsError(
                f"{user_class.__name__} is defined in `__main__`, so no other process could load the logged "
                "model. Move the class to a module, and import it from there."
            )
    return sorted({cls.__module__ for cls in classes if cls.__module__.partition(".")[0] != __package__})


def _copy_source_code(package: str, output_directory: Path) -> Path:
    """Copy the Python files of a top-level module or package, without its data, and return the copy."""
    module = sys.modules[package]
    output_directory.mkdir(exist_ok=True)
    if not hasattr(module, "__path__"):
        return Path(shutil.copy(str(module.__file__), output_directory))
    for root in map(Path, module.__path__):
        for path in (*root.rglob("*.py"), *root.rglob("*.pyi")):
            destination = output_directory / package / path.relative_to(root)
            destination.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, destination)
    return output_directory / package


def _build_signature(encoder: Encoder, array_column_count: int) -> ModelSignature:
    """Return a signature that names the columns, and leaves their values to the encoder's validation.

    Each of MLflow's scalar types rejects valid rows: `long` an id column with a missing value, `double` a
    64-bit integer, and `string` an integer id.
    """
    inputs: list[ColSpec | TensorSpec]
    if array_column_count:
        inputs = [ColSpec(AnyType()) for _ in range(array_column_count)]
    else:
        inputs = [ColSpec(AnyType(), name) for name in encoder.input_columns]
        inputs += [ColSpec(AnyType(), name, required=False) for name in encoder.optional_columns]
    return ModelSignature(Schema(inputs), Schema([ColSpec("float", name) for name in encoder.outputs]))


def _pin_requirements(encoder: Encoder, is_export: bool) -> list[str]:
    """Return the installed versions of the distributions that scoring imports, without local labels."""
    names: Iterable[str] = ("onnxruntime",) if is_export else _TORCH_DISTRIBUTIONS
    if any(embedder.kind != "lsa" for embedder in encoder.feature_spec.text_embedders.values()):
        names = (*names, "tokenizers")
    versions = {name: importlib.metadata.version(name) for name in sorted((*_SCORING_DISTRIBUTIONS, *names))}
    pins = [f"{name}=={version.partition('+')[0]}" for name, version in versions.items()]
    return [f"mlflow-skinny=={mlflow.__version__}", *pins]
