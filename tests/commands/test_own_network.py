"""A bug in a user's network keeps its traceback. A mistyped option gets one line."""

import sys
import traceback

import pytest

from tests.support.runs import options, refusal, train

NETWORK = """
import torch
from examples.tiny_network import Tiny

def bug():
    {bug}

{at_import}

class Net(Tiny):
    def __init__(self, **options):
        super().__init__(**options)
        {constructor}

    def forward(self, *inputs):
        output = super().forward(*inputs)
        if self.training:
            {forward}
            output.register_hook(lambda gradient: {backward})
        else:
            {evaluation}
        return output
"""
PLACES = ("at_import", "constructor", "forward", "backward", "evaluation")
BUGS = {
    "open('no such file')": FileNotFoundError,
    "import no_such_package": ModuleNotFoundError,
    "torch.no_such_function": AttributeError,
    "torch.nn.Identity.forward(1, no_such_argument=2)": TypeError,
    "int('one')": ValueError,
}


@pytest.fixture
def write_network(tmp_path, monkeypatch):
    def write(place=None, bug="pass"):
        calls = {name: "bug()" if name == place else "None" for name in PLACES}
        (tmp_path / "mine/network.py").write_text(NETWORK.format(bug=bug, **calls))

    (tmp_path / "mine").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    yield write
    for name in ("mine", "mine.network"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    ("place", "bug", "target"),
    [
        *((place, bug, "mine.network:Net") for place in PLACES[:2] for bug in BUGS),
        *((place, "open('no such file')", "mine.network:Net") for place in PLACES[2:]),
        ("at_import", "import no_such_package", "mine.network.Net"),
    ],
)
def test_a_bug_keeps_its_traceback(shapes, tmp_path, write_network, place, bug, target):
    write_network(place, bug)
    with pytest.raises(BUGS[bug]) as raised:
        train(shapes, tmp_path / "run", "--steps", 1, network=f"--model.target {target}")
    assert 'network.py", line 6, in bug' in "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize(
    ("network", "named"),
    [
        ("mien.network:Net", "mien"),
        ("mine.netwrok:Net", "netwrok"),
        ("mine.netwrok.Net", "netwrok"),
        ("mine.network:Nte", "Nte"),
        ("mine/network.py", "import path"),
        ("mine.network", "not a callable"),
        ('mine.network:Tiny --model.options {"widht":8}', "widht"),
        ('mine.network.Net --model.options {"widht":8}', "widht"),
        ('mine.network:Net --model.options {"inputs":8}', "inputs"),
    ],
)
def test_a_mistyped_option_gets_one_line(shapes, tmp_path, write_network, network, named):
    write_network()
    message = refusal("train", *options(shapes, tmp_path / "run", network=f"--model.target {network}"))
    assert named in message.partition("': ")[2] and "\n" not in message
