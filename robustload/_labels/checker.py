"""Apply `labels=` to samples. No label is mapped twice, and no object of the dataset is changed."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from operator import attrgetter, itemgetter
from typing import Any

import numpy as np
import torch

from robustload._faults.types import LabelError
from robustload._labels import fields, origin
from robustload._labels.arrays import as_array, plain
from robustload._labels.boxes import Boxes
from robustload._labels.classes import Classes
from robustload._labels.spec import Spec, evidence_of
from robustload._labels.summary import Summary
from robustload._labels.verdict import verdict

_MOST_SEEN = 4096
_OWN_SPEC = "(The dataset applies {!r} itself, so its labels are only checked here.)"
_tensor_form = attrgetter("dtype", "ndim")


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
        applied = origin.applies(dataset, key, spec)
        if len(applied) > 1 and spec._for_output() != spec:
            raise ValueError(
                f"some parts of the dataset apply {spec!r} themselves and others do not, so their "
                "labels would be mapped twice or never. Give every part the same spec."
            )
        self.key = key
        self.spec = spec._for_output() if True in applied else spec
        self.note = _OWN_SPEC.format(spec) if self.spec != spec else ""
        self.passed = self.refused = 0
        self.seen: dict[Any, int] = {}
        """The single raw values that have passed, and their ids."""
        self.as_tensor: bool | None = None
        """Whether single ids are tensors or ints. The first decides: collation cannot mix them."""

    def convert(self, label: Any) -> Any:
        final = self.spec(label)
        self.passed += 1
        if isinstance(self.spec, Classes) and not getattr(final, "ndim", 0):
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
        """The fast way for `Classes`, where samples are alike and each has a single raw value."""
        spec = self.spec
        if not isinstance(spec, Classes) or set(map(type, samples)) not in _PLAIN_SAMPLES:
            return None
        try:
            key = self.key
            if key is None:
                key = fields.find(samples[0], None)[0]
            labels = list(map(itemgetter(key), samples))
        except (LookupError, TypeError, LabelError):
            return None
        kinds = set(map(type, labels))
        tensors = kinds == {torch.Tensor}
        if tensors:
            if set(map(_tensor_form, labels)) != {(torch.int64, 0)}:
                return None
            labels = list(map(torch.Tensor.item, labels))
        elif not kinds <= _PLAIN_LABELS:
            return None
        if self.as_tensor is None:
            self.as_tensor = tensors
        if self.as_tensor != tensors:
            return None
        table = spec._table
        ids = self.seen
        if fresh := set(labels).difference(ids):
            found = {raw: table.id_of(plain(raw)) for raw in fresh}
            if None in found.values():
                return None
            if len(ids) >= _MOST_SEEN:
                ids = ids.copy()
            ids.update(found)
        self.passed += len(samples)
        if table.mapping is None and (tensors or kinds == {int}):
            return samples
        final = [ids[raw] for raw in labels]
        finals = torch.tensor(final).unbind() if tensors else final
        return [fields.replaced(s, {key: id_}) for s, id_ in zip(samples, finals, strict=True)]


_PLAIN_SAMPLES = ({tuple}, {list}, {dict})
_PLAIN_LABELS = {int, bool, str, np.int64, np.int32, np.uint8}
