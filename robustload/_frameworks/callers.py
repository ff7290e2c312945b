"""Which framework is handling a loader, and for what. This is the only file that reads the stack.

Lightning, Accelerate and others rebuild a loader, fetch ahead of the loop, and use one class for
validation and for prediction, and tell the loader of none of that. A program that has only swapped
the import, or runs under `install`, has no line in which it could say so either.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, Literal

from torch.utils.data import DataLoader

from robustload._faults import classify

_LIGHTNING = ("lightning", "pytorch_lightning", "lightning_fabric")
_REBUILDING = {
    *((package, "_reinstantiate_wrapped_cls") for package in _LIGHTNING),
    ("accelerate", "prepare_data_loader"),
    ("accelerate", "skip_first_batches"),
    ("ray", "prepare_data_loader"),
}
"""The functions that make a new loader from the one that they are given."""
_ONE_AHEAD = {
    ("accelerate", "DataLoaderDispatcher.__iter__"),
    ("accelerate", "DataLoaderShard.__iter__"),
    ("timm", "PrefetchLoader.__iter__"),
    ("ray", "_WrappedDataLoader.__iter__"),
}
_TRAINERS_LOOPS = ("evaluation_loop", "get_batch_samples", "_run_epoch", "_inner_training_loop")
Use = Literal["training", "validation", "evaluation", "score", "prediction", "rows"]
"""Training, a `rules.Purpose`, or an evaluation that may or may not be final."""
_LIGHTNING_USES: dict[str, Use] = {
    "fit": "validation",
    "validate": "evaluation",
    "test": "score",
    "predict": "prediction",
}


@dataclass
class Callers:
    """What the frameworks on the stack are doing."""

    use: Use | None = None
    one_ahead: int = 0
    """How many wrappers stay one batch ahead, until the iterator has told them of its end."""
    endless: bool = False
    """One iterator serves all of timm's passes."""
    accelerate: Any = None
    """The shell that Accelerate has put round the loader."""
    trainer: Any = None
    """The `Trainer` of Hugging Face whose own loop is iterating the loader."""
    lightning_fetcher: Any = None
    lightning_fit: Any = None
    """The fit loop that is iterating, saving or restoring its training loader."""
    setting_up: bool = False
    rebuilt_by: str | None = None
    """The package that is making a new loader from another."""
    rebuilt_in: str = ""
    """Its function."""
    loaders: list[Any] = field(default_factory=list)
    """Those that this package has in hand."""
    in_trainer: bool = False
    """Hugging Face's `Trainer` is among the callers."""
    in_integration: bool = False

    @property
    def dispatches(self) -> bool:
        """Accelerate loads on one process, and deals the rows out to the others."""
        shell = self.accelerate
        return type(shell).__name__ == "DataLoaderDispatcher" and shell.state.num_processes > 1


def callers() -> Callers:
    found, in_combined, innermost = Callers(), False, True
    for module, frame in _frames():
        package = module.partition(".")[0]
        name, qualname = frame.f_code.co_name, frame.f_code.co_qualname
        found.in_integration |= module.startswith("robustload.integrations.")
        found.in_trainer |= module.startswith("transformers.trainer")
        # A loader that a callback or a metric iterates for itself is not the Trainer's.
        if innermost and package not in ("robustload", "torch", "accelerate"):
            innermost = name in ("__iter__", "__next__", "_get_iterator")
            if name in _TRAINERS_LOOPS and hasattr(frame.f_locals.get("self"), "is_in_train"):
                found.trainer, found.use = frame.f_locals["self"], _trainers_use(frame)
        if (package, name) in _REBUILDING and found.rebuilt_by is None:
            found.rebuilt_by, found.rebuilt_in = package, name
            held = (one for one in list(frame.f_locals.values()) if isinstance(one, DataLoader))
            found.loaders = list(map(inside_accelerates, held))
        elif (package, qualname) in _ONE_AHEAD:
            found.one_ahead += 1
            if package == "accelerate":
                found.accelerate = frame.f_locals["self"]
        elif (package, qualname) == ("timm", "MultiEpochsDataLoader.__iter__"):
            found.endless = True
        elif package in _LIGHTNING and (owner := frame.f_locals.get("self")) is not None:
            in_combined |= module.endswith(".combined_loader")
            if qualname.startswith("_PrefetchDataFetcher.") and found.lightning_fetcher is None:
                found.lightning_fetcher = owner
            elif module.endswith((".evaluation_loop", ".prediction_loop")) and in_combined:
                found.use = found.use or _LIGHTNING_USES.get(owner.trainer.state.fn)
            elif module.endswith(".fit_loop") and in_combined and found.use is None:
                found.lightning_fit, found.setting_up = owner, name == "setup_data"
                found.use = "training"
    return found


def _trainers_use(frame: FrameType) -> Use:
    if frame.f_code.co_name != "evaluation_loop":
        return "training"
    if frame.f_locals.get("description") == "Prediction":
        return "rows"
    return "validation" if frame.f_locals["self"].is_in_train else "evaluation"


def asked_by_protocol() -> bool:
    """Whether `isinstance` is looking for an attribute, as before Python 3.12 it does."""
    outside = (module for module, _ in _frames() if not module.startswith("robustload."))
    return next(outside, "") == "typing"


def programs_line(loader: Any) -> str:
    """`train.py:12`: the program's own line that is running, outside the loader's methods. Where
    the whole program is an installed package, its line."""
    classes = {kind.__qualname__ for kind in type(loader).__mro__}
    lines = [
        (frame.f_code.co_filename, frame.f_lineno)
        for module, frame in _frames()
        if module.partition(".")[0] not in ("robustload", "torch")
        and frame.f_code.co_qualname.rpartition(".")[0] not in classes
    ]
    own = (one for one in lines if classify.is_users(one[0]) and one[0].endswith(".py"))
    file, line = next(own, lines[0] if lines else ("?", 0))
    with suppress(OSError):  # the working directory may be gone
        file = file.removeprefix(os.getcwd() + os.sep)
    return f"{file}:{line}"


def _frames() -> Iterator[tuple[str, FrameType]]:
    """Each frame's module and the frame, innermost first."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        yield str(frame.f_globals.get("__name__")), frame
        frame = frame.f_back


def inside_accelerates(loader: Any) -> Any:
    """The loader that does the work, where `loader` is the shell that Accelerate puts round one."""
    return vars(loader).get("base_dataloader", loader)
