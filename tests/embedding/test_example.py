"""The word-vector example, in its quick mode."""

import pathlib
import re
import runpy
import sys

SCRIPT = str(pathlib.Path(__file__).parents[2] / "examples" / "word_vectors.py")


def test_learns_and_resumes_exactly(tmp_path, monkeypatch, capsys):
    def run(checkpoint, epochs):
        options = ["--quick", "--epochs", epochs, "--checkpoint", str(tmp_path / checkpoint)]
        monkeypatch.setattr(sys, "argv", [SCRIPT, *options, "--words", "object", "zyzzyva"])
        runpy.run_path(SCRIPT, run_name="__main__")
        return capsys.readouterr().out.splitlines()

    whole = run("whole.pt", "3")
    first, last = (float(re.search(r"loss (\S+)", line)[1]) for line in whole[:3:2])
    assert last < min(first, 2.7)  # a model that ignores the words can do no better than 2.703
    assert re.fullmatch(r"object: \w+(, \w+){5}", whole[3])
    assert whole[4] == "zyzzyva: too rare to have a vector"
    run("halves.pt", "1")
    notice, *resumed = run("halves.pt", "3")
    assert notice.startswith("Resuming after epoch 1") and resumed == whole[1:]
