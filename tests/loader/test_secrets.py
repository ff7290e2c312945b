"""No secret is kept or shown, no record is more readable than its file, and a name stays text."""

import os
import tempfile
import traceback
from pathlib import Path

import pytest
from support import loader as support

from robustload import DataLoader
from robustload._faults.text import masked

pytestmark = pytest.mark.slow

SECRETS = [
    "https://me:HIDDEN@example.com/a.jpg",
    "https://example.com/a.jpg?id=3&X-Amz-Signature=HIDDEN&Expires=9",
    "Max retries exceeded with url: /a.jpg?sv=1&sig=HIDDEN%3D (Caused by a.jpg)",
    "a.jpg: Authorization: Bearer HIDDEN.1",
    "a.jpg with {'authorization': 'Basic HIDDEN', 'api_key': 'two HIDDEN'}",
    "pipe:curl -u me:HIDDEN -H 'Authorization:Bearer HIDDEN' a.jpg",
    "a.jpg host=db password=HIDDEN",
]


@pytest.mark.parametrize("text", SECRETS)
def test_a_secret_is_masked_and_the_name_stays(text):
    assert "HIDDEN" not in masked(text)
    assert "a.jpg" in masked(text)


@pytest.mark.parametrize(
    "text", ["/data/token=3/a.jpg", "a@b.org: unknown token: 5", "https://x.org/?id=3"]
)
def test_other_text_stays_as_it_is(text):
    assert masked(text) == text


@pytest.mark.parametrize("how", ["raise", "crash", "stop"])
def test_no_secret_reaches_a_record_the_log_a_fault_or_the_error(how, tmp_path, caplog):
    class Remote(support.Clean):
        def sample_path(self, index):
            return f"https://me:HIDDEN@example.com/{index}.jpg?token=HIDDEN"

        def __getitem__(self, index):
            if index == 4 and how == "crash":
                os.write(2, SECRETS[3].encode())
                support.FAULTS["segv"]()
            if index == 4:
                raise ValueError(", ".join(SECRETS))
            return 0, index

    on_error = "raise" if how == "stop" else "auto"
    loader, shown = (
        DataLoader(Remote(40), 8, num_workers=1, on_error=on_error, quarantine_dir=tmp_path),
        "",
    )
    try:
        list(loader)
    except ValueError as error:
        shown = "".join(traceback.format_exception(error))
    stored = "".join(file.read_text() for file in tmp_path.rglob("*.json"))
    assert "example.com/4.jpg" in stored
    assert "HIDDEN" not in stored + caplog.text + repr(loader.faults) + shown


@pytest.mark.needs("posix")
@pytest.mark.parametrize(
    ("folder", "file", "wanted"),
    [(0o755, 0o600, 0o600), (0o700, 0o644, 0o600), (0o750, 0o640, 0o640)],
)
def test_a_record_is_no_more_readable_than_its_file(folder, file, wanted):
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        (root := Path(name)).chmod(folder)
        paths = support.write_files(root / "data", 8, {5: "segv"})
        paths[5].chmod(file)
        list(DataLoader(support.NamedFiles(paths), 4, num_workers=1, quarantine_dir=root / "q"))
        assert {one.stat().st_mode & 0o644 for one in root.rglob("*.json")} == {wanted}


def test_a_name_cannot_drive_the_terminal(caplog):
    class Named(support.Clean):
        def __getitem__(self, index):
            return support._raise(ValueError("\x1b[2J.png")) if index == 1 else index

    list(DataLoader(Named(8), 4, retries=0))
    assert "[2J.png" in caplog.text
    assert "\x1b[2J" not in caplog.text
