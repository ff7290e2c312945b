import lightning
import torch
from support.frameworks import Pictures, loss_of, numbers, report, tiny_model, written_pictures


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.seen = tiny_model(), []

    def train_dataloader(self):
        data = Pictures(written_pictures())
        return torch.utils.data.DataLoader(data, batch_size=4, shuffle=True, num_workers=1)

    def training_step(self, batch):
        self.seen += numbers(batch)
        return loss_of(self.net, batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


model = Model()  # Lightning starts this script again for the second device
lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, logger=False).fit(
    model
)
report(model.seen)
