import pytest

from benchmarks.faults import campaign

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("ranks", [1, 2])
def test_killed_runs_end_on_the_undisturbed_runs_bits(tmp_path, ranks):
    kills, identical = campaign(tmp_path, ranks, kills=2, seed=0)
    assert len(kills) == 2 and all(identical)
