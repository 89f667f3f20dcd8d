"""A method of your own: hide a random square of every training picture.

farfield benchmark DATA --methods erm,examples/own_method.py --set cutout.share=0.4 --out runs/cutout
"""

from dataclasses import replace

import farfield


class Cutout(farfield.Method):
    idea = "Hide a random square of each picture"
    citation = "DeVries and Taylor, 2017"
    needs_backbone = True

    class Settings(farfield.Method.Settings):
        share: float = 0.3  # of the side

    def transform(self, context):
        images = context.batch.images.clone()
        size = images.shape[-1]
        side = round(self.settings.share * size)
        for image in images:
            top, left = self.random.integers(size - side + 1, size=2)
            image[:, top : top + side, left : left + side] = 0.5
        return replace(context.batch, images=images)
