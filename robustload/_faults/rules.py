"""The user's settings for one pass over the data, and what they make of a lost sample's place."""

import math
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
Treatment = Literal["replace", "skip", "stop"]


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

    @property
    def strict(self) -> bool:
        """Any loss stops the run. The user may catch that, and go on with the next batch."""
        return self.on_error == "raise"

    @property
    def needs_form(self) -> bool:
        """`treatment` depends on what the samples are."""
        return self.on_error == "auto" and self.fixed

    @property
    def may_repeat(self) -> bool:
        """A good sample may be needed in a lost one's place."""
        return any(self.repeats(form, whole=True) for form in ("labelled", "named"))

    def treatment(self, form: Form | None) -> Treatment:
        """`form` is `None` where no sample has loaded."""
        if self.on_error != "auto":
            return "stop" if self.on_error == "raise" else self.on_error
        if not self.fixed:
            return "replace"  # nobody counts on a position
        if form == "named" and self.purpose != "rows":
            return "skip"  # each output still carries its name
        # A repeat shifts no row, and keeps `len(loader)` and `len(dataset)` true as divisors.
        in_training = self.purpose is None and self.trains and form in ("labelled", None)
        return "replace" if in_training or self.purpose == "validation" else "stop"

    def repeats(self, form: Form | None, *, whole: bool) -> bool:
        """Whether a copy of a good sample fills a lost one's place. Otherwise the batch closes up.
        `whole` says that the batch has no good sample."""
        treatment = self.treatment(form)
        if treatment == "stop":
            return False
        if self.stream:  # closing up takes the next sample, which is as good as any substitute
            return self.keep != "nothing" or (treatment == "replace" and self.fixed)
        return treatment == "replace" or self.keep == "rows" or (self.keep == "steps" and whole)

    def allowance(self, samples: int, *, counted_so_far: bool = False) -> float:
        """How many distinct samples may be lost, of `samples` in all or of those seen so far."""
        max_bad = self.max_bad
        if max_bad is None:
            return math.inf
        if isinstance(max_bad, int) or max_bad == 0:
            return max_bad
        share = math.floor(max_bad * samples + 1e-9)
        if counted_so_far:
            return max(share, 10)
        return max(min(max(share, min(10, math.ceil(samples / 4))), samples - 1), min(samples, 1))
