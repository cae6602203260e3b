"""Click-through-rate models for PyTorch Lightning.

Names are imported on first use, so that `Scorer` and `lit-ctr --help` never load torch.
`__init__.pyi` lists them.
"""

import lazy_loader

from lit_ctr.utils import forks  # noqa: F401  (registers its hooks before the application can fork)

__version__ = "0.3.0.dev0"

_get_lazy_attribute, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> object:
    """Import `name` from the stub's list, or else from the model registry: a new model needs no entry."""
    if name not in __all__ and name[0].isupper():
        from lit_ctr.training import registry

        if name in registry.list_models(None):
            return registry.get_model_class(name)
    return _get_lazy_attribute(name)
