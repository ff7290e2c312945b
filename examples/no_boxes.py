"""No boxes: KITTI labels that a hand-written parser turns into nothing, in silence.

The class map has no background and is in another letter case than the labels, so every target is
empty and Faster R-CNN learns that there is nothing to find. `DetectionDataset` folds the case,
keeps id 0 for the background, and resizes the boxes with the 4096×2160 images.
"""

import tempfile
from pathlib import Path

import torch
from PIL import Image
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

import robustload

CLASS_MAP = {"car": 0, "pedestrian": 1}
COLOURS = {"Car": "red", "Pedestrian": "yellow", "DontCare": "grey"}
FRAMES = [
    [("Car", (400, 900, 1900, 1800)), ("DontCare", (3000, 100, 3300, 300))],
    [("Pedestrian", (2500, 500, 3100, 1900)), ("Car", (200, 300, 1500, 1200))],
    [("Car", (3000, 1000, 4200, 2000))],  # runs over the edge
    [],
]


def make_data(images, labels):
    images.mkdir()
    labels.mkdir()
    for index, objects in enumerate(FRAMES):
        image = Image.new("RGB", (4096, 2160))
        lines = []
        for name, box in objects:
            image.paste(COLOURS[name], box)
            lines.append(f"{name} 0 0 0 {' '.join(map(str, box))} 0 0 0 0 0 0 0\n")
        image.save(images / f"Frame {index}.JPG")
        (labels / f"frame {index}.txt").write_text("".join(lines))


def boxes_by_hand(labels):
    """As people write it."""
    rows = [line.split() for path in labels.iterdir() for line in path.read_text().splitlines()]
    return [(CLASS_MAP[row[0]], row[4:8]) for row in rows if row[0] in CLASS_MAP]


def train(loader, num_classes):
    backbone = resnet_fpn_backbone(backbone_name="resnet18", weights=None, trainable_layers=5)
    model = FasterRCNN(
        backbone, num_classes, min_size=64, max_size=128, box_batch_size_per_image=16
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.005, momentum=0.5)
    for number in range(1, 4):
        total = 0
        for images, targets in loader:
            loss = sum(model(images, targets).values())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.item()
        print(f"epoch {number}: loss {total / len(loader):.2f}")


def main(root):
    torch.manual_seed(0)
    images, labels = root / "street images", root / "street labels"
    make_data(images, labels)
    print(f"by hand: {len(boxes_by_hand(labels))} boxes, and no error")

    try:
        robustload.DetectionDataset(images, labels, classes=["vehicle", "person"])
    except robustload.LabelError as error:
        print("with the wrong classes:", error)

    dataset = robustload.DetectionDataset(
        images, labels, classes=CLASS_MAP, size=60, size_multiple=32
    )
    loader = robustload.DataLoader(dataset, 2, collate_fn=robustload.collate_detection)
    boxes = [len(target["boxes"]) for _, targets in loader for target in targets]
    print(f"DetectionDataset: {sum(boxes)} boxes of {dataset.classes}")
    print("image shape:", tuple(dataset[0][0].shape))
    train(loader, len(dataset.classes))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
