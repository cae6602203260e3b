"""DataModules, data loaders and the cache of encoded rows.

Names are imported on first use, so that `cache` and `synthetic` work without torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
