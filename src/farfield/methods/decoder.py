from functools import partial

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor

from farfield.functional.depth import depth_loss, unpacked
from farfield.methods.base import Family, FitContext, Method
from farfield.models.light_decoder import SUBCELLS, LightDecoder, colour_statistics
from farfield.storage.rows import Rows

VIEWS, CROPS, CROP = 8, 2, 48  # a step takes so many views whole for their maps, and crops of each for their pixels
ON_OBJECT = 0.5  # share of the crops
MIXING, NOISE = 0.3, 0.1  # of the standardized colour channels, anew at each step
WARMUP = 0.1
MOST_FAVOUR = 10  # how many times a rare class may count


class Decoder(Method):
    """It learns coarse masks from whole maps, and edges from small crops, so a step is cheap at any size."""

    idea = "A small decoder of masks on a frozen backbone's maps, with a path from the pixels"
    citation = "Oquab et al., DINOv2: Learning Robust Visual Features without Supervision, TMLR 2024"
    family = Family.FROZEN
    tasks = ("segmentation",)
    head = "decoder"
    reads_in_parts = True

    class Settings(Method.Settings):
        steps: PositiveInt = Field(400, description="Length of the fit")
        lr: PositiveFloat = Field(6e-3, description="Its greatest learning rate")

    @torch.enable_grad()
    def fit(self, context: FitContext) -> None:
        decoder, where, steps = context.network.head, context.network.mean.device, self.settings.steps
        assert isinstance(decoder, LightDecoder) and context.images is not None
        classes, side = context.network.architecture.classes, context.labels.shape[-1]
        cells = SUBCELLS * context.features.shape[1]
        targets = partial(_targets, classes=classes, depth=decoder.depth)
        parts = [slice(start, start + VIEWS) for start in range(0, len(context.labels), VIEWS)]
        wanted = (targets(torch.from_numpy(context.labels[part])) for part in parts)
        all_small = Rows(F.adaptive_avg_pool2d(each, cells).numpy() for each in wanted)
        shares = torch.cat([torch.from_numpy(all_small[part].mean((2, 3))) for part in parts])  # of each view
        shown = shares[:, :classes] > 0
        lots = torch.repeat_interleave((shown * _favours(shown.sum(0))).amax(1).clamp_min(1).round().long())
        loss = partial(_loss, weights=_favours(shares[:, :classes].sum(0)).view(-1, 1, 1).to(where))
        if not decoder.prior.any():  # one that has learned before goes on from there
            usual = shares.mean(0)[: len(decoder.prior)]
            usual[1:classes] = usual[1:classes].mean()  # a short fit would not lift a rare class from its own share
            decoder.prior.copy_(usual.clamp_min(1e-3).log().view(-1, 1, 1))
        optimizer = torch.optim.AdamW(
            decoder.train().parameters(), self.settings.lr, (0.9, 0.99), weight_decay=0.05, fused=True
        )
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda at: min((at + 1) / WARMUP, steps - at) / steps)
        crop = min(CROP, side)
        for _ in range(steps):
            views = lots[torch.randint(len(lots), (VIEWS,))]  # a view with a rare class has several lots
            stored = context.features, context.images, context.labels
            maps, images, masks, small = (torch.from_numpy(each[views.numpy()]) for each in (*stored, all_small))
            mean, spread = colour_statistics(images / 255)
            owners, corners = torch.arange(VIEWS).repeat_interleave(CROPS), _corners(small[:, :classes], side, crop)
            places = [
                (view, ..., slice(y, y + crop), slice(x, x + crop))
                for view, (y, x) in zip(owners.tolist(), corners.tolist(), strict=True)
            ]
            pixels = _recoloured((torch.stack([images[each] for each in places]) / 255 - mean[owners]) / spread[owners])
            pixels = _refocused(pixels)
            true = targets(torch.stack([masks[each] for each in places])).to(where)
            features, coarse = decoder.meaning(maps.to(where))
            seen = (_cropped(each, corners.to(where), side, crop) for each in (features, coarse))
            logits = decoder.detail(pixels.to(where, memory_format=torch.channels_last), *seen)
            optimizer.zero_grad()
            (loss(logits, true) + loss(coarse, small.to(where))).backward()
            optimizer.step()
            schedule.step()
        decoder.eval()


def _targets(labels: Tensor, classes: int, depth: bool) -> Tensor:
    """A map for each class, and with `depth` the depths and where they are known. An ignored pixel has no class."""
    masks, *depths = unpacked(labels) if depth else (labels,)
    return torch.stack([*((masks == each).float() for each in range(classes)), *depths], 1)


def _favours(amounts: Tensor) -> Tensor:
    """How much each class counts: 1 for the background and the commonest other, and more for a rarer one."""
    favours = ((amounts[1:].max() + 1e-9) / (amounts + 1e-9)).sqrt().clamp(1, MOST_FAVOUR)
    favours[0] = 1
    return favours


def _loss(logits: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    """`weights` are (classes, 1, 1). They hold for the depths too, as an object without a depth is not counted."""
    shares, depths = targets[:, : len(weights)], targets[:, len(weights) :]
    loss = _class_loss(logits[:, : len(weights)], shares, weights)
    if not depths.numel():
        return loss
    weighed = depths * (1 + ((weights - 1) * shares).sum(1, keepdim=True))
    return loss + depth_loss(logits[:, -1], *weighed.unbind(1))


def _class_loss(logits: Tensor, shares: Tensor, weights: Tensor) -> Tensor:
    """Cross-entropy and the batch's soft Dice. Unlike labels, `shares` keep thin things on a coarse grid."""
    logs = logits.log_softmax(1)
    found, true = logs[:, 1:].exp() * shares.sum(1, keepdim=True), shares[:, 1:]
    overlap = (2 * (found * true).sum((0, 2, 3)) + 1) / ((found + true).sum((0, 2, 3)) + 1)
    # Dice would reward a class that this batch lacks for vanishing everywhere, and it would not come back.
    overlap = torch.where(true.sum((0, 2, 3)) > 0, overlap, 1)
    return 1 - overlap.mean() - (weights * logs * shares).sum(1).mean()


def _corners(small: Tensor, side: int, crop: int) -> Tensor:
    """(views × CROPS, 2) tops and lefts. Some crops lie on the `small` masks' foreground, on each class as often."""
    cells, count = small.shape[-1], len(small) * CROPS
    chances = F.normalize((small[:, 1:] > 0.2).flatten(2).float(), p=1, dim=2).sum(1)
    cell = torch.multinomial(chances + 1e-12, CROPS, replacement=True).flatten()
    near = (torch.stack([cell // cells, cell % cells], 1) + 0.5) * side / cells + 0.8 * crop * (
        torch.rand(count, 2) - 0.5
    )
    centres = torch.where(torch.rand(count, 1) < ON_OBJECT, near, side * torch.rand(count, 2))
    return (centres - crop / 2).round().clamp(0, side - crop).long()


def _cropped(maps: Tensor, corners: Tensor, side: int, crop: int) -> Tensor:
    """The crops from square maps of any size, at a quarter of the pixels' resolution.

    It interpolates by two matrix products, since `grid_sample` has no backward pass on Apple's GPU.
    """
    cells = maps.shape[-1]
    places = (corners.view(-1, CROPS, 2, 1, 1) + torch.arange(2, crop, 4, device=maps.device)[:, None]) * cells / side
    places = (places - 0.5).clamp(0, cells - 1)  # repeats the border
    rows, columns = (1 - (places - torch.arange(cells, device=maps.device)).abs()).clamp_min(0).unbind(2)
    strips = torch.einsum("vkiy,vcyx->vkcix", rows, maps)
    return torch.einsum("vkcix,vkjx->vkcij", strips, columns).flatten(0, 1)


def _recoloured(pixels: Tensor) -> Tensor:
    count, channels, *sides = pixels.shape
    mixed = torch.einsum(
        "nij,njyx->niyx", torch.eye(channels) + MIXING * torch.randn(count, channels, channels), pixels
    )
    return mixed + MIXING * torch.randn(count, channels, 1, 1) + NOISE * torch.rand(count, 1, 1, 1) * torch.randn(sides)


def _refocused(pixels: Tensor) -> Tensor:
    """Each crop blurred or sharpened, as cameras differ."""
    blurred = F.avg_pool2d(pixels, 3, 1, 1, count_include_pad=False)
    return torch.lerp(pixels, blurred, 2 * torch.rand(len(pixels), 1, 1, 1) - 1)
