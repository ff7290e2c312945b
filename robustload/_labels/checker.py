"""Apply `labels=` to samples. No label is mapped twice, and no object of the dataset is changed."""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from operator import attrgetter, countOf, itemgetter
from typing import Any

import numpy as np
import torch

from robustload._faults.types import LabelError
from robustload._labels import fields, origin
from robustload._labels.arrays import Misfit, as_array, plain
from robustload._labels.boxes import Boxes
from robustload._labels.classes import Classes
from robustload._labels.mask import Mask
from robustload._labels.spec import Spec, evidence_of
from robustload._labels.summary import Summary
from robustload._labels.table import Table
from robustload._labels.verdict import verdict

_MOST_SEEN = 4096
_OWN_SPEC = "(The dataset applies {!r} itself, so its labels are only checked here.)"
_LARGEST_STACKED = 4096
_SINGLE = {int, bool, float, str, np.str_, *(np.dtype(code).type for code in "?bBhHiIlLqQfd")}
_dtype = attrgetter("dtype")
_dtype_and_shape = attrgetter("dtype", "shape")


class LabelChecker:
    """The specs of one loader. `labels=None` checks nothing, but still gives verdicts."""

    def __init__(self, labels: Any, dataset: Any) -> None:
        if isinstance(labels, Mapping) and not labels:
            raise ValueError("labels={} names no label: pass a spec, or None")
        specs = labels if isinstance(labels, Mapping) else {} if labels is None else {None: labels}
        self._fields = [_Field(key, spec, dataset) for key, spec in specs.items()]
        classes = any(isinstance(field.spec, Classes) for field in self._fields)
        self._targets = origin.summary_of_targets(dataset) if classes else None

    def check(self, sample: Any) -> Any:
        """The sample with its labels in final form."""
        for field in self._fields:
            key, label = fields.find(sample, field.key, boxes=isinstance(field.spec, Boxes))
            try:
                final = field.convert(label)
            except LabelError as error:
                raise field.explain(error, self._targets) from None
            if final is not label:
                sample = fields.replaced(sample, {key: final})
        return sample

    def check_all(self, samples: list[Any]) -> list[Any] | None:
        """The checked samples, or `None` where each needs `check`."""
        for field in self._fields:
            if (checked := field.convert_all(samples)) is None:
                return None
            samples = checked
        return samples

    def verdict(self, errors: Sequence[LabelError], *, final: bool) -> LabelError | None:
        """The error that stops the run, if the label errors so far call for it."""
        return verdict(errors, self._targets, final)


class _Field:
    """One spec, and what this process has seen of the labels that it applies to."""

    def __init__(self, key: Hashable, spec: Any, dataset: Any) -> None:
        if not isinstance(spec, Spec):
            hint = f"; call it, as in {spec.__name__}(...)" if isinstance(spec, type) else ""
            raise TypeError(
                "labels= takes Classes, Mask, Binary, Values or Boxes, or {position or key: spec}, "
                f"not {type(spec).__name__} {spec!r:.60}{hint}"
            )
        self._strict = spec._for_output()
        """It maps and repairs nothing."""
        applied = origin.applies(dataset, key, spec)
        if len(applied) > 1 and self._strict != spec:
            raise ValueError(
                f"some parts of the dataset apply {spec!r} themselves and others do not, so their "
                "labels would be mapped twice or never. Give every part the same spec."
            )
        self.key = key
        self.spec = self._strict if True in applied else spec
        self._table = self.spec._table if isinstance(self.spec, Classes) else None
        self.note = _OWN_SPEC.format(spec) if self.spec != spec else ""
        self.passed = self.refused = 0
        self.seen: dict[Any, int] = {}
        """The single raw values that have passed, and their ids."""
        self.as_tensor: bool | None = None
        """Whether single ids are tensors or ints. The first decides: collation cannot mix them."""

    def convert(self, label: Any) -> Any:
        final = self.spec(label)
        self.passed += 1
        if self._table is not None and not getattr(final, "ndim", 0):
            if len(self.seen) < _MOST_SEEN:
                self.seen[plain(as_array(label).item())] = int(final)
            if self.as_tensor is None:
                self.as_tensor = isinstance(final, torch.Tensor)
            return torch.as_tensor(final) if self.as_tensor else int(final)
        return final

    def explain(self, error: LabelError, targets: Summary | None) -> LabelError:
        """The spec's error again, diagnosed with what is known of the other labels."""
        self.refused += 1
        evidence = evidence_of(error)
        assert evidence is not None
        summary = evidence.summary
        if error._unknown and summary.form == "scalar":
            if targets and all(value in targets.values for value in error._unknown):
                summary.values.update(targets.values.keys())
            summary.values.update(self.seen.keys())
        mostly_bad = self.refused > self.passed
        return replace(evidence, note=self.note, mostly_bad=mostly_bad).error(error._unknown)

    def convert_all(self, samples: list[Any]) -> list[Any] | None:
        """The fast way, for small labels in samples that are alike.

        It loops in C wherever it can, since a whole batch may take only a few microseconds.
        """
        if not samples or isinstance(self.spec, Mask | Boxes):
            return None
        form = type(samples[0])
        if form not in (tuple, list, dict) or countOf(map(type, samples), form) < len(samples):
            return None
        try:
            key = fields.find(samples[0], self.key)[0]
            labels = [sample[key] for sample in samples]
        except (LookupError, LabelError):
            return None
        final = self._all_ids(labels, self._table) if self._table else self._all_numbers(labels)
        if final is None:
            return None
        self.passed += len(samples)
        if final is labels:
            return samples
        if form is tuple and key == 1 and countOf(map(len, samples), 2) == len(samples):
            return list(zip(map(itemgetter(0), samples), final, strict=True))
        return [fields.replaced(s, {key: label}) for s, label in zip(samples, final, strict=True)]

    def _all_ids(self, labels: list[Any], table: Table) -> Iterable[Any] | None:
        kinds = set(map(type, labels))
        tensors = kinds == {torch.Tensor}
        if self.as_tensor not in (None, tensors):
            return None
        raws, ready = labels, kinds == {int}
        if tensors:
            if labels[0].ndim:
                return None
            ready = countOf(map(_dtype, labels), torch.int64) == len(labels)
            raws = list(map(torch.Tensor.tolist, labels))
            kinds = set(map(type, raws))
        if not kinds <= _SINGLE:
            return None
        self.as_tensor = tensors
        ids = self.seen
        if not ids.keys() >= (distinct := set(raws)):
            ids = {raw: id_ for raw in distinct if (id_ := table.id_of(plain(raw))) is not None}
            if len(self.seen) < _MOST_SEEN:
                self.seen.update({plain(raw): id_ for raw, id_ in ids.items()})
            if len(ids) < len(distinct):
                return None
        if ready and table.mapping is None:
            return labels
        final = map(ids.__getitem__, raws)
        return torch.tensor(list(final)).unbind() if tensors else final

    def _all_numbers(self, labels: list[Any]) -> Iterable[Any] | None:
        """Convert the labels as one array, where stacking them changes no dtype."""
        kinds = set(map(type, labels))
        arrays = kinds in ({torch.Tensor}, {np.ndarray})
        if len(kinds) > 1 or not (arrays or kinds <= _SINGLE):
            return None
        if arrays:
            forms = set(map(_dtype_and_shape, labels))
            if len(forms) > 1 or math.prod(labels[0].shape) > _LARGEST_STACKED:
                return None
        stacked = torch.stack(labels) if kinds == {torch.Tensor} else labels
        try:
            return tuple(self._strict._convert(stacked).unbind())
        except Misfit:
            return None
