"""TAF-Cal in a Lightning module. Random tensors stand in for your data."""

import lightning
import timm
import torch

import farfield


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = timm.create_model("resnet10t", num_classes=3)
        self.layer = farfield.attach(self.model, "layer2", farfield.nn.TAFCal())

    def on_train_epoch_start(self):
        self.layer.set_progress(self.current_epoch / self.trainer.max_epochs)

    def training_step(self, batch):
        images, labels = batch
        return torch.nn.functional.cross_entropy(self.model(images), labels)

    def validation_step(self, batch):
        images, labels = batch
        self.log("accuracy", (self.model(images).argmax(1) == labels).float().mean())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=2e-4)


data = torch.utils.data.TensorDataset(torch.rand(16, 3, 64, 64), torch.randint(3, (16,)))
loader = torch.utils.data.DataLoader(data, batch_size=8)
classifier = Classifier()
lightning.Trainer(max_epochs=4, devices=1, logger=False, enable_checkpointing=False).fit(classifier, loader, loader)
layer = classifier.layer
