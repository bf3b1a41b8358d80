import pytest

from trainer.data.attributes import as_cells, asked_positions, values_of
from trainer.errors import UserError


def test_a_long_number_keeps_its_digits():
    attributes = {"day": values_of("day", ["20240101", "20240102", "20240115"])}
    assert as_cells(attributes, asked_positions(attributes, {"day": 20240102})) == {"day": "20240102"}
    with pytest.raises(UserError, match="from 20240101 to 20240115"):
        asked_positions(attributes, {"day": 20240116})
