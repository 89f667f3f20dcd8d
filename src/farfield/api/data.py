"""Looking at a data set."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from farfield.core.assignments import data_settings, flatten
from farfield.core.errors import InputError, raise_problems
from farfield.data import audit, cache_space, mask_meaning
from farfield.data.entries import miscoded_sites, read_entries
from farfield.data.layouts import read_dataset
from farfield.data.layouts.rows import Source, path_of
from farfield.data.measures import site_measures
from farfield.data.preprocessing import ct_windows
from farfield.formats import hounsfield
from farfield.formats.files import readable


def inspect(data: Source, *, settings: Mapping[str, Any] | None = None, strict: bool = False) -> dict[str, Any]:
    """Describe a data set, and list what is wrong with it. Every file is decoded, and none is added to the cache.

    `settings` takes the `data.*` settings, such as the names of a manifest's columns. The result's `problems` would
    stop training, and with `strict` they raise `InputError`. Its `warnings` say how the data was understood.

    Example:
        found = farfield.inspect("my-data")
        print(found["task"], found["domains"], found["problems"])
    """
    chosen = data_settings(flatten(settings or {}), alone=True)
    dataset, path = read_dataset(data, chosen, labelled=False), path_of(data)
    entries, problems = read_entries(dataset, chosen, None, store=False, measure=True)
    labelled = [entry for entry in entries if entry.sample.is_labelled]
    notices, coding = list(dataset.notices), None
    if any(sample.is_labelled for sample in dataset.samples):
        missing, left_out = dataset.without_labels()
        problems, notices = problems + missing, notices + left_out
    else:
        problems.append(
            f"{path} has no labels or masks, which training needs: use class folders, masks beside the images, "
            "or a manifest with the column 'label', 'value' or 'mask' (or --set data.label=COLUMN)."
        )
    if infos := [entry.info for entry in entries if entry.sample.mask]:
        problems += miscoded_sites(entries, dataset, chosen)
        try:
            coding = mask_meaning.decide(infos, dataset, chosen)
            notices.append(coding.describe())
            notices += hounsfield.notices(ct_windows(infos, coding, dataset, chosen))
        except InputError as error:
            problems.append(str(error))
    else:
        notices += hounsfield.notices(ct_windows([entry.info for entry in labelled], None, dataset, chosen))
    counts = audit.class_counts(entries, coding)
    if any(each.sample.label for each in entries) and len(classes := list(next(iter(counts.values()), {}))) == 1:
        problems.append(f"{path} has only the class '{classes[0]}', and training needs two: add another.")
    problems += audit.without_negatives([entry.sample for entry in entries])
    problems = list(map(readable, problems))
    if strict:
        raise_problems(problems)
    # Samples that training leaves out are counted apart, so that the figures are those of a run.
    counted = labelled or entries
    domains = Counter(entry.sample.domain for entry in counted)
    return {
        "layout": dataset.layout,
        "task": dataset.task,
        "samples": len(counted),
        "unlabelled": len(entries) - len(labelled),
        "modalities": list(dataset.modalities),
        "domains": {domain: domains[domain] for domain in dataset.domains},
        "counts": counts,
        "values": audit.value_ranges(entries),
        "measures": site_measures(counted, coding),
        "splits": dict(Counter(split for entry in counted for split in entry.sample.splits)),
        "missing_classes": audit.missing_classes(entries),
        "shared_pictures": audit.shared_pictures(entries),
        "shared_patients": audit.shared_patients(entries),
        "problems": problems,
        "warnings": list(map(readable, notices + audit.warnings_for(entries))),
        "cache": cache_space.usage(),
    }
