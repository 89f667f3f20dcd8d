"""Classify or segment pictures with an exported model, using only Pillow and onnxruntime (which brings NumPy).

python examples/onnx_predict.py model.onnx a.jpg b.png

A classifier prints `path,label,confidence`. A segmenter writes a new file `<picture>.mask.png` and prints its name.
What this cannot read as `farfield predict` does, it refuses.
"""

import csv
import json
import math
import sys

import numpy as np
import onnxruntime
from PIL import Image, ImageOps


def top_of_depth(value):
    return 2 ** max(8, math.ceil(value).bit_length()) - 1


def to_8_bits(grey, rule):
    """The model's intensity scale, for grey that is 16-bit or floating-point."""
    black, white, floating = rule["black"], rule["white"], grey.dtype.kind == "f"
    least, low, high, most = np.percentile(grey, [0, 0.1, 99.9, 100], method="nearest").tolist()
    if rule["own_scale"]:
        black, span = min(least, 0), most - min(least, 0)
        unit = 65535 if floating and span <= 1 else 1
        white = black + max(white, top_of_depth(span * unit)) / unit
    elif floating and not rule["floats"] and least >= 0 and (most <= 1 or (most <= 255 and white == 65535)):
        black, white = 0, 1 if most <= 1 else 255
    elif max(black - low, high - white) > (white - black) / 2:  # not to clip most of it
        black, white = min(black, least), max(white, most)
        white = top_of_depth(white) if black == 0 and white > 255 else white
    return np.rint(((grey.astype(np.float32) - black) * (255 / (white - black))).clip(0, 255)).astype(np.uint8)


def read(path, rule):
    """Upright 8-bit RGB, with transparency laid on white."""
    picture = Image.open(path)
    deep = picture.mode.startswith(("I", "F"))
    if (";16" in str(picture.tile) and not deep) or (picture.format == "TIFF" and picture.n_frames > 1):
        sys.exit(f"{path} has deep colour or several pages, which Pillow does not keep: use `farfield predict`.")
    picture = ImageOps.exif_transpose(picture)
    if deep:
        picture = Image.fromarray(to_8_bits(np.nan_to_num(picture, nan=rule["black"]), rule))
    return Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA")).convert("RGB")


def save_mask(path, mask, values):
    """With the values or colours of the training masks."""
    mask = np.array(values)[mask]
    if mask.max() > 65535:
        mask = np.stack([mask >> 16, mask >> 8, mask], axis=-1) & 255
    with open(path, "xb") as file:  # noqa: PTH123 (never over a file that is there)
        Image.fromarray(mask.astype(np.uint8 if mask.max() < 256 else np.uint16)).save(file, "PNG")


model, *paths = sys.argv[1:]
session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
metadata = session.get_modelmeta().custom_metadata_map
classes, rule = (json.loads(metadata[key]) for key in ("classes", "preprocessing"))
if rule["spacing"] or rule["bands"] or rule["channels"] != 3:
    sys.exit(f"{model} takes scans, chosen bands or several modalities: use `farfield predict`.")
if session.get_inputs()[0].shape[2] != "height":
    sys.exit(f"{model} takes only one size: write it again with `farfield export`.")

for path in paths:
    image = np.asarray(read(path, rule), dtype=np.float32).transpose(2, 0, 1) / 255
    (answer,) = session.run(None, {"images": image[None]})[0]
    if rule["masks"]:
        save_mask(f"{path}.mask.png", answer.argmax(0), rule["masks"]["values"])
        print(f"{path}.mask.png")
    elif metadata["task"] == "classification":
        place = answer.argmax()
        if "threshold" in metadata:
            positive = classes.index(metadata["positive"])
            place = positive if float(answer[positive]) >= float(metadata["threshold"]) else 1 - positive
        csv.writer(sys.stdout).writerow([path, classes[place], answer[place]])
    else:  # the metadata's `steps_after` says what to make of them
        csv.writer(sys.stdout).writerow([path, *answer])
