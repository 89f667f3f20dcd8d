"""The titles and meanings of a segmenter's further scores. `unit` is mm for scans, and otherwise pixels."""

from farfield.metrics.segmentation import SURFACE_TOLERANCE

DETAILS = {
    "surface_dice": "Surface Dice",
    "h95": "H95 ({unit})",
    "avd": "AVD (%)",
    "recall": "Lesion recall",
    "f1": "Lesion F1",
    "pixels": "Pixels found",
    "reference_pixels": "True pixels",
    "ml": "Found (ml)",
    "reference_ml": "True (ml)",
    "objects": "Objects found",
    "reference_objects": "True objects",
    "matched_objects": "Matched",
}
MEANINGS = {
    "surface_dice": (
        f"Surface Dice is the share of both borders that lies within {SURFACE_TOLERANCE:g} {{unit}} of the other."
    ),
    "h95": "95% of each border lies within H95 of the other; that is undefined where either mask is empty.",
    "avd": "AVD is the error in the volume, as a share of the true volume.",
    "objects": "Sizes and counts are means for one sample.",
}
