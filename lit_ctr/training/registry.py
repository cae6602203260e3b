"""The registry of model classes. Every architecture registers itself when it is defined.

A built-in model is registered under its class name and a user-defined one under `module.Class`, so the two
never collide. A lookup only searches registered classes: a name in a saved file never triggers an import.
"""

import importlib
import pkgutil
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from lit_ctr.errors import LitCTRError, SettingsError
from lit_ctr.nn.checks import check_choice

if TYPE_CHECKING:
    from lit_ctr.training.base_model import BaseModel

Task = Literal["ranking", "retrieval"]

BUILT_IN_PREFIX = "lit_ctr.models."
_TASK_DESCRIPTIONS = {
    "ranking": "a ranking model, which scores given rows with `predict` and `rank`",
    "retrieval": "a retriever, which searches its catalog with `recommend`",
}
_MAIN_MODULE_PREFIX = "__main__."

_classes: dict[str, type[BaseModel]] = {}
_user_selected_names: set[str] = set()
"""The registry names of the classes that `import_model_class` has returned."""


def register_model_class(cls: type[BaseModel]) -> None:
    """Add `cls` to the registry, replacing an earlier class of the same name."""
    _classes[get_registry_name(cls)] = cls


def get_registry_name(cls: type) -> str:
    """Return the name under which `cls` is registered, and stored in saved models."""
    if _is_built_in(cls):
        return cls.__name__
    # A spawned process imports the main module as `__mp_main__`.
    return f"{cls.__module__}.{cls.__qualname__}".replace("__mp_main__.", _MAIN_MODULE_PREFIX)


def check_not_redefined(cls: type) -> None:
    """Raise `SettingsError` if `cls` was redefined: a saved instance would load as another class."""
    if _classes.get(get_registry_name(cls), cls) is not cls:
        raise SettingsError(
            f"{get_registry_name(cls)} was redefined after this model was created, so it would load "
            f"as the newer class. Give each class a unique name or, if they are identical, set "
            f"`model.__class__ = {cls.__name__}`."
        )


def list_models(task: Task | None = "ranking") -> list[str]:
    """Return the names of the built-in models, in alphabetical order. Each is a class in `lit_ctr`.

    Args:
        task: `ranking` for the subclasses of `CTRModel`, `retrieval` for those of `Retriever`, or None for
            both.

    Returns:
        The class names.
    """
    if task is not None:
        check_choice("task", task, Task)
    _import_built_in_models()
    names = (name for name, cls in _classes.items() if _is_built_in(cls) and task in (None, cls.task))
    return sorted(names, key=str.lower)


def require_task(
    model_class: type[BaseModel], task: Task, name: str, error_class: type[LitCTRError] = SettingsError
) -> None:
    """Raise `error_class` unless `model_class`, the class of the model called `name`, has the `task`."""
    if model_class.task != task:
        raise error_class(
            f"{name} is a {model_class.__name__}: {_TASK_DESCRIPTIONS[model_class.task]}. This operation "
            f"needs {_TASK_DESCRIPTIONS[task]}."
        )


def import_model_class(import_path: str) -> type[BaseModel]:
    """Import a model class, and prefer it in later lookups of its class name.

    Args:
        import_path: `module.Class`. It must come from the user, and never from a saved file.

    Returns:
        The class.
    """
    try:
        cls = pkgutil.resolve_name(import_path)
    except (ImportError, AttributeError, ValueError) as error:
        raise SettingsError(
            f"Cannot import {import_path!r}: {error}. Pass `module.Class`, where the module is installed, on "
            "PYTHONPATH or in the working directory."
        ) from error
    if cls not in _classes.values():
        raise SettingsError(
            f"{import_path!r} is not a subclass of CTRModel or Retriever that implements `build_network`."
        )
    _user_selected_names.add(get_registry_name(cls))
    return cls


def get_model_class(name: str, preferred_class: type[BaseModel] | None = None) -> type[Any]:
    """Look up a built-in model class, or a user-defined one that has been imported.

    A user-defined class that has moved to another module is matched by its class name if it is
    `preferred_class`, if it was passed to `import_model_class`, or if it is the only class of that name and
    has moved into or out of `__main__`.

    Args:
        name: A registry name, or the class name of a user-defined model.
        preferred_class: The class through which the model is being loaded, if any.

    Returns:
        The class.
    """
    _import_built_in_models()
    if name in _classes:
        return _classes[name]
    class_name = name.rpartition(".")[2]
    candidates = {
        path: cls for path, cls in _classes.items() if cls.__name__ == class_name and path != class_name
    }
    if preferred_class is not None and preferred_class in candidates.values():
        return preferred_class
    if len(selected_paths := candidates.keys() & _user_selected_names) == 1:
        return candidates[selected_paths.pop()]
    if len(candidates) == 1:
        ((path, cls),) = candidates.items()
        if name == class_name or name.startswith(_MAIN_MODULE_PREFIX) or path.startswith(_MAIN_MODULE_PREFIX):
            return cls
    if candidates:
        raise SettingsError(
            f"There is no model {name!r}, and it is ambiguous whether {' or '.join(candidates)} is the same "
            f"class. Load through the intended class, as in `{class_name}.from_pretrained(...)`, or pass its "
            "import path as --model."
        )
    raise SettingsError(
        f"There is no model {name!r}. The built-in models are {', '.join(list_models(None))}. For a "
        "user-defined model, import its class first, or pass its import path as --model."
    )


def _is_built_in(cls: type) -> bool:
    return cls.__module__.startswith(BUILT_IN_PREFIX)


@cache
def _import_built_in_models() -> None:
    for module in pkgutil.iter_modules([str(Path(__file__).parents[1] / "models")]):
        importlib.import_module(BUILT_IN_PREFIX + module.name)
