import timm
import torch
from support.frameworks import Pictures, report, written_pictures
from torchvision.transforms.functional import to_pil_image


class Numbered(Pictures):
    def __getitem__(self, index):
        return self.transform(to_pil_image(super().__getitem__(index)["pixel_values"])), index


loader = timm.data.create_loader(
    Numbered(written_pictures()),
    input_size=32,
    batch_size=4,
    is_training=True,
    num_workers=2,
    use_multi_epochs_loader=True,
    device=torch.device("cpu"),
)
model, seen = timm.create_model("resnet10t", pretrained=False, num_classes=32), []
for images, targets in loader:
    torch.nn.functional.cross_entropy(model(images), targets).backward()
    seen += targets.tolist()
report(seen)
