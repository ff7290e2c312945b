"""A cache directory is no more readable than the images in it, and a group can still share one."""

import multiprocessing
import os
import shutil
import tempfile
from pathlib import Path

import pytest
from support.cache import Named, cached, counts, epoch, settle, uncached, write_images

pytestmark = [pytest.mark.needs("fork"), pytest.mark.filterwarnings("ignore")]
GROUP = 4000


@pytest.fixture
def top():
    """Unlike `tmp_path`, a folder that other users can enter."""
    umask, folder = os.umask(0o022), Path(tempfile.mkdtemp())
    folder.chmod(0o755)
    yield folder
    os.umask(umask)
    shutil.rmtree(folder)


def bytes_open_to_others(folder):
    files = [file.stat() for file in folder.iterdir()] if folder.stat().st_mode & 0o011 else []
    return sum(file.st_size for file in files if file.st_mode & 0o044)


def hits_of_a_later_run(dataset, folder, **options):
    for _ in range(2):
        loader = cached(dataset, folder, **options)
        assert epoch(loader) == uncached(dataset)
    return counts(loader)[0]


@pytest.mark.parametrize("mode", [None, 0o755, 0o1777])
def test_a_new_cache_is_its_owners_alone(mode, top):
    if mode:
        (top / "cache").mkdir()
        (top / "cache").chmod(mode)
    assert hits_of_a_later_run(Named(write_images(top / "images", 4)), top / "cache") == 4
    assert {file.stat().st_mode & 0o777 for file in (top / "cache").iterdir()} == {0o600}


def _hide_files(paths):
    for path in paths:
        path.chmod(0o600)


def _open_to_a_group(folder):
    folder.mkdir()
    folder.chmod(0o2770)


def _filled_for_everyone(folder):
    epoch(cached(Named([]), folder))
    for path in (folder, *folder.iterdir()):
        path.chmod(path.stat().st_mode | 0o055 & (0o777 if path is folder else 0o666))


@pytest.mark.slow
@pytest.mark.parametrize("share", [_open_to_a_group, _filled_for_everyone])
@pytest.mark.parametrize(
    ("hide", "read"),
    [
        (_hide_files, "pillow"),
        (_hide_files, "opencv"),
        (_hide_files, "pillow bytes"),
        (lambda paths: paths[0].parent.chmod(0o700), "read_image"),
    ],
)
def test_in_a_shared_directory_private_images_are_kept_apart(hide, read, share, top):
    share(top / "cache")
    hide(paths := write_images(top / "private", 4))
    settle()
    assert hits_of_a_later_run(Named(paths, read), top / "cache") == 4
    assert bytes_open_to_others(top / "cache") == 0
    assert hits_of_a_later_run(Named(write_images(top / "open", 4, ".jpg")), top / "cache") == 4
    assert bytes_open_to_others(top / "cache") > 0


def test_the_bound_holds_for_shared_and_private_images_together(top):
    _open_to_a_group(top / "cache")
    _hide_files((paths := write_images(top / "images", 12))[::2])
    settle()
    assert 0 < hits_of_a_later_run(Named(paths, "read_image"), top / "cache", cache_bytes=2e4) < 12
    assert sum(file.stat().st_size for file in (top / "cache").iterdir()) <= 2e4


def as_user(user, dataset, folder):
    """The hits and misses of one epoch."""

    def run():
        os.setgroups([GROUP])
        os.setgid(user)
        os.setuid(user)
        loader = cached(dataset, folder)
        assert epoch(loader) == uncached(dataset)
        found[:] = counts(loader)

    context = multiprocessing.get_context("fork")
    found = context.RawArray("i", [-1, -1])
    (process := context.Process(target=run)).start()
    process.join()
    return tuple(found)


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "geteuid") or os.geteuid(), reason="only root can be two users")
@pytest.mark.parametrize(("mode", "second"), [(0o2770, (4, 4)), (0o770, (4, 4)), (0o1777, (0, 8))])
def test_two_users_fill_and_use_one_directory(mode, second, top):
    paths = write_images(top / "images", 8)
    epoch(cached(Named(paths), top / "first"))  # Another user may be unable to import our modules.
    (folder := top / "cache").mkdir()
    os.chown(folder, 0, GROUP)
    folder.chmod(mode)
    assert as_user(4001, Named(paths[:4]), folder) == (0, 4)
    assert as_user(4002, Named(paths), folder) == second
    assert as_user(4002, Named(paths), folder) == (8, 0)
