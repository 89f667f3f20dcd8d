"""TAF-Cal and the feature-norm loss in a plain PyTorch loop. Random tensors stand in for your data."""

import torch
import torchvision

import farfield

EPOCHS = 4
batches = [(torch.rand(8, 3, 64, 64), torch.randint(3, (8,))) for _ in range(2)]

model = torchvision.models.resnet18()
model.fc = torch.nn.Identity()
head = torch.nn.Sequential(farfield.nn.Bottleneck(512), torch.nn.Linear(1000, 3))
layer = farfield.attach(model, "layer2", farfield.nn.TAFCal())
norm_loss = farfield.nn.FeatureNormLoss()
optimizer = torch.optim.SGD([*model.parameters(), *head.parameters()], lr=1e-3, momentum=0.9)

for epoch in range(EPOCHS):
    model.train()
    layer.set_progress(epoch / EPOCHS)
    for images, labels in batches:
        features = head[0](model(images))
        loss = torch.nn.functional.cross_entropy(head[1](features), labels) + norm_loss(features)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

model.eval()  # from here on every input is calibrated, and model.state_dict() holds the prototype
head.eval()
print(head(model(batches[0][0])).argmax(1))
