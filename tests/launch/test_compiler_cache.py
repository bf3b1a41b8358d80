import os
import sys

import pytest

from tests.support.runs import completed, imago, train

FIT = """
import os, sys, trainer
before = dict(os.environ)
trainer.fit(sys.argv[1], out=sys.argv[2], size=8, steps=2, batch=2, compile=True, wandb={"mode": "disabled"},
            model={"target": "tests.support.networks:Reporting"}, preview={"final": 0}, sampling={"steps": 2})
print("changed:", [name for name, _ in before.items() ^ os.environ.items() if not name.startswith("_TORCH")])
"""
REPORTING = "--model.target tests.support.networks:Reporting"


@pytest.mark.slow
def test_fit_compiles_into_the_nodes_own_cache_and_leaves_the_environment(shapes, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("IMAGO_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("SLURMD_NODENAME", "gpu07.site")
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR", raising=False)
    output = completed([sys.executable, "-c", FIT, shapes, tmp_path / "run"]).stdout
    assert "changed: []" in output
    node = tmp_path / "cache/imago-compiled/node-gpu07_site"
    assert list(node.parent.iterdir()) == [node] and list(node.rglob("*.so"))

    (kernel := node / "triton/0" / ("K" * 52) / "triton_poi.cubin").parent.mkdir(parents=True)
    kernel.touch()
    imago("cache", "--clear")
    assert "imago-compiled" in capsys.readouterr().out
    assert not [path for path in node.rglob("*") if path.is_file()]


def test_a_cache_that_the_user_names_is_kept(shapes, tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", mine := str(tmp_path / "mine"))
    train(shapes, tmp_path / "run", "--steps", 1, network=REPORTING)
    assert f"compiles into {mine}\n" in capfd.readouterr().out and os.environ["TORCHINDUCTOR_CACHE_DIR"] == mine
