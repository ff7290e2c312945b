"""Apply `labels=` to samples. No label is mapped twice, and no object of the dataset is changed."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from robustload._faults.types import LabelError
from robustload._labels import batch, fields, origin
from robustload._labels.arrays import as_array
from robustload._labels.boxes import Boxes
from robustload._labels.classes import Classes
from robustload._labels.mask import Mask
from robustload._labels.spec import Spec, evidence_of
from robustload._labels.summary import Summary
from robustload._labels.verdict import verdict
from robustload._tree import replaced

_OWN_SPEC = "(The dataset applies {!r} itself, so its labels are only checked here.)"


class LabelChecker:
    """The specs of one loader. `labels=None` checks nothing, but still gives verdicts.

    `stacked` says that the default collation follows. It makes the same batch of ints as of 0-d
    tensors, in less time, so single ids are then delivered as ints.
    """

    def __init__(self, labels: Any, dataset: Any, *, stacked: bool = False) -> None:
        if isinstance(labels, Mapping) and not labels:
            raise ValueError("labels={} names no label: pass a spec, or None")
        specs = labels if isinstance(labels, Mapping) else {} if labels is None else {None: labels}
        self._fields = [_Field(key, spec, dataset, stacked) for key, spec in specs.items()]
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
                sample = final if key is fields.WHOLE else replaced(sample, {key: final})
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

    def __init__(self, key: Hashable, spec: Any, dataset: Any, stacked: bool) -> None:
        if not isinstance(spec, Spec):
            hint = f"; call it, as in {spec.__name__}(...)" if isinstance(spec, type) else ""
            raise TypeError(
                "labels= takes Classes, Mask, Binary, Values or Boxes, or {position or key: spec}, "
                f"not {type(spec).__name__} {spec!r:.60}{hint}"
            )
        self._strict = spec._for_output()
        """The spec that only checks, and maps and repairs nothing."""
        applied = origin.applies(dataset, key, spec)
        if len(applied) > 1 and self._strict != spec:
            raise ValueError(
                f"some parts of the dataset apply {spec!r} themselves and others do not, so their "
                "labels would be mapped twice or never. Give every part the same spec."
            )
        self.key = key
        self.spec = self._strict if True in applied else spec
        self._note = _OWN_SPEC.format(spec) if self.spec != spec else ""
        self._small = not isinstance(spec, Mask | Boxes)
        self._seen = batch.SeenIds(self.spec._table) if isinstance(self.spec, Classes) else None
        self._passed = self._refused = 0
        self._tensors: bool | None = False if stacked else None
        """Whether single ids are tensors or ints. The first decides: collation cannot mix them."""

    def convert(self, label: Any) -> Any:
        final = self.spec(label)
        self._passed += 1
        if self._seen is None or getattr(final, "ndim", 0) > 0:
            return final
        self._seen.keep(as_array(label).item(), int(final))
        if self._tensors is None:
            self._tensors = isinstance(final, torch.Tensor)
        return torch.as_tensor(final) if self._tensors else int(final)

    def explain(self, error: LabelError, targets: Summary | None) -> LabelError:
        """The spec's error again, diagnosed with what is known of the other labels."""
        self._refused += 1
        evidence = evidence_of(error)
        assert evidence is not None
        summary = evidence.summary
        if error._unknown and summary.form == "scalar":
            if targets and all(value in targets.values for value in error._unknown):
                summary.values.update(targets.values.keys())
            summary.values.update(list(self._seen or ()))
        mostly_bad = self._refused > self._passed
        return replace(evidence, note=self._note, mostly_bad=mostly_bad).error()

    def convert_all(self, samples: list[Any]) -> list[Any] | None:
        if not (self._small and samples and type(samples[0]) in (tuple, list, dict)):
            return None
        try:
            key, first = fields.find(samples[0], self.key)
            labels = [sample[key] for sample in samples]
        except (LabelError, LookupError, TypeError):
            return None
        if self._tensors is None:
            self._tensors = isinstance(first, torch.Tensor)
        if self._seen is None:
            finals = batch.as_one_array(labels, self._strict)
        else:
            finals = batch.as_ids(labels, self._seen, self._tensors)
        if finals is None:
            return None
        self._passed += len(samples)
        return samples if finals is labels else batch.with_labels(samples, key, finals)
