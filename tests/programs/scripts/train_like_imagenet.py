"""As PyTorch's ImageNet example: what the ranks cannot share evenly gets a loader of its own."""

import torch
from torch.utils.data import DataLoader, DistributedSampler, Subset
from torchvision import datasets, transforms

torch.distributed.init_process_group("gloo")
net = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 32 * 32, 2))
model = torch.nn.parallel.DistributedDataParallel(net)
train, val = (datasets.ImageFolder(split, transforms.ToTensor()) for split in ("train", "val"))
train_loader = DataLoader(train, 4, sampler=DistributedSampler(train), num_workers=1)
val_sampler = DistributedSampler(val, shuffle=False, drop_last=True)
val_loader = DataLoader(val, 4, sampler=val_sampler, num_workers=1)


@torch.no_grad()
def correct(loader):
    return sum((net(images).argmax(1) == labels).sum() for images, labels in loader)


for epoch in range(2):
    train_loader.sampler.set_epoch(epoch)
    for images, labels in train_loader:
        torch.nn.functional.cross_entropy(model(images), labels).backward()
    torch.distributed.all_reduce(score := correct(val_loader))
    rest = DataLoader(Subset(val, range(2 * len(val_sampler), len(val))), 4, num_workers=1)
    score += correct(rest)
print("finished", flush=True)
torch.distributed.destroy_process_group()
