"""`robustload run` as a launcher. Most programs here import no torch, and so start at once."""

import json
import os
import shlex
import signal
import subprocess
import sys
import textwrap

import psutil
import pytest
import torch
from support.frameworks import write_pictures
from support.loader import records

from robustload import Boxes, Classes, Mask, Values
from robustload._cli import main
from robustload._faults import advice
from robustload._loader.options import NAMES
from robustload._run import label_spec

pytestmark = pytest.mark.slow

RUN = [sys.executable, "-m", "robustload", "run"]
posix = pytest.mark.skipif(os.name != "posix", reason="needs signals")


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda text, name="train.py": (tmp_path / name).write_text(textwrap.dedent(text))


def run(*words, **options):
    return subprocess.run([*RUN, *words], capture_output=True, text=True, **options)


@pytest.mark.parametrize("program", [["train.py"], ["-m", "train"]], ids=["script", "module"])
def test_a_program_without_torch_sees_what_it_sees_under_python(script, program):
    script("""
        import sys
        print(__name__, sys.argv, sys.path, sorted(sys.modules), input())
        sys.exit(7)
    """)
    words = [*program, "--retries", "x", "-m", "a b", "--", "-h"]
    plain = subprocess.run([sys.executable, *words], capture_output=True, text=True, input="in")
    ours = run("--retries", "1", *words, input="in")
    assert (ours.returncode, ours.stdout) == (7, plain.stdout)
    assert ours.stderr == "robustload run: no DataLoader was protected.\n"


def test_neither_the_launcher_nor_install_imports_torch():
    code = (
        "import sys, robustload._cli.run; robustload.install(); "
        "print({'torch', 'numpy', 'PIL'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_the_users_own_sitecustomize_still_runs(script, tmp_path, monkeypatch):
    script("mine = 'ran'", "sitecustomize.py")
    script("import sys; print(sys.modules['sitecustomize'].mine)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    assert run("train.py").stdout == "ran\n"


def test_spawned_workers_and_child_processes_are_protected_and_summed_up(script, tmp_path):
    write_pictures(tmp_path / "pictures")
    script("""
        import os, subprocess, sys

        if __name__ == "__main__" and len(sys.argv) == 1:
            os.chdir("pictures")
            sys.exit(subprocess.call([sys.executable, "../train.py", "child"]))

        import torch
        from PIL import Image

        class Pictures:
            def __len__(self):
                return 32

            def __getitem__(self, index):
                return Image.open(f"{index:03}.png").convert("L").width

        if __name__ == "__main__":
            options = {"num_workers": 1, "multiprocessing_context": "spawn"}
            print(sum(map(len, torch.utils.data.DataLoader(Pictures(), 4, **options))), flush=True)
            os._exit(3)
    """)
    ours = run("--quarantine-dir", "q", "--on-error", "skip", "train.py")
    assert (ours.returncode, ours.stdout) == (3, "31\n"), ours.stderr
    summary = ours.stderr[ours.stderr.index("robustload run: 1 skipped") :]
    assert "  sample 18 ('018.png') skipped: " in summary
    assert f"`robustload report` on {str(tmp_path / 'q')!r}" in summary
    assert records(tmp_path / "q", "entries")


def test_the_summary_has_the_faults_that_a_robust_dataset_meets_in_a_worker(script):
    script("""
        import robustload, torch

        class Data(list):
            def __getitem__(self, index):
                return 1 / index

        if __name__ == "__main__":
            data = robustload.RobustDataset(Data(range(9)), max_bad=1, on_error="replace")
            list(torch.utils.data.DataLoader(data, 3, num_workers=1))
    """)
    ours = run("train.py")
    assert "robustload run: 1 replaced.\n  sample 0 replaced: ZeroDivisionError" in ours.stderr


def test_advice_names_the_flag(script):
    script("""
        import torch

        class Data(list):
            def __getitem__(self, index):
                return 1 / index

        list(torch.utils.data.DataLoader(Data(range(9))))
    """)
    ours = run("--max-bad", "0", "--on-error", "skip", "--no-rescue", "train.py")
    assert ours.returncode == 1
    assert "increase `robustload run --max-bad`" in ours.stderr
    assert "max_bad=" not in ours.stderr and "When it died" not in ours.stderr
    assert "robustload run: 1 raised." in ours.stderr


@pytest.fixture
def waiting(script):
    """A launcher in a process group of its own, whose program counts signals for a second."""
    script("""
        import os, signal, time

        heard = []
        signal.signal(signal.SIGINT, lambda *_: heard.append(time.monotonic()))
        time.sleep(0.3)
        print(os.getpid(), flush=True)
        while not heard or time.monotonic() < heard[0] + 1:
            time.sleep(0.01)
        print(len(heard))
    """)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*RUN, "train.py"], start_new_session=True, **pipes) as launcher:
        yield launcher, psutil.Process(int(launcher.stdout.readline()))
        launcher.kill()


@posix
@pytest.mark.parametrize("send", ["kill", "killpg"])
def test_the_program_gets_one_interrupt_whoever_is_sent_it(waiting, send):
    launcher, _ = waiting
    getattr(os, send)(launcher.pid, signal.SIGINT)
    assert (launcher.communicate(timeout=30)[0], launcher.returncode) == ("1\n", 0)


@posix
def test_sigterm_ends_the_program_and_then_the_launcher_after_its_summary(waiting):
    launcher, program = waiting
    launcher.terminate()
    assert "robustload run:" in launcher.communicate(timeout=30)[1]
    assert (launcher.returncode, program.is_running()) == (-signal.SIGTERM, False)


def test_the_program_does_not_outlive_a_launcher_that_is_killed(waiting):
    launcher, _ = waiting
    launcher.kill()
    assert launcher.communicate(timeout=30)[0] == ""  # the program held this pipe open


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "name a script"),
        (["absent.py"], "absent.py is neither a file nor a command"),
        (["--max-bad", "2.5", "train.py"], "--max-bad: max_bad must be"),
        (["--cache", "robustload", "train.py"], "write --cache=true robustload"),
        (["--on-error", "ignore", "train.py"], "--on-error: "),
        (["--value-range", "4095", "0", "train.py"], "--value-range: give two numbers"),
        (["--value-range", "4095", "train.py", "train.py"], "--value-range: give two numbers"),
        (["--labels", "10", "train.py"], "is no label spec"),
        (["--labels", "Classes(10", "train.py"], "is no Python"),
        (["--labels", "Classes(print('started'))", "train.py"], "cannot be part of a spec"),
        (["--labels", "Classes(3).__class__", "train.py"], "cannot be part of a spec"),
        (["--labels", "Binary(missing=7)", "train.py"], "missing must be from 0 to 1"),
    ],
)
def test_bad_usage_is_refused_before_the_program_starts(script, words, message, capfd):
    script("print('started')")
    assert main(["run", *words]) == 2
    output = capfd.readouterr()
    assert (output.out, message in output.err) == ("", True)


def test_every_option_that_is_a_plain_value_has_a_flag(capsys):
    with pytest.raises(SystemExit):
        main(["run", "--help"])
    text = capsys.readouterr().out
    assert [name for name in NAMES if f"--{name.replace('_', '-')}" not in text] == ["on_fault"]


@pytest.mark.parametrize(
    ("words", "options"),
    [
        (["--value-range", "-1000", "3000"], {"value_range": [-1000, 3000]}),
        (["--value-range", "(0, 0.5)", "--no-fuse"], {"value_range": [0, 0.5], "fuse": False}),
        (
            ["--value-range=0,4095", "--equal-steps"],
            {"value_range": [0, 4095], "equal_steps": True},
        ),
        (["--equal-steps", "pad", "--isolate"], {"equal_steps": "pad", "isolate": True}),
        (["--cache", "--max-bad", "none"], {"cache": True, "max_bad": None}),
    ],
)
def test_flags_take_their_own_values_and_leave_the_program_its_words(script, words, options, capfd):
    script("import os, sys; print(os.environ['ROBUSTLOAD_RUN']); print(sys.argv[1:])")
    assert main(["run", *words, "python", "train.py", "--cache", "x.py"]) == 0
    settings, arguments = capfd.readouterr().out.splitlines()
    assert (json.loads(settings)["options"], arguments) == (options, "['--cache', 'x.py']")


@pytest.mark.parametrize(
    "spec",
    [
        Classes(range(1, 4), ignore_index=-100),
        Classes(["a) b", "it's"]),
        Mask([(0, 0, 0), (255, 0, 0)]),
        Mask({0: 0, 255: 1}, scale=255, tolerance=0.5),
        Values(dtype=torch.float64),
        Boxes(3, background=False),
    ],
    ids=repr,
)
@posix
def test_a_spec_that_a_message_advises_can_be_pasted_as_a_flag(spec):
    message = advice.with_flags(f"Use labels={spec!r} (or not).")
    flag, text = shlex.split(message.removeprefix("Use `").removesuffix("` (or not)."))
    assert (flag, label_spec.parse(text)) == ("--labels", spec)
    assert label_spec.parse(f"{{'mask': robustload.{spec!r}}}") == {"mask": spec}


def test_a_compose_is_fused_under_run_and_install_unless_that_is_turned_off(script):
    script("""
        import robustload, torch, torchvision.transforms as T

        def is_fused():
            data = torchvision.datasets.FakeData(2, (3, 8, 8), transform=T.Compose([T.ToTensor()]))
            list(loader := torch.utils.data.DataLoader(data, 2, num_workers=1))
            return loader.stats.fuse is not None

        if __name__ == "__main__":
            import torchvision

            print(is_fused())
            for fuse in (True, False):
                with robustload.install(fuse=fuse):
                    print(is_fused())
    """)
    assert run("train.py").stdout.split() == ["True", "True", "False"]
    assert run("--no-fuse", "train.py").stdout.split() == ["False", "True", "False"]
