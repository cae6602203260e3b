"""The zoo that is included in the package. Tests of bundled weights cover every entry that has them."""

import pytest

from lit_ctr import from_pretrained, list_models, zoo
from lit_ctr.errors import DataError
from lit_ctr.hub import catalog
from lit_ctr.zoo.entries import TrainingRecipe

ENTRIES = catalog.read_entries()
BUNDLED_NAMES = [name for name, entry in ENTRIES.items() if entry.is_bundled]
SHAREABLE_DATASETS = {"KuaiRand-Pure": "kuairand", "goodbooks-10k": "goodbooks"}
"""The datasets whose license permits bundling, each with its directory in `LIT_CTR_DATA`."""


def read_recipe(name):
    return TrainingRecipe.from_file(ENTRIES[name].directory / "recipe.yaml")


def test_listing_contains_the_packaged_entries():
    assert {"gdcn-kuairand", "gdcn-kuairand-small", "gdcn-criteo"} <= set(zoo.listing()["name"])


@pytest.mark.parametrize("name", ENTRIES)
def test_recipe_names_a_model_and_its_data_source(name):
    recipe = read_recipe(name)
    assert recipe.model in list_models(None) or recipe.shrink in ENTRIES
    with pytest.raises(DataError, match="Download the dataset from"):
        zoo.train(name, ".")


def test_zoo_size_is_at_most_20_megabytes():
    assert sum(path.stat().st_size for path in catalog.get_zoo_directory().rglob("*")) <= 20_000_000


@pytest.mark.parametrize("name", BUNDLED_NAMES)
def test_bundled_model_is_licensed_and_reproduces_its_predictions_offline(name, hub):
    assert read_recipe(name).dataset in SHAREABLE_DATASETS
    assert read_recipe(name).license == "cc-by-sa-4.0"
    assert zoo.verify(name)["name"].to_list() == [name]
    assert hub.requests == []


@pytest.mark.slow
@pytest.mark.parametrize("name", BUNDLED_NAMES)
def test_bundled_model_reproduces_its_test_metrics(name, real_data):
    verified = zoo.verify(name, real_data / SHAREABLE_DATASETS[read_recipe(name).dataset])
    metric = "test_auc" if "test_auc" in verified else "test_hit_rate_at_10"
    assert verified[metric].item() == pytest.approx(zoo.listing().filter(name=name)[metric].item(), abs=1e-4)


@pytest.mark.slow
def test_book_model_recommends_by_title_and_has_no_user_data():
    model = from_pretrained("sasrec-goodbooks")
    liked = ["dune", "Foundation", "Enders Game", "1984", "the fellowship of the ring"]
    books = model.recommend({"history": liked}, top_k=10)
    assert books.columns == ["book_id", "title", "authors", "score"]
    assert books["title"].str.starts_with("The Two Towers").any()
    assert not books["title"].str.starts_with("The Fellowship of the Ring").any()
    assert not len(model.encoder.retrieval_view.histories)
    assert set(model.encoder.feature_spec.vocabularies) == {"book_id", "authors"}
    metrics = model.record["metrics"]
    assert metrics["test_hit_rate_at_10"] >= 2 * metrics["test_popularity_hit_rate_at_10"]
