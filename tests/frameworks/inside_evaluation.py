"""No framework returns shifted or doubled rows, on any number of ranks, however it is protected."""

import contextlib
import os

import accelerate
import lightning
import numpy as np
import pytest
import torch
import transformers
from support.frameworks import (
    RANK,
    RANKS,
    Pictures,
    Stream,
    flat,
    from_all_ranks,
    numbers,
    write_pictures,
)
from torch.utils.data import DistributedSampler

import robustload
from robustload._loader import setting
from robustload._run import VARIABLE
from robustload.integrations.accelerate import Accelerator
from robustload.integrations.transformers import Trainer

COUNT, BATCH = 31, 5
LOST = (3, 18, 30)
"""On one rank the last of them is a whole batch."""
GOOD = [number for number in range(COUNT) if number not in LOST]
EVERY_RANKS_FIRST_BATCH = (0, 1, 2, 6, 11)
STOP = r"(?s)\.png.*fixed order.*on.error"


class Protection:
    """Makes what a program makes, with the import swapped or with torch's and the stock classes."""

    def __init__(self, swapped, stack):
        self.swapped, self._stack = swapped, stack

    def _options(self, options):
        if options and not self.swapped:
            self._stack.enter_context(robustload.install(**options))
        return options if self.swapped else {}

    def loader(self, data, size=BATCH, sampler=None, **options):
        kind = robustload.DataLoader if self.swapped else torch.utils.data.DataLoader
        return kind(data, size, sampler=sampler, **self._options(options))

    def accelerator(self, **options):
        kind = Accelerator if self.swapped else accelerate.Accelerator
        return kind(cpu=True, dataloader_config=accelerate.DataLoaderConfiguration(**options))

    def trainer(self, folder, data, arguments=None, **options):
        """Its `scored` has the predictions that `compute_metrics` got each time."""
        arguments = transformers.TrainingArguments(
            folder / "output",
            use_cpu=True,
            ddp_backend="gloo" if RANKS > 1 else None,
            per_device_train_batch_size=BATCH,
            per_device_eval_batch_size=BATCH,
            max_steps=2,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            **arguments or {},
        )

        def score(outputs):
            predictions, labels = map(in_one_array, outputs)
            assert (labels == np.nan_to_num(predictions % 2, nan=-100)).all()
            trainer.scored.append(predictions.tolist())
            return {}

        kind = Trainer if self.swapped else transformers.Trainer
        data = {"train_dataset": data, "eval_dataset": data, "compute_metrics": score}
        trainer = kind(Reader(), arguments, **data, **self._options(options))
        trainer.scored = []
        return trainer


@pytest.fixture(params=["import swap", "run" if VARIABLE in os.environ else "install"])
def protection(request, monkeypatch, process_group):
    monkeypatch.setattr(setting, "has_shuffled", False)
    with contextlib.ExitStack() as stack:
        if request.param == "install":
            stack.enter_context(robustload.install())
        yield Protection(request.param == "import swap", stack)


class Samples(Pictures):
    def __init__(self, paths, form):
        super().__init__(paths, segfault=None)
        self.form = form

    def sample_path(self, index):
        return self.paths[index]

    def __getitem__(self, index):
        sample = super().__getitem__(index)
        beside = {"labelled": sample, "named": {"id": index}, "bare": {}}[self.form]
        return {"pixel_values": sample["pixel_values"], **beside}


@pytest.fixture(scope="module")
def samples(process_group, tmp_path_factory):
    folder = tmp_path_factory.mktemp("samples")
    both = (LOST, EVERY_RANKS_FIRST_BATCH)
    paths = {lost: write_pictures(folder / str(len(lost)), COUNT, lost) for lost in both}
    return lambda form, lost=LOST: Samples(paths[lost], form)


def in_one_array(parts):
    is_nested = isinstance(parts, list)
    return np.concatenate([[], *map(in_one_array, parts)]) if is_nested else parts.reshape(-1)


def outputs_for(batch):
    return torch.tensor(numbers(batch), dtype=torch.float32)


def assert_one_row_each(rows):
    assert rows.ok.nonzero().flatten().tolist() == rows.values[rows.ok].tolist() == GOOD
    assert len(rows.values) == COUNT
    assert rows.values[~rows.ok].isnan().all()
    assert rows.paths[LOST[0]].endswith("003.png")


def assert_in_place(seen, places=range(COUNT)):
    assert len(seen) == len(places)
    assert [place for place, one in zip(places, seen, strict=True) if one != place] == [
        place for place in places if place in LOST
    ]


@pytest.mark.parametrize("size", [1, BATCH])
def test_gather_gives_every_rank_one_row_for_each_sample(protection, samples, size):
    data = samples("bare")
    sampler = DistributedSampler(data, RANKS, RANK, shuffle=False)
    loader = protection.loader(data, size, sampler, on_error="skip")
    assert_one_row_each(loader.gather(map(outputs_for, loader)))


# Accelerate

WAYS = {
    "sharded": {},
    "sharded and split": {"split_batches": True},
    "dispatched": {"dispatch_batches": True},
    "dispatched and split": {"dispatch_batches": True, "split_batches": True},
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("form", "options"), [("labelled", {}), ("named", {}), ("bare", None)])
def test_gather_for_metrics_gives_each_good_sample_once(protection, samples, way, form, options):
    size = 6 if "split" in way else BATCH
    options = {"on_error": "skip"} if options is None else options
    loader = protection.loader(samples(form), size, **options)
    accelerator = protection.accelerator(**WAYS[way])
    prepared, gather = accelerator.prepare(loader), accelerator.gather_for_metrics
    outputs, tensors, fields, objects = [], [], [], []
    for batch in prepared:
        outputs.append(output := outputs_for(batch))
        tensors += gather((output, 2 * output))[0].tolist()
        fields += gather({"output": output, "loss": output.mean()[None]})["output"].tolist()
        objects += map(int, gather([str(number) for number in numbers(batch)]))
    assert tensors == fields == objects == GOOD
    assert_one_row_each(prepared.gather(outputs))
    assert_one_row_each(loader.gather(outputs))


def test_gather_for_metrics_gives_each_good_sample_of_a_stream_once(protection, samples):
    accelerator = protection.accelerator(split_batches=True)
    loader = accelerator.prepare(protection.loader(Stream(samples("named")), 6))
    with torch.no_grad():
        assert flat(numbers(accelerator.gather_for_metrics(batch)) for batch in loader) == GOOD


def test_objects_are_gathered_from_batches_of_unequal_sizes(protection, samples):
    data = torch.utils.data.Subset(samples("named"), range(RANKS * BATCH - 1))
    accelerator = protection.accelerator(even_batches=False)
    for batch in (loader := accelerator.prepare(protection.loader(data))):
        gathered = accelerator.gather_for_metrics(numbers(batch), use_gather_object=True)
    assert (len(loader), gathered) == (1, [number for number in GOOD if number < len(data)])


def test_a_prediction_under_accelerate_stops(protection, samples):
    loader = protection.loader(samples("bare", EVERY_RANKS_FIRST_BATCH))
    with pytest.raises(OSError, match=STOP):
        list(protection.accelerator().prepare(loader))


# Hugging Face's Trainer


class Reader(torch.nn.Module):
    """Predicts a picture's number."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def forward(self, pixel_values, labels=None):
        logits = {"logits": outputs_for({"pixel_values": pixel_values})[:, None]}
        return logits if labels is None else {"loss": self.weight * 2, **logits}


@pytest.mark.parametrize(
    ("method", "form"), [("predict", "named"), ("predict", "labelled"), ("evaluate", "labelled")]
)
def test_a_trainers_prediction_or_final_score_stops(protection, samples, folder, method, form):
    data = samples(form, EVERY_RANKS_FIRST_BATCH)
    with pytest.raises(OSError, match=f"{STOP}.*NaN in its row"):
        getattr(protection.trainer(folder, data), method)(data)


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"accelerator_config": {"dispatch_batches": True}},
        {"eval_use_gather_object": True, "eval_do_concat_batches": False},
    ],
    ids=["sharded", "dispatched", "as objects"],
)
def test_a_trainer_that_skips_keeps_every_row_in_its_place(protection, samples, folder, arguments):
    trainer = protection.trainer(folder, samples("labelled"), arguments, on_error="skip")
    for form in ("labelled", "bare"):
        rows = in_one_array(trainer.predict(samples(form)).predictions)
        expected = [np.nan if number in LOST else number for number in range(COUNT)]
        np.testing.assert_equal(rows, expected)
    trainer.evaluate()
    assert trainer.scored[-1] == GOOD


def test_a_trainer_that_skips_keeps_a_streams_rows_in_their_places(protection, samples, folder):
    trainer = protection.trainer(folder, Stream(samples("labelled")), on_error="skip")
    rows = trainer.predict(Stream(samples("bare"))).predictions.reshape(-1)
    np.testing.assert_equal(rows, [np.nan if number in LOST else number for number in range(COUNT)])
    trainer.evaluate()
    assert trainer.scored == [GOOD]


def test_a_trainers_validation_goes_on_in_place_and_its_prediction_still_stops(
    protection, samples, folder
):
    steps = {"eval_strategy": "steps", "eval_steps": 1, "eval_on_start": True}
    trainer = protection.trainer(folder, samples("labelled"), steps)
    trainer.train()
    trainer.evaluate()
    assert len(trainer.scored) == 4
    for scored in trainer.scored:
        assert_in_place(scored)
    with pytest.raises(OSError, match=STOP):
        trainer.predict(samples("labelled", EVERY_RANKS_FIRST_BATCH))


def test_a_loader_in_a_trainers_callback_is_no_validation(protection, samples, folder):
    class Embed(transformers.TrainerCallback):
        def on_evaluate(self, *_, **__):
            list(protection.loader(samples("bare")))

    trainer = protection.trainer(folder, samples("labelled"), {"eval_on_start": True})
    trainer.add_callback(Embed)
    with pytest.raises(OSError, match=STOP):
        trainer.train()


# Lightning


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.passes = torch.nn.Parameter(torch.ones(())), []

    def training_step(self, batch):
        return self.weight * 2

    def on_validation_start(self):
        self.passes.append([])

    def validation_step(self, batch):
        self.passes[-1].append(outputs_for(batch))

    def predict_step(self, batch):
        return outputs_for(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())

    on_test_start, test_step = on_validation_start, validation_step


def lightnings_trainer():
    return lightning.Trainer(
        accelerator="cpu",
        devices=RANKS,
        max_epochs=1,
        num_sanity_val_steps=-1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )


@pytest.mark.parametrize("method", ["predict", "test", "validate"])
def test_lightnings_prediction_or_final_score_stops(protection, samples, method):
    loader = protection.loader(samples("labelled", EVERY_RANKS_FIRST_BATCH))
    with pytest.raises(OSError, match=STOP):
        getattr(lightnings_trainer(), method)(Module(), loader)


@pytest.mark.parametrize("size", [1, BATCH])
@pytest.mark.parametrize("method", ["predict", "test", "validate"])
def test_gather_works_on_a_loader_that_lightning_has_rebuilt(protection, samples, method, size):
    loader, module = protection.loader(samples("labelled"), size, on_error="skip"), Module()
    returned = getattr(lightnings_trainer(), method)(module, loader)
    assert_one_row_each(loader.gather(returned if method == "predict" else module.passes[0]))
    assert loader.stats.samples >= len(GOOD) // RANKS - len(LOST)


def test_lightning_predicts_each_named_sample_once(protection, samples):
    outputs = lightnings_trainer().predict(Module(), protection.loader(samples("named")))
    assert sorted(flat(from_all_ranks(torch.cat(outputs).tolist()))) == GOOD


def test_lightning_fits_in_fixed_order_and_validates_in_place_and_its_test_still_stops(
    protection, samples
):
    trainer, module = lightnings_trainer(), Module()
    validation = protection.loader(samples("labelled"))
    trainer.fit(module, protection.loader(samples("bare")), validation)
    trainer.validate(module, validation)
    assert len(module.passes) == 3
    for outputs in module.passes:
        places = list(DistributedSampler(range(COUNT), RANKS, RANK, shuffle=False))
        assert_in_place(torch.cat(outputs).tolist(), places)
    with pytest.raises(OSError, match=STOP):
        trainer.test(module, protection.loader(samples("labelled", EVERY_RANKS_FIRST_BATCH)))
