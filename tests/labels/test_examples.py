import re
import runpy
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
OUTPUT = {
    "binary_masks": ["255 is out of bounds", "labels=Mask([0, 255])", ".png", "the ids [0, 1]"],
    "scaled_masks": ["leaves [0, 1]", "labels=Mask(16, scale=15)", "infers Mask(16, scale=15)"],
    "bool_labels": ["torch's loader: ", "targets {torch.float32}"],
}


@pytest.mark.parametrize("name", OUTPUT)
def test_the_example_shows_the_failure_and_then_trains(name, capsys):
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    output = capsys.readouterr().out
    assert [words for words in OUTPUT[name] if words not in output] == []
    [(first, last)] = re.findall(r"trained: loss ([\d.]+) -> ([\d.]+)", output)
    assert float(last) < 0.6 * float(first)
