"""Lightning, with as many processes as there are ranks."""

import contextlib
import csv
from pathlib import Path

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import BasePredictionWriter, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from support.frameworks import (
    BOTH_LOST,
    GOOD,
    RANK,
    RANKS,
    Pictures,
    Stream,
    flat,
    from_all_ranks,
    loss_of,
    lost_on_any_rank,
    numbers,
    on_record,
    one_process,
    tiny_model,
    with_noise,
)

import robustload
from robustload import DataLoader

BATCH, STEPS, EPOCHS = 8 // RANKS, 4, 3
WORKERS = [{"num_workers": 1}, {}, {"num_workers": 2, "persistent_workers": True}]


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.seen = tiny_model(), []

    def training_step(self, batch):
        self.seen.append((self.current_epoch, *with_noise(batch)))
        return loss_of(self.net, batch)

    def validation_step(self, batch):
        pass

    def predict_step(self, batch):
        return numbers(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def trainer(checkpoints=None, max_epochs=EPOCHS, logger=False, **options):
    return lightning.Trainer(
        accelerator="cpu",
        devices=RANKS,
        max_epochs=max_epochs,
        logger=logger,
        callbacks=checkpoints,
        enable_checkpointing=checkpoints is not None,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )


def fit(loader, validation=None, resume=None, **options):
    model = Model()
    trainer(**options).fit(model, loader, validation, ckpt_path=resume)
    return model.seen


def assert_resumes(folder, make_loader, saving, validation=None, **options):
    """From every checkpoint but the last, a new fit sees what the unbroken one saw."""
    checkpoints = ModelCheckpoint(folder / "saved", "{step}", save_top_k=-1, **saving)
    unbroken = fit(make_loader(), validation, checkpoints=checkpoints, **options)
    steps = {int(file.stem.partition("=")[2]) for file in (folder / "saved").glob("*.ckpt")}
    steps = sorted(from_all_ranks(steps)[0] - {len(unbroken)})
    assert len(steps) >= 2
    for step in steps:
        resumed = fit(make_loader(), validation, folder / f"saved/step={step}.ckpt", **options)
        assert resumed == unbroken[step:], f"from step {step}"


def test_a_fit_survives_and_the_users_loader_has_the_faults(faulty, folder):
    heard, quarantine = [], folder / "quarantine"
    loader = DataLoader(
        faulty, BATCH, True, num_workers=2, quarantine_dir=quarantine, on_fault=heard.append
    )
    seen = fit(loader)
    assert [len(ids) for _, ids, _ in seen] == [BATCH] * STEPS * EPOCHS
    first_epoch = flat(ids for _, ids, _ in seen[:STEPS])
    assert set(flat(from_all_ranks(first_epoch))) == GOOD
    assert lost_on_any_rank(loader.faults) == BOTH_LOST
    assert heard == loader.faults
    assert len(on_record(quarantine)) == 2


def test_a_loader_from_a_hook_is_protected(faulty):
    class Data(lightning.LightningDataModule):
        def train_dataloader(self):
            self.loader = DataLoader(faulty, BATCH, shuffle=True, isolate=True)
            return self.loader

    data = Data()
    assert len(fit(data)) == STEPS * EPOCHS
    assert lost_on_any_rank(data.loader.faults) == BOTH_LOST


def test_clean_data_gives_torchs_batches(clean):
    ours, torchs = (
        fit(kind(clean, BATCH, shuffle=True, num_workers=1))
        for kind in (DataLoader, torch.utils.data.DataLoader)
    )
    assert ours == torchs


@one_process
def test_prediction_names_no_sample_twice(faulty):
    loader = DataLoader(faulty, BATCH, num_workers=1, on_error="skip")
    assert flat(trainer().predict(Model(), loader)) == sorted(GOOD)
    assert lost_on_any_rank(loader.faults) == BOTH_LOST


@pytest.mark.parametrize("workers", WORKERS if RANKS == 1 else WORKERS[:1])
@pytest.mark.parametrize("saving", [{"every_n_train_steps": 2}, {"every_n_epochs": 1}])
def test_a_checkpoint_resumes_as_an_unbroken_run(clean, folder, workers, saving):
    assert_resumes(folder, lambda: DataLoader(clean, BATCH, shuffle=True, **workers), saving)


@one_process
def test_a_checkpoint_resumes_past_bad_samples(faulty, folder):
    def make_loader():
        return DataLoader(faulty, BATCH, True, num_workers=1, quarantine_dir=folder / "quarantine")

    assert_resumes(folder, make_loader, {"every_n_train_steps": 3})


def seeded(data):
    """A validation loader draws from torch's global generator, and resuming skips validation."""
    return lambda: DataLoader(
        data, BATCH, shuffle=True, num_workers=1, generator=torch.Generator().manual_seed(1)
    )


@pytest.mark.parametrize("saving", [{"every_n_train_steps": 4}, {"save_on_train_epoch_end": False}])
def test_a_checkpoint_resumes_around_validation(clean, folder, saving):
    assert_resumes(folder, seeded(clean), saving, DataLoader(clean, 16))


@one_process
def test_an_epoch_that_lightning_cuts_short_is_followed_by_a_whole_one(clean, folder):
    def make_loader():
        return DataLoader(clean, BATCH, shuffle=True, num_workers=1)

    assert_resumes(folder, make_loader, {}, limit_train_batches=3)


@one_process
@pytest.mark.parametrize(("workers", "every"), [(0, 1), (1, 3)])
def test_a_stream_resumes_with_the_batch_that_was_read_ahead(clean, folder, workers, every):
    def make_loader():
        return DataLoader(Stream(clean), BATCH, num_workers=workers)

    assert_resumes(folder, make_loader, {"every_n_train_steps": every})


@one_process
def test_a_run_that_counts_steps_resumes_from_the_end_of_an_epoch(clean, folder):
    assert_resumes(folder, seeded(clean), {}, DataLoader(clean, 16), max_steps=10, max_epochs=-1)


@one_process
def test_a_checkpoint_from_another_batch_size_loads_with_a_warning(clean, folder, caplog):
    fit(DataLoader(clean, 8), checkpoints=ModelCheckpoint(folder, "{step}", save_top_k=-1))
    seen = fit(DataLoader(clean, 16), resume=folder / "step=8.ckpt")
    assert flat(ids for _, ids, _ in seen) == list(range(len(clean)))
    assert "saved with batch_size 8, and this loader has batch_size 16" in caplog.text


@pytest.fixture(params=["import swap", "install"])
def loader_kind(request):
    with robustload.install() if request.param == "install" else contextlib.nullcontext():
        yield torch.utils.data.DataLoader if request.param == "install" else DataLoader


@pytest.mark.parametrize("batch_size", [1, 4])
def test_a_prediction_writer_gets_the_true_indices(faulty, loader_kind, batch_size):
    class Named(Pictures):
        def __getitem__(self, index):
            return {"pixel_values": super().__getitem__(index)["pixel_values"], "id": index}

    loader, written = loader_kind(Named(faulty.paths), batch_size, num_workers=1), []

    class Writer(BasePredictionWriter):
        def write_on_batch_end(self, trainer, model, prediction, indices, *_):
            assert indices == prediction == list(loader.last_batch.indices)

        def write_on_epoch_end(self, trainer, model, predictions, indices):
            assert indices == [predictions]
            written.extend(flat(predictions))

    writer = Writer("batch_and_epoch")
    lightning.Trainer(
        accelerator="cpu", devices=RANKS, logger=False, callbacks=writer, enable_progress_bar=False
    ).predict(Model(), loader)
    assert set(flat(from_all_ranks(written))) == GOOD


@pytest.mark.parametrize("stream", [False, True])
def test_last_batch_is_the_one_in_the_step(clean, loader_kind, stream, caplog):
    """Lightning rebuilds the loaders on several ranks, and reads a stream one batch ahead."""
    data = Stream(clean) if stream else clean
    loaders, steps = [loader_kind(data, size, shuffle=not stream) for size in (8, 5, 6)], []

    class Checking(Model):
        def training_step(self, batch):
            steps.append(list(loaders[0].last_batch.indices) == numbers(batch))
            return super().training_step(batch)

        def validation_step(self, batch, batch_idx, dataloader_idx):
            steps.append(list(loaders[1 + dataloader_idx].last_batch.indices) == numbers(batch))

    trainer(max_epochs=2, limit_val_batches=3).fit(Checking(), loaders[0], loaders[1:])
    assert len(steps) > 16
    assert all(steps)
    assert "set_epoch" not in caplog.text


@pytest.mark.parametrize("saving", [{"every_n_train_steps": 3}, {"every_n_epochs": 1}])
def test_under_install_torchs_loader_resumes_as_an_unbroken_run(clean, folder, saving):
    with robustload.install():
        assert_resumes(folder, lambda: torch.utils.data.DataLoader(clean, BATCH, True), saving)


class OwnLoop(torch.utils.data.DataLoader):
    def __iter__(self):
        yield from super().__iter__()


@one_process
@pytest.mark.parametrize("kind", [torch.utils.data.DataLoader, OwnLoop])
def test_checkpoints_load_with_and_without_install_whichever_way_they_were_saved(
    clean, folder, kind
):
    def fit_under(protection, resume=None):
        saving = ModelCheckpoint(
            folder, "{step}", every_n_train_steps=3, enable_version_counter=False
        )
        with protection():
            return fit(kind(clean, BATCH), resume=resume, checkpoints=saving, max_epochs=1)

    ways = robustload.install, contextlib.nullcontext
    for saved, loaded in (ways, ways[::-1]):
        fit_under(saved)
        assert len(fit_under(loaded, folder / "step=3.ckpt")) == 1


@one_process
@pytest.mark.parametrize(("before", "after"), [(2, 3), (3, 2)])
def test_a_resume_on_other_ranks_trains_the_rest_of_the_epoch(clean, folder, before, after):
    """Each fit is that of one rank."""

    def on_rank(rank, ranks, **options):
        sampler = torch.utils.data.DistributedSampler(clean, ranks, rank)
        return flat(ids for _, ids, _ in fit(DataLoader(clean, 2, sampler=sampler), **options))

    saving = ModelCheckpoint(folder, "{step}", every_n_train_steps=4)
    seen = on_rank(0, before, checkpoints=saving, max_steps=4)
    seen += flat(on_rank(rank, before, max_steps=4) for rank in range(1, before))
    resume = folder / "step=4.ckpt"
    seen += flat(on_rank(rank, after, resume=resume, max_epochs=1) for rank in range(after))
    assert set(seen) == set(range(len(clean)))
    assert len(seen) < len(clean) + after


@pytest.mark.parametrize("stream", [False, True])
def test_the_stats_go_to_the_users_logger_and_change_no_step(paths, folder, loader_kind, stream):
    def fit_with(logger):
        data = Pictures(paths, segfault=None)
        loader = loader_kind(Stream(data) if stream else data, 8 if stream else BATCH)
        return fit(loader, max_epochs=2, logger=logger, log_every_n_steps=3)

    logger = CSVLogger(folder, version=0)
    assert fit_with(logger) == fit_with(False)
    if RANK == 0:
        rows = list(csv.DictReader(Path(logger.log_dir, "metrics.csv").read_text().splitlines()))
        assert [row["epoch"] for row in rows] == ["0", "0", "1", "1"]
        whole = len(paths) // (1 if stream else RANKS)
        assert int(rows[-1]["robustload/samples"]) in (whole, whole - 1)
        assert int(rows[-1]["robustload/replaced"]) + int(rows[-1]["robustload/skipped"]) <= 1
        assert 0 < float(rows[-1]["robustload/wait_share"]) <= 1
