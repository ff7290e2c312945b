"""The Hugging Face Trainer, with as many processes as there are ranks."""

import pytest
import torch
import transformers
from support.frameworks import (
    BOTH_LOST,
    COUNT,
    GOOD,
    RANKS,
    flat,
    from_all_ranks,
    lost_on_any_rank,
    on_record,
    one_process,
    with_noise,
)

import robustload
from robustload import DataLoader
from robustload.integrations.transformers import Trainer

STEPS = 8


class Recording:
    def training_step(self, model, inputs, *more, **options):
        self.seen.append(with_noise(inputs))
        return super().training_step(model, inputs, *more, **options)


def trainer(folder, data, *bases, workers=1, **options):
    torch.manual_seed(0)
    config = transformers.ViTConfig(
        image_size=16,
        hidden_size=8,
        num_hidden_layers=1,
        num_attention_heads=1,
        intermediate_size=8,
    )
    arguments = transformers.Seq2SeqTrainingArguments(
        output_dir=folder / "output",
        use_cpu=True,
        ddp_backend="gloo" if RANKS > 1 else None,
        num_train_epochs=2,
        per_device_train_batch_size=COUNT // STEPS // RANKS,
        per_device_eval_batch_size=5,
        dataloader_num_workers=workers,
        save_steps=STEPS + 1,
        logging_steps=STEPS,
        report_to="none",
        disable_tqdm=True,
    )
    kind = type("Mine", (Recording, *(bases or [Trainer])), {"seen": []})
    model = transformers.ViTForImageClassification(config)
    return kind(model, arguments, train_dataset=data, eval_dataset=data, **options)


def pictures_in(steps):
    return set(flat(ids for ids, _ in flat(from_all_ranks(steps))))


def predicted(trainer, data):
    """The rows that have a prediction."""
    rows = torch.as_tensor(trainer.predict(data).predictions)
    assert len(rows) == COUNT
    return set(rows[:, 0].isfinite().nonzero().flatten().tolist())


def test_training_and_its_resumed_epoch_are_protected(faulty, folder, stripped):
    heard, quarantine = [], folder / "quarantine"
    first = trainer(folder, faulty, quarantine_dir=quarantine, on_fault=heard.append)
    first.train()
    assert from_all_ranks(len(first.seen)) == [2 * STEPS] * RANKS
    assert pictures_in(first.seen[:STEPS]) == GOOD
    assert lost_on_any_rank(first.faults) == BOTH_LOST
    assert heard == first.faults
    assert len(on_record(quarantine)) == 2

    resumed = trainer(folder, faulty)
    resumed.train(resume_from_checkpoint=str(folder / f"output/checkpoint-{STEPS + 1}"))
    assert len(resumed.seen) == STEPS - 1
    assert pictures_in([first.seen[STEPS], *resumed.seen]) == GOOD
    assert lost_on_any_rank(resumed.faults)
    assert stripped() == []


def test_evaluation_and_prediction_are_protected(faulty, folder):
    ours = trainer(folder, faulty, workers=0, isolate=True, on_error="skip")
    assert ours.evaluate()["eval_loss"] > 0
    assert lost_on_any_rank(ours.faults) == BOTH_LOST
    assert predicted(ours, faulty) == GOOD
    assert sum(ours.fault_counts.values()) == len(ours.faults)


def test_clean_data_gives_the_batches_that_the_trainer_gives(clean, folder):
    runs = [trainer(folder, clean, kind) for kind in (Trainer, transformers.Trainer)]
    results = []
    for run in runs:
        transformers.set_seed(0)
        results.append(run.train())
    assert runs[0].seen == runs[1].seen
    assert results[0].training_loss == results[1].training_loss
    assert results[0].metrics.keys() == results[1].metrics.keys()
    assert len(runs[0].state.log_history) == len(runs[1].state.log_history)


def test_the_stats_are_logged_with_the_loss(faulty, folder):
    class Logger(transformers.TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            logged.append(logs)

    logged = []
    ours = trainer(folder, faulty, callbacks=[Logger])
    ours.train()
    ours.evaluate()
    *training, evaluation = logged
    assert [one["robustload/epoch"] for one in training] == [0, 1, 1]
    assert {one["robustload/samples"] for one in training} == {COUNT // RANKS}
    assert sum(from_all_ranks(training[0]["robustload/replaced"])) == 2
    assert "robustload/samples" not in evaluation


@one_process
def test_one_datasets_bad_index_is_not_held_against_another(faulty, clean, folder):
    ours = trainer(folder, faulty, on_error="skip")
    assert [len(predicted(ours, data)) for data in (faulty, clean)] == [len(GOOD), COUNT]


@one_process
def test_another_trainer_is_protected_by_deriving_from_both(faulty, folder):
    ours = trainer(folder, faulty, Trainer, transformers.Seq2SeqTrainer, on_error="skip")
    assert ours.evaluate()["eval_loss"] > 0
    assert predicted(ours, faulty) == GOOD
    assert lost_on_any_rank(ours.faults) == BOTH_LOST


@one_process
def test_a_wrong_option_is_refused_before_training(clean, folder):
    with pytest.raises(ValueError, match="max_bad"):
        trainer(folder, clean, max_bad=2.5)


class OwnLoader:
    def get_train_dataloader(self):
        self.loader = DataLoader(self.train_dataset, 8, shuffle=True, isolate=True)
        return self.accelerator.prepare(self.loader)


@one_process
def test_a_loader_that_a_subclass_builds_keeps_its_options(faulty, folder, stripped):
    ours = trainer(folder, faulty, OwnLoader, Trainer)
    ours.train()
    assert lost_on_any_rank(ours.loader.faults) == BOTH_LOST
    assert stripped() == []


@one_process
def test_the_stock_trainer_gives_one_warning_with_the_line_that_keeps_it(clean, folder, stripped):
    trainer(folder, clean, OwnLoader, transformers.Trainer).train()
    (message,) = stripped()
    assert "from robustload.integrations.transformers import Trainer" in message


def test_install_protects_the_stock_trainer(faulty, folder, stripped):
    with robustload.install() as installed:
        stock = trainer(folder, faulty, transformers.Trainer)
        stock.train()
    assert pictures_in(stock.seen[:STEPS]) == GOOD
    assert lost_on_any_rank(installed.faults) == BOTH_LOST
    assert stripped() == []
