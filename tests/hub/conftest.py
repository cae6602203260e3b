import pytest
import torch

from lit_ctr.columns import EncoderSettings
from lit_ctr.encoder import Encoder
from lit_ctr.hub import SavedModel
from lit_ctr.sources import open_source
from tests.helpers import make_click_frame


@pytest.fixture(scope="package")
def encoder():
    return Encoder.fit(open_source(make_click_frame()), EncoderSettings(label="click", click_stats=False))


@pytest.fixture
def make_model(encoder):
    """Return a factory of `SavedModel` instances whose weights and hyperparameters contain `number`."""

    def create_model(number):
        weights = {"weight": torch.full((3,), float(number))}
        return SavedModel("GDCN", {"number": number}, {"metrics": {"test_auc": 0.75}}, encoder, weights)

    return create_model
