import torch
from support.frameworks import Pictures, flat, report, tiny_model, train, written_pictures

torch.distributed.init_process_group("gloo")
model, data = torch.nn.parallel.DistributedDataParallel(tiny_model()), Pictures(written_pictures())
sampler = torch.utils.data.DistributedSampler(data)
report(flat(train(torch.utils.data.DataLoader(data, 4, sampler=sampler, num_workers=1), model)))
torch.distributed.destroy_process_group()
