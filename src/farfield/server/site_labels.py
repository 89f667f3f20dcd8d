"""A site's samples in their random order, each tied to its row of the table by path and by content."""

import contextlib
import os
import re
import time
from collections import defaultdict
from collections.abc import Container
from pathlib import Path

from farfield.adaptation.samples import raise_or_skip
from farfield.adaptation.to_label import MANIFEST, MOST_ROWS, digest_of, size_of
from farfield.core.console import warn
from farfield.core.errors import InputError, abridge
from farfield.core.names import natural_order
from farfield.core.random import derive_seed
from farfield.data.dataset import Sample
from farfield.data.inputs import find_samples
from farfield.data.layouts.cells import Row
from farfield.data.layouts.columns import ASKED, AT_RANDOM, DIGEST, TIME
from farfield.formats.files import Locator
from farfield.server.label_table import NO, YES, LabelTable, Mark
from farfield.tasks import Task

OUTLINES, SET_ASIDE = "outlines", "set-aside.csv"
UNFIT_FOR_A_CELL = re.compile(r"^\s|\s$|[\x00-\x1f\udc80-\udcff]")
FILLED_SHARE = 0.8  # of the first rows of `check`'s table; a person leaves the unclear ones empty
SETTLING_SECONDS = 0.1


class SiteLabels:
    """A sample goes by its path in the table. Only one thread at a time may use it."""

    def __init__(self, site: Path, out: Path, task: Task) -> None:
        self.site, self.out, self.task = site, out, task
        self.table = LabelTable(out / MANIFEST, task)
        self.problems: list[str] = []
        self.samples = self._drawn()
        self.first = list(self.samples)[: min(MOST_ROWS, task.site_samples)]  # which have a row from the start
        self.rows: dict[str, Row] = {}
        self.notices: list[str] = []
        self._take_up(self.table)

    def _drawn(self) -> dict[str, Sample]:
        """Each sample's place depends on its name within the site alone, so adding others does not reorder them."""
        found, self.problems = find_samples(self.site, self.task.preprocessing)
        found.sort(key=lambda each: derive_seed(Path(os.path.relpath(each.images[0], self.site)).as_posix()) % 16**8)
        samples = {}
        for sample in found:
            if UNFIT_FOR_A_CELL.search(path := self.table.relative(sample.images[0])):
                self.problems.append(f"A table cannot hold the name {sample.name!r}: rename the file.")
            elif not path.startswith(f"{OUTLINES}/"):
                samples[path] = sample
        if not samples:
            raise_or_skip(self.problems, 0, skip_bad=False)
        return samples

    def mark(self, path: str) -> Mark:
        return self.table.mark(self.rows.get(path, {}))

    def marks(self) -> dict[str, Mark]:
        """Of the samples that are labelled or skipped."""
        return {path: mark for path, row in self.rows.items() if (mark := self.table.mark(row)).is_given}

    def at_random(self) -> set[str]:
        """The labelled samples that the random draw has reached."""
        return {path for path, row in self.rows.items() if row.get(AT_RANDOM) == YES and row.get(self.table.label)}

    def put(self, path: str, mark: Mark, shown: Container[str]) -> None:
        """Save a mark, or change nothing if that fails. `shown` is as for `extend_draw`."""
        row = self._row(path)
        before, was_random = dict(row), self.mark(path).is_given and row.get(AT_RANDOM) == YES
        noted = {DIGEST: self._digest(path), AT_RANDOM: YES if was_random else NO}
        row |= self.table.cells(mark) | (noted if mark.is_given else dict.fromkeys(noted, ""))
        try:
            self.extend_draw(shown)
            self.table.save()
        except OSError:
            row.clear()
            row |= before
            raise

    def extend_draw(self, shown: Container[str] = ()) -> None:
        """Note as drawn each sample up to the first that is neither answered nor `shown` to someone.

        So one that was sought out for a rare class counts once the draw would have come to it anyway. If it never
        did, the later draws would be short of that class.
        """
        for path in self.samples:
            if self.mark(path).is_given:
                self.rows[path][AT_RANDOM] = YES
            elif path not in shown:
                return

    def follow_edits(self) -> None:
        """Read the table again if someone else has written it."""
        stamp = self.table.stamp
        while stamp != (stamp := self.table.stamp_on_disk()):
            time.sleep(SETTLING_SECONDS)  # a spreadsheet may be halfway through saving
        if stamp != self.table.stamp:
            self.read_again()

    def read_again(self) -> None:
        self._take_up(LabelTable(self.table.file, self.task))

    def _take_up(self, table: LabelTable) -> None:
        as_read, aside = list(map(dict, table.rows)), LabelTable(self.out / SET_ASIDE, self.task)
        _complete_notes(table)
        rows, lost = self._link(table, aside)
        notices = self._restore_newer(table, rows)
        for path, row in rows.items():
            if table.mark(row).is_given:
                row |= {DIGEST: row.get(DIGEST) or self._digest(path), AT_RANDOM: row.get(AT_RANDOM) or NO}
        listed = {id(row) for row in table.rows}
        if gone := [table.path(row) for row in lost if id(row) in listed and not table.is_filled_in(row)]:
            notices.append(f"No longer at the site, and taken off the list: {abridge(gone, 3)}.")
        if kept := list(filter(table.is_filled_in, lost)):
            notices.append(
                f"These files are missing or have changed: {abridge(list(map(table.path, kept)), 3)}. "
                f"Their labels are kept in {aside.file}, and count again when the files are back."
            )
        if any(id(row) in listed for row in kept):  # first, so that a crash leaves them in both files
            aside.rows += [row for row in kept if id(row) in listed]
            aside.save()
        earlier, lost_ids = (self.table, self.rows), set(map(id, lost))
        table.rows = [row for row in table.rows if id(row) not in lost_ids]
        table.rows += [row for row in rows.values() if id(row) not in listed]
        self.table, self.rows = table, rows
        for path in self.first:
            self._row(path)
        self.extend_draw()
        try:
            if table.rows != as_read or AT_RANDOM not in table.header:
                table.save()
        except OSError:
            self.table, self.rows = earlier
            raise
        if not kept:
            aside.file.unlink(missing_ok=True)
        elif len(kept) < len(aside.rows):
            aside.rows = kept
            aside.save()
        for notice in notices:
            if notice not in self.notices:
                warn(notice)
        self.notices = notices

    def _link(self, table: LabelTable, aside: LabelTable) -> tuple[dict[str, Row], list[Row]]:
        """Each sample's row, and the rows that are of no sample. A label follows a file that was moved or renamed."""
        rows, strays, locator = dict[str, Row](), list(aside.rows), Locator(self.out)
        for row in table.rows:
            path = table.path(row)
            if path not in self.samples and (found := locator.find(path)):
                path = table.relative(found)
            if not self._fits(row, path):
                strays.append(row)
                continue
            row |= self._paths(path)
            if path not in rows or not table.mark(rows[path]).is_given:
                rows[path] = row
        by_size = defaultdict(list)
        for path, sample in self.samples.items() if any(row.get(DIGEST) for row in strays) else ():
            with contextlib.suppress(OSError):
                by_size[size_of(sample)].append(path)
        lost: list[Row] = []
        for row in strays[::-1]:  # the newest first
            alike = sorted(by_size[row.get(DIGEST, "").partition("-")[0]], key=lambda each: _differs(each, row, table))
            free = (each for each in (table.path(row), *alike) if not table.mark(rows.get(each, {})).is_given)
            if not (home := next((each for each in free if self._fits(row, each)), None)):
                lost.insert(0, row)
            elif home in rows:
                rows[home] |= {name: cell for name, cell in row.items() if cell} | self._paths(home)
                row.clear()
            else:
                row |= self._paths(home)
                rows[home] = row
        table.rows = list(filter(None, table.rows))
        labels = [row for row in table.rows if row[table.label]]
        if len(labels) > 1 and not any(row[table.label] for row in rows.values()):
            raise InputError(
                f"{table.file} has {len(labels)} labels, and none is of a file in {self.site}. They are of another "
                f"site, with files such as {table.path(labels[0])}: choose another --out for this one. "
                "If it is the same site, put its files back where the table's paths lead."
            )
        return rows, lost

    def _restore_newer(self, table: LabelTable, rows: dict[str, Row]) -> list[str]:
        """A spreadsheet that was left open writes its older copy over the labels that were given meanwhile."""
        restored = []
        for path, ours in self.marks().items():
            theirs = table.mark(rows.get(path, {}))
            is_typed = theirs.label and not theirs.time
            if ours.order > theirs.order and not is_typed and self._fits(self.rows[path], path):
                noted = {name: self.rows[path][name] for name in (DIGEST, AT_RANDOM)}
                rows.setdefault(path, dict(self.rows[path])).update(table.cells(ours) | noted)
                restored.append(path)
        older = f"{table.file} was saved from an older copy, so the newer labels were put back"
        return [f"{older}: {abridge(restored, 3)}."] if restored else []

    def _fits(self, row: Row, path: str) -> bool:
        return path in self.samples and (not row.get(DIGEST) or row[DIGEST] == self._digest(path))

    def _digest(self, path: str) -> str:
        try:
            return digest_of(self.samples[path])
        except OSError:  # it was removed meanwhile
            return ""

    def _paths(self, path: str) -> Row:
        return dict(zip(self.table.images, map(self.table.relative, self.samples[path].images), strict=True))

    def _row(self, path: str) -> Row:
        if path not in self.rows:
            group = self.samples[path].group
            self.rows[path] = self._paths(path) | ({"patient": group} if group else {})
            self.table.rows.append(self.rows[path])
        return self.rows[path]


def _differs(path: str, row: Row, table: LabelTable) -> bool:
    return Path(path).name != Path(table.path(row)).name


def _complete_notes(table: LabelTable) -> None:
    """For a table from `check`, whose first rows are a random draw, or from the page of release 0.3."""
    if AT_RANDOM in table.header:
        return
    paths, filled, drawn = list(map(table.path, table.rows)), 0, 0
    for count, row in enumerate(table.rows, 1):
        if row.pop(ASKED, ""):
            row[TIME] = "unknown"
        elif row[table.label] and (filled := filled + 1) >= FILLED_SHARE * count:
            drawn = count
    was_sorted = paths in (sorted(paths), sorted(paths, key=str.casefold), natural_order(paths))
    for row in [] if was_sorted else table.rows[:drawn]:
        if row[table.label]:
            row[AT_RANDOM] = YES
