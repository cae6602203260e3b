"""DataModules for public benchmark datasets. Each reads the publisher's original files from a directory."""

from lit_ctr.data.datasets.goodbooks import GoodbooksDataModule
from lit_ctr.data.datasets.in_memory import (
    FrappeDataModule,
    KuaiRandDataModule,
    KuaiRandFeedDataModule,
    MovieLensDataModule,
    MovieLensTagDataModule,
)
from lit_ctr.data.datasets.streaming import (
    AliCCPDataModule,
    AlimamaDataModule,
    AvazuDataModule,
    CriteoDataModule,
)

__all__ = [
    "AliCCPDataModule",
    "AlimamaDataModule",
    "AvazuDataModule",
    "CriteoDataModule",
    "FrappeDataModule",
    "GoodbooksDataModule",
    "KuaiRandDataModule",
    "KuaiRandFeedDataModule",
    "MovieLensDataModule",
    "MovieLensTagDataModule",
]
