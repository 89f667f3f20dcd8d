"""What the names of files and folders say about their part in a data set."""

import re
from collections.abc import Collection

from farfield.core.names import fold
from farfield.data.dataset import SPLIT_WORDS

MASK_WORDS = {
    *("mask", "masks", "msk", "label", "labels", "lbl", "labelmap", "annotation", "annotations", "ann", "anno"),
    *("annot", "gt", "gts", "groundtruth", "truth", "seg", "segs", "segmentation", "segmentations", "manual"),
    *("trimap", "trimaps"),
}
IMAGE_WORDS = {
    *("image", "images", "img", "imgs", "jpegimages", "imaging", "picture", "pictures", "pics", "scan", "scans"),
    *("volume", "volumes", "input", "inputs", "original", "originals", "raw", "frames", "tiles", "patches"),
}
UNLABELLED_WORDS = {"unlabeled", "unlabelled", "unsorted"}
SHORT_SPLITS = {"tr": "train", "ts": "test", "vl": "val"}  # as in imagesTr
SYNONYMS = {"leftimg8bit": "image", "gtfine": "gt", r"ground[ _-]?truth": "gt"}
PATIENT = re.compile(
    r"(patient|pat|pt|subject|subj|sub|case|participant|person|slide|pid|id|p(?=\d\d))[ _-]?\d+(\D.*)?"
)
MOST_PROTEINS = 8
Words = tuple[str, ...]


def words(name: str) -> Words:
    """`imagesTr_01` is images, tr and 01."""
    for pattern, word in SYNONYMS.items():
        name = re.sub(pattern, word, name, flags=re.IGNORECASE)
    return tuple(re.findall(r"\d+|[^\W\d_]+", fold(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))))


def names_masks(name: str) -> bool:
    return not MASK_WORDS.isdisjoint(words(name))


def names_images(name: str) -> bool:
    return not IMAGE_WORDS.isdisjoint(words(name)) and not names_masks(name)


def names_patient(name: str) -> bool:
    return bool(PATIENT.fullmatch(fold(name)))


def name_patients(names: Collection[str]) -> bool:
    """Whether all these folders are patients'. Proteins such as p16 and p53 are few, and are not counted up."""
    if not all(map(names_patient, names)):
        return False
    digits = [found[1] for name in names if (found := re.match(r"p(\d+)", fold(name)))]
    numbers = set(map(int, digits))
    if len(digits) < len(names) or len(numbers) > MOST_PROTEINS or any(each.startswith("0") for each in digits):
        return True
    return len(numbers) > 2 and max(numbers) - min(numbers) < 2 * len(numbers)


def splits_in(name: str) -> tuple[str, ...]:
    """The split in a name such as `train_masks`."""
    known = SPLIT_WORDS | SHORT_SPLITS
    return next(((known[word],) for word in words(name) if word in known), ())


def subject(name: str) -> Words:
    """What an image's name and its mask's have in common."""
    return tuple(word for word in words(name) if word not in MASK_WORDS and word not in IMAGE_WORDS)
