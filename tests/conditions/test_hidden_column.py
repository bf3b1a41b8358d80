import pytest

from tests.data.files import write
from trainer.config.precedence import given_options, new_config
from trainer.ranks import Ranks
from trainer.run.run_data import RunData


@pytest.mark.parametrize(("folder", "pair"), [("photos", "1.png"), (".", "edges/2.png")])
def test_a_folder_that_hides_a_column_is_remarked_on(tmp_path, monkeypatch, caplog, folder, pair):
    files = {"1.png": 10, "edges/1.png": 20, "edges/2.png": 30, "metadata.csv": "file_name,edges\n1.png,edges/2.png"}
    data = write(tmp_path / "photos", files)
    monkeypatch.chdir(tmp_path / folder)
    config = new_config(given_options({"data": str(data), "condition.image": "edges", "dataset.labels": False}, None))
    told = RunData.chosen(Ranks(), config).train_conditions
    assert [*told.pairs.names(told.pair_rows)] == [pair]
    assert ("To pair by the data's column 'edges' instead" in caplog.text) == (folder == "photos")
