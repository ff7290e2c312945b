"""The snippets of the pages on frameworks and streams."""

import re
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize("page", ["frameworks.md", "streams.md"])
def test_the_snippets_run_and_print_what_they_say(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "snippets"}
    for snippet in re.findall(r"```py\w*\n(.*?)```", (DOCS / page).read_text(), re.DOTALL):
        exec(snippet, namespace)
        printed = capsys.readouterr().out
        if count := re.search(r"print\(.*# (\d+)", snippet):
            assert printed.split()[-1] == count[1]
        if "fault_counts)" in snippet:
            assert "'replaced': " in printed
