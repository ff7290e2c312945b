import json
import re
import runpy
from pathlib import Path

import pytest
from support.manual import write_example_files

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def snippets(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if snippets(page)], ids=lambda p: p.name)
def test_the_snippets_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_example_files()
    script = tmp_path / "page.py"
    script.write_text("\n".join(snippets(page)))
    runpy.run_path(str(script), run_name="__main__")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            slugs = [re.sub(r"[^\w\- ]", "", one.lower()).replace(" ", "-") for one in headings]
            assert anchor in slugs, f"{target}#{anchor}"


def test_the_readme_lists_every_page_and_ci_runs_its_test_command():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
    command = re.search(r"\.venv/bin/pytest.*", readme)[0]
    assert command in (ROOT / ".ci" / "run").read_text().splitlines()


@pytest.mark.slow
def test_the_notebook_trains_on_every_readable_file_and_is_stored_without_outputs(
    tmp_path, monkeypatch
):
    from jupyter_client.manager import run_kernel

    notebook = json.loads((ROOT / "examples" / "damaged_folder.ipynb").read_text())
    cells = [cell for cell in notebook["cells"] if cell["cell_type"] == "code"]
    assert not any(cell["outputs"] or cell["execution_count"] for cell in cells)

    monkeypatch.setenv("TMPDIR", str(tmp_path))
    messages = []
    with run_kernel(cwd=str(tmp_path)) as client:
        for cell in cells:
            reply = client.execute_interactive("".join(cell["source"]), output_hook=messages.append)
            assert reply["content"]["status"] == "ok", "\n".join(reply["content"]["traceback"])

    shown = [message["content"] for message in messages]
    scan, faults = filter(None, (one.get("data", {}).get("text/html") for one in shown))
    assert all(name in scan for name in ("7.png", "3.png", "9.png"))
    assert set(re.findall(r"\d+\.png", faults)) == {"7.png", "3.png"}
    assert "118 of 118 images" in "".join(one.get("text", "") for one in shown)
