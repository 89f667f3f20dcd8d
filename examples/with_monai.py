"""TAF-Cal in a MONAI U-Net. Random tensors stand in for your data."""

import torch
from monai.inferers import sliding_window_inference
from monai.losses import DiceLoss
from monai.networks.nets import BasicUNet

import farfield

EPOCHS, WINDOW = 4, (32, 32)
images = torch.rand(4, 1, *WINDOW)
masks = (images > 0.7).float()

model = BasicUNet(spatial_dims=2, in_channels=1, out_channels=1, features=(8, 8, 16, 32, 32, 8))
layer = farfield.attach(model, "down_2", farfield.nn.TAFCal())
optimizer = torch.optim.Adam(model.parameters(), lr=2e-4)

for epoch in range(EPOCHS):
    layer.set_progress(epoch / EPOCHS)
    loss = DiceLoss(sigmoid=True)(model(images), masks)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

# The prototype belongs to one size, so a larger image is predicted in windows of the training size.
with torch.no_grad():
    print(sliding_window_inference(torch.rand(1, 1, 80, 70), WINDOW, 4, model.eval()).shape)
