import ctypes

from monai import data, networks, transforms
from support.frameworks import SEGFAULT, report, written_pictures


def crash_on_one(item):
    if item["number"] == SEGFAULT:
        ctypes.string_at(0)
    return item


steps = transforms.Compose(
    [
        transforms.LoadImaged("image", ensure_channel_first=True),
        crash_on_one,
        transforms.RandSpatialCropSamplesd("image", 8, num_samples=2),
    ]
)
items = [{"image": path, "number": number} for number, path in enumerate(written_pictures())]
loader = data.DataLoader(data.Dataset(items, steps), batch_size=4, shuffle=True, num_workers=2)
model, seen = networks.nets.UNet(2, 3, 2, channels=(4, 8), strides=(2,)), []
for batch in loader:
    model(batch["image"]).mean().backward()
    names = [int(name[-7:-4]) for name in batch["image"].meta["filename_or_obj"]]
    assert names == batch["number"].tolist()
    seen += names[::2]
report(seen)
