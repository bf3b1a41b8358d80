"""Slips of the hand get one line, and no traceback."""

import pytest

from tests.support.runs import refusal
from trainer.config.precedence import given_options
from trainer.errors import UserError


def test_a_home_folder_without_its_slash(shapes):
    assert given_options({"data": "~photos/cats"}, None) == {"data": "~photos/cats"}
    assert "no such folder or file" in refusal("inspect", "~photos/cats")
    assert "~labels.csv names no file" in refusal("inspect", shapes, "--dataset.table", "~labels.csv")


def test_a_list_of_recipes():
    with pytest.raises(UserError, match="there is no recipe"):
        given_options({"recipe": ["blog", "latent"]}, None)
