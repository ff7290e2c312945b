"""The snippets of the pages on frameworks and streams."""

import re
from pathlib import Path

import lightning
import pytest
import torch
from support.manual import write_example_files
from torchvision import datasets, transforms
from transformers import TrainingArguments, ViTConfig, ViTForImageClassification

import robustload

DOCS = Path(__file__).parents[2] / "docs"


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Conv2d(3, 2, 16)

    def training_step(self, batch):
        return self.net(batch[0]).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def collate(samples):
    return dict(
        zip(("pixel_values", "labels"), torch.utils.data.default_collate(samples), strict=True)
    )


def readers_program():
    """The names that the pages take for granted."""
    write_example_files()
    config = ViTConfig(image_size=16, hidden_size=12, num_hidden_layers=1)
    return {
        "__name__": "snippets",
        "robustload": robustload,
        "lightning": lightning,
        "photos": datasets.ImageFolder("photos", transforms.ToTensor()),
        "model": Model(),
        "vit": ViTForImageClassification(config),
        "arguments": TrainingArguments("output", num_train_epochs=1, report_to="none"),
        "collate": collate,
    }


@pytest.mark.parametrize("page", ["frameworks.md", "streams.md"])
def test_the_snippets_run_and_print_what_they_say(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    namespace = readers_program()
    for snippet in re.findall(r"```py\w*\n(.*?)```", (DOCS / page).read_text(), re.DOTALL):
        exec(snippet, namespace)
        printed = capsys.readouterr().out
        if count := re.search(r"print\(.*# (\d+)", snippet):
            assert printed.split()[-1] == count[1]
        if "fault_counts)" in snippet:
            assert "'replaced': " in printed
