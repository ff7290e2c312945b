"""The settings of one pass over the data: the user's options, and what the pass is for."""

from typing import Literal, NamedTuple

Form = Literal["labelled", "named", "other"]
"""What a dataset's samples are: an input with real labels, an input and its name, or neither."""
Purpose = Literal[
    "validation",  # a part of training
    "score",  # a final evaluation
    "prediction",
    "rows",  # a prediction whose outputs are returned without the samples' names
]
"""What a framework is using a loader for."""


class Rules(NamedTuple):
    on_error: Literal["auto", "replace", "skip", "raise"] = "auto"
    retries: int = 2
    rescue: bool = True
    max_bad: float | None = 0.01
    timeout: float | None = None
    caller: str = "DataLoader"
    """The function or command through which the user sets these, for advice."""
    stream: bool = False
    fixed: bool = False
    """The samples come in an order that the program may count on."""
    order_guessed: bool = False
    """The user's own sampler is taken for shuffled, by the look of its code."""
    trained_on: frozenset[str] = frozenset()
    """The keys in the batches of this process's training."""
    trains: bool = True
    """Gradients are on, or a shuffled loader has run."""
    purpose: Purpose | None = None
    keep: Literal["nothing", "steps", "rows"] = "nothing"
    """What a loss must not change: the number of batches among ranks, or their sizes too."""
    independent: bool = False
    """Each sample is a job of its own, so that all may fail."""
    format_1: bool = False
    """The epoch goes on from a state of format 1, and its batches are to stay as they were then."""
    formerly: Literal["replace", "skip"] | None = None
    """What `"auto"` then did about a lost sample, unless that gave wrong results."""

    @property
    def strict(self) -> bool:
        """Any loss stops the run. The user may catch that, and go on with the next batch."""
        return self.on_error == "raise"
