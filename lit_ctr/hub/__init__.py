"""Saved models: the directory format, the model card, object stores, the Hugging Face Hub and the zoo.

Names are imported on first use. No module here imports torch at import time, so `Scorer` can use them.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
