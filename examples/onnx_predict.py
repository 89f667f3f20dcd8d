"""Classify pictures with an exported model, using only Pillow and onnxruntime (which brings NumPy).

python examples/onnx_predict.py model.onnx a.jpg b.png
"""

import csv
import json
import sys

import numpy as np
import onnxruntime
from PIL import Image, ImageOps


def read(path, size, white):
    picture = ImageOps.exif_transpose(Image.open(path))
    if picture.mode.startswith("I"):  # grey of more than 8 bits
        grey = np.asarray(picture, dtype=np.float32)
        white = max(white, 2 ** int(grey.max()).bit_length() - 1)
        picture = Image.fromarray(np.rint(grey * (255 / white)).astype(np.uint8))
    picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    picture = picture.convert("RGB").resize((size, size), Image.Resampling.BILINEAR)
    return np.asarray(picture, dtype=np.float32).transpose(2, 0, 1) / 255


model, *paths = sys.argv[1:]
session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
metadata = session.get_modelmeta().custom_metadata_map
classes, preprocessing = json.loads(metadata["classes"]), json.loads(metadata["preprocessing"])
images = np.stack([read(path, preprocessing["size"], preprocessing["white"]) for path in paths])
for path, probabilities in zip(paths, session.run(None, {"images": images})[0], strict=True):
    csv.writer(sys.stdout).writerow([path, classes[probabilities.argmax()], probabilities.max()])
