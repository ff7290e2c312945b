"""Multi-label targets that are float64 for most samples and bool for some.

A batch's dtype then depends on which samples it happens to hold, so `BCEWithLogitsLoss` fails at
random. `Binary()` gives float32 in every batch.
"""

import numpy as np
import torch
from torch import nn

from robustload import Binary, DataLoader


def make_data():
    """Each of three findings lights up one colour channel. A third of the targets are bool."""
    random = np.random.default_rng(0)
    samples = []
    for number in range(96):
        findings = random.random(3) < 0.5
        image = torch.tensor(findings[:, None, None] + random.normal(size=(3, 16, 16))).float()
        samples.append((image, findings if number % 3 == 0 else findings.astype(np.float64)))
    return samples


def train(loader):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3)
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    criterion = nn.BCEWithLogitsLoss()
    losses, dtypes = [], set()
    for _ in range(3):
        for images, targets in loader:
            with torch.autocast("cpu"):
                loss = criterion(model(images), targets)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
            dtypes.add(targets.dtype)
    print(f"trained: loss {losses[0]:.3f} -> {np.mean(losses[-10:]):.3f}, targets {dtypes}")


if __name__ == "__main__":
    samples = make_data()

    try:
        train(torch.utils.data.DataLoader(samples, batch_size=2, shuffle=True))
    except RuntimeError as error:
        print(f"torch's loader: {error}\n")

    train(DataLoader(samples, batch_size=2, shuffle=True, labels=Binary()))
