import torch
from support.frameworks import Pictures, loss_of, numbers, report, tiny_model, written_pictures


class DeviceLoader(torch.utils.data.DataLoader):
    def __init__(self, paths, device):
        self.device, self.labels, self.stats = device, ["even", "odd"], {"batches": 0}
        super().__init__(Pictures(paths), batch_size=4, shuffle=True, num_workers=2)

    def __iter__(self):
        for batch in super().__iter__():
            self.stats["batches"] += 1
            yield {name: value.to(self.device) for name, value in batch.items()}


loader, model, seen = DeviceLoader(written_pictures(), "cpu"), tiny_model(), []
for batch in loader:
    loss_of(model, batch).backward()
    seen += numbers(batch)
assert (loader.labels, loader.stats) == (["even", "odd"], {"batches": 8})
report(seen)
