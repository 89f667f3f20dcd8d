"""A request's files as samples. Nothing but these files is read."""

import contextlib
import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from farfield.core.errors import InputError, raise_problems
from farfield.core.names import fold
from farfield.data.dataset import Sample
from farfield.data.inputs import samples_of
from farfield.data.layouts.image_files import gather
from farfield.data.preprocessing import Preprocessing
from farfield.formats.dicom_headers import SERIES_NAME, header_of, read_elements
from farfield.formats.files import files_of, is_image, stem
from farfield.formats.itk_files import ItkFormat
from farfield.formats.picture_files import Pictures
from farfield.formats.registry import format_named, format_of

DEEPEST = 8  # folders of a name that are kept
# Every mention of a header's file of voxels, with its value if that is a plain name.
VOXEL_FILE = re.compile(rb"(?i)(?:ElementDataFile|data ?file)(?:[ \t]*[=:][ \t]*(?!LIST)(\w[\w .()+,-]*)\r?\n)?")


@dataclass(frozen=True)
class Upload:
    sample: Sample
    pixels: int  # that its headers state


@dataclass(frozen=True)
class Refusal:
    name: str
    cause: str


def stage(
    folder: Path, files: Sequence[tuple[str, Path]], preprocessing: Preprocessing, among_others: bool = False
) -> list[Upload | Refusal]:
    """In the order of the files. The files of a series, a header with its voxels, or modalities make one sample.

    `among_others` says that their folder has further series, so that its name cannot stand for one.
    """
    tree = Tree(folder, preprocessing)
    found: dict[Path, list[Sample | Refusal]] = {}  # under the first of their files
    for name, part in files:
        try:
            found[tree.add(name, part)] = []
        except InputError as error:
            found[part] = [Refusal(name, str(error))]

    images, others = gather(folder, list(tree.names), series=preprocessing.takes_scans)
    used: set[Path] = set()
    for image in [*images, *others]:
        own, problems = files_of(image), list[str]()
        if used.issuperset(own):  # another modality of a sample
            continue
        try:
            samples = list(samples_of([image], preprocessing, problems))
            raise_problems(problems)
        except InputError as error:
            found[own[0]].append(Refusal(tree.name_of(image, among_others), str(error)))
            continue
        for sample in samples:
            used.update(own := sample.files)
            name, doubt = tree.name_of(sample.images[0], among_others), tree.doubt(own)
            found[own[0]].append(Refusal(name, f"{name} {doubt}") if doubt else replace(sample, name=name))
    for file in tree.names.keys() - used:
        if not is_image(file):  # such as an index, which a reader of the images beside it might follow
            file.unlink()
    staged = [each for items in found.values() for each in items]
    return [Upload(each, sum(map(_pixels, each.images))) if isinstance(each, Sample) else each for each in staged]


def in_own_names(text: str, folder: Path, about: Upload | Refusal) -> str:
    """A message without the service's paths."""
    if isinstance(about, Upload):
        text = text.replace(f"{about.sample.images[0]} ", f"{about.sample.name} ")
    return re.sub(rf"{re.escape(str(folder) + os.sep)}\d+[/\\]?", "", text)


class Tree:
    """The files under their own folders and names, which tell series and modalities apart.

    The first file of a name lies under `0/`, the second under `1/`, and so on. DICOM slices all lie under `0/`,
    since their headers tell them apart.
    """

    def __init__(self, folder: Path, preprocessing: Preprocessing) -> None:
        self.folder, self.preprocessing = folder, preprocessing
        self.names: dict[Path, str] = {}
        self.namesakes = Counter[object]()

    def add(self, name: str, part: Path) -> Path:
        inside = _inside(name)
        copy = self.namesakes[self._key(inside)]
        file = self.folder / str(copy) / inside
        if copy and self._is_slice(part):
            file = self.folder / "0" / inside.with_name(f"{inside.stem} ({copy + 1}){inside.suffix}")
        self.namesakes[self._key(inside)] += 1
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.touch(exist_ok=False)
            part.replace(file)
        except (OSError, ValueError) as error:
            raise InputError(f"'{name}' cannot be the name of a file here: rename it.") from error
        if isinstance(format_named(file), ItkFormat) and not all(VOXEL_FILE.findall(file.read_bytes())):
            file.unlink()
            raise InputError(f"{name} keeps its voxels elsewhere: save it as one .nrrd or .mha file.")
        self.names[file] = name
        return file

    def doubt(self, files: Sequence[Path]) -> str | None:
        """Why these files may not all be one sample's."""
        if len(files) == 1:
            return None
        for file in files:
            if self.namesakes[self._key(self._within(file))] > 1 and not self._is_slice(file):
                return (
                    f"needs {self.names[file]}, and several files have that name, so they could belong to another "
                    "sample: send each sample's files with their folder, or by themselves."
                )
        if len({header.patient for header in map(header_of, files) if header} - {""}) > 1:
            return "has files of several patients, by their DICOM headers: give each patient a folder."
        return None

    def name_of(self, image: Path, among_others: bool) -> str:
        """A folder's only series has the folder's name. Any other is named after its header and its first file."""
        if image in self.names:
            return self.names[image]
        place = self._within(image)
        if SERIES_NAME.fullmatch(place.name) and not image.exists():
            place = place.parent
        elif place.parts and not among_others:
            return place.as_posix()
        first = files_of(image)[0]
        elements = read_elements(first, pixels=False)
        title = f"series {elements.get('SeriesNumber') or ''} {elements.get('SeriesDescription') or ''}"
        return (place / " ".join([*re.findall(r"[\w+-]+", title), "from", stem(first)])).as_posix()

    def _within(self, path: Path) -> Path:
        return Path(*path.relative_to(self.folder).parts[1:])

    def _key(self, inside: Path) -> object:
        """Modalities find each other whatever their suffixes."""
        return fold(str(inside.parent / stem(inside) if len(self.preprocessing.modalities) > 1 else inside))

    def _is_slice(self, file: Path) -> bool:
        header = header_of(file) if self.preprocessing.takes_scans else None
        return header is not None and header.kind in ("frame", "damaged")


def _inside(name: str) -> Path:
    parts = [part for part in (each.strip(" .") for each in re.split(r"[/\\:]", name)) if part]
    return Path(*parts[-DEEPEST:] or ["file"])


def _pixels(image: Path) -> int:
    with contextlib.suppress(Exception):  # of every kind in a damaged file, whose fault the decoder will name
        return max(0, (format_of(image) or Pictures()).count_pixels(image))
    return 0
