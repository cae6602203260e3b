"""Matching the names that people type to catalog items."""

import numpy as np
import polars as pl
import pytest

from lit_ctr.errors import DataError
from lit_ctr.scoring.item_names import ItemNameIndex

ITEMS = pl.DataFrame(
    [
        ("The Glass Orchard (Orchard Cycle, #1)", "Ana Ruiz, Bo Lind", 900),
        ("Glass Orchard (Gardens, #4)", "C. J. Moss", 20),
        ("Salt & Stone: A History of Roads", "Dee Park", 50),
        ("Collected Verse", "Émile Roy", 30),
        ("Collected Verse", "Fay Wu", 40),
        ("Lighthouse, The (1999)", None, 10),
        ("The Miller's Café", "Gus Holt", 10),
        ("Северный ветер", "Ия Лис", 10),
        ("The Glass Orchard Companion", "Ana Ruiz", 5),
        (None, "Nobody", 99),
        ("?!", "Hal Orr", 1),
        ("Tern (Shore, #1)", "Ida Bell", 400),
        ("Tern", "Jo Finn", 8),
        ("The Tern", "Kai Noor", 300),
        ("Tern: A Film Guide", "Lu Chen", 350),
        ("Old Tom or, The Whaler", "Mo Diaz", 1),
        ("Shore: A Pop-Up Book", "Ned Ash", 3),
        ("First Frost (Winter Saga #1)", "Oda Berg", 900),
        ("The Winter Saga (Winter Saga #1-3)", "Oda Berg", 100),
        ("4:15 to Leeds", "A.B. Cole", 5),
    ],
    schema=["title", "authors", "count"],
    orient="row",
)
INDEX = ItemNameIndex(
    pl.Series("book_id", 100 + np.arange(len(ITEMS))), ITEMS[:, :2], ITEMS["count"].to_numpy()
)


def find_item(name):
    return INDEX.select_match(name, *INDEX.find_matches([name]))


@pytest.mark.parametrize(
    ("name", "expected_index"),
    [
        ("  the GLASS orchard ", 0),
        ("Glass Orchard by Ana Ruiz", 0),
        ("Glass Orchard (Gardens, #4)", 1),
        ("glass orchard by c.j. moss", 1),
        ("Glass Orchard by CJ Moss", 1),
        ("salt and stone", 2),
        ("Salt & Stone - a history of roads", 2),
        ("Collected Verse by Emile Roy", 3),
        ("The Lighthouse", 5),
        ("lighthouse 1999", 5),
        ("millers cafe", 6),
        ("The Miller’s Café", 6),
        ("The Miller\N{MODIFIER LETTER APOSTROPHE}s Café", 6),
        ("северный ветер", 7),
        ("?!", 10),
        ("Tern", 11),
        ("Tern by Jo Finn", 12),
        ("the tern", 13),
        ("Old Tom", 15),
        ("Tern by Finn", 12),
        ("Tern - Jo Finn", 12),
        ("Tern (Jo Finn)", 12),
        ("Shore", 11),
        ("Orchard Cycle by Ruiz", 0),
        ("Winter Saga", 18),
        ("4:15 to Leeds by A.B. Cole", 19),
        ("4:15 to Leeds, A. B. Cole", 19),
    ],
)
def test_name_matches_as_people_type_it(name, expected_index):
    assert find_item(name) == expected_index


def test_colon_before_a_digit_does_not_start_a_subtitle():
    assert INDEX.find_matches(["4"])[0].tolist() == []


def test_ambiguous_name_lists_its_matches_by_popularity():
    message = r"2 items: 'Collected Verse by Fay Wu' \(book_id 104\), 'Collected Verse by Émile Roy'"
    with pytest.raises(DataError, match=message):
        find_item("Collected Verse")


@pytest.mark.parametrize(
    ("name", "expected_ids"),
    [("Glas Orchad", [100, 101, 108]), ("orchard", [100, 101, 108]), ("salt", [102])],
)
def test_unknown_name_lists_the_closest(name, expected_ids):
    with pytest.raises(
        DataError, match=f"No item has the title '{name}'. The closest are .*{expected_ids[0]}"
    ):
        find_item(name)
    assert (100 + INDEX.suggest_items(name)).tolist() == expected_ids


@pytest.mark.parametrize("name", ["", "...", "zzzz", "x" * 10_000])
def test_name_without_a_close_match_raises(name):
    with pytest.raises(DataError, match="Omit it"):
        find_item(name)
