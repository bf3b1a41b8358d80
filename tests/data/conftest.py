import pytest

from trainer.data.worker import Worker, attempt


@pytest.fixture
def decoding_in_process(monkeypatch):
    """For tests of what is read. Starting a worker for each source would take most of their time."""
    monkeypatch.setattr(Worker, "ask", lambda self, contents: [attempt(each, self.framing) for each in contents])
