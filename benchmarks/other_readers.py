"""Whether Datumaro and Label Studio's converter find every object in what `predict --format` writes.

Each is installed apart from Farfield, since they pin libraries of their own:

python -m venv datumaro && datumaro/bin/pip install datumaro polars
python -m venv studio && studio/bin/pip install label-studio-sdk
python benchmarks/other_readers.py datumaro/bin/python studio/bin/python
"""

import json
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

NAMES = ("background", "cell", "Kern ä")
FLAT, NAMESAKES = ("a.png", "b.png", "c.png"), ("a.png", "sub/a.png", "images/a.png")


def datumaro_coco(folder):
    import datumaro

    dataset = datumaro.Dataset.import_from(str(folder))  # it must also tell the format
    names = dataset.categories()[datumaro.AnnotationType.label]
    assert all(item.media.data is not None for item in dataset), "a picture was not found"
    polygon = datumaro.AnnotationType.polygon
    return [[names[each.label].name for each in item.annotations if each.type == polygon] for item in dataset]


def datumaro_yolo(folder):
    """This reader knows neither subfolders nor polygons. It takes each line for a box, so only the count is checked."""
    from datumaro.experimental.data_formats.yolo.io import load_yolo_dataset

    dataset = load_yolo_dataset(str(folder))
    names = dataset.schema.attributes["labels"].categories.labels
    return [[names[label] for label in ([] if each.labels is None else each.labels)] for each in dataset]


def label_studio_coco(folder):
    from label_studio_sdk.converter.imports.coco import convert_coco_to_ls

    convert_coco_to_ls(str(folder / "annotations/instances_predicted.json"), str(tasks := folder.parent / "tasks.json"))
    results = [task["annotations"][0]["result"] for task in json.loads(tasks.read_text())]
    return [[name for each in result for name in each["value"].get("polygonlabels", ())] for result in results]


def write(root, kind, files):
    """Export masks with holes, islands and pixels that touch at a corner, and an empty one. Return their objects."""
    import numpy as np
    from PIL import Image
    from scipy import ndimage

    from farfield.data.dataset import Sample
    from farfield.formats.annotations import FORMATS
    from farfield.formats.mask_values import MaskCoding
    from farfield.storage.outputs import Guard
    from farfield.tasks.segmentation.files import MaskPrediction, claim_masks

    random = np.random.default_rng(0)
    fields = [ndimage.gaussian_filter(random.normal(size=(70, 90)), blur) for blur in (0.7, 4)]
    masks = [*(np.digitize(each, np.quantile(each, [0.45, 0.8])) for each in fields), np.zeros((70, 90), int)]
    samples = [Sample(file, (root / "site" / file,)) for file in files]
    for (path,) in (sample.images for sample in samples):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(255, size=(70, 90), dtype=np.uint8)).save(path)
    (writer,) = (each for each in FORMATS if each.name == kind)
    coding = MaskCoding(values=(0, 1, 2), labels=NAMES)
    predictions = ((sample, MaskPrediction(sample.name, mask)) for sample, mask in zip(samples, masks, strict=True))
    claim_masks(root / "drafts", samples, Guard([]), coding, writer)(predictions)
    return [
        [NAMES[index] for index in (1, 2) for _ in range(ndimage.label(mask == index, np.ones((3, 3)))[1])]
        for mask in masks
    ]


def counted(pictures):
    return sorted(sorted(Counter(names).items()) for names in pictures)


def main(datumaro, label_studio):
    wrong = False
    for python, reader, kind, files in [
        (datumaro, datumaro_coco, "coco", FLAT),
        (datumaro, datumaro_coco, "coco", NAMESAKES),
        (datumaro, datumaro_yolo, "yolo", FLAT),
        (label_studio, label_studio_coco, "coco", FLAT),
        (label_studio, label_studio_coco, "coco", NAMESAKES),
    ]:
        with tempfile.TemporaryDirectory() as folder:
            expected = write(Path(folder), kind, files)
            command = [python, __file__, "--read", reader.__name__, Path(folder, "drafts")]
            found = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()[-1])
        right = counted(found) == counted(expected)
        counts = f"{sum(map(len, found))} of {sum(map(len, expected))} objects"
        print(f"{reader.__name__} on {', '.join(files)}: {counts}, {'right' if right else 'WRONG'}")
        wrong |= not right
    return wrong


if __name__ == "__main__":
    if sys.argv[1] == "--read":  # in the reader's own environment
        print(json.dumps(globals()[sys.argv[2]](Path(sys.argv[3]))))
    else:
        sys.exit(main(*sys.argv[1:]))
