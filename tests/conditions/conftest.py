import pytest

from tests.support.described import write_described, write_encoder


@pytest.fixture(scope="session")
def described(tmp_path_factory):
    return write_described(tmp_path_factory.mktemp("described"))


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    return write_encoder(tmp_path_factory.mktemp("models") / "encoder")
