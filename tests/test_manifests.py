"""Manifests of labels and numbers, as people keep them."""

import csv

import openpyxl
import pytest
from made_up import pixels, save
from openpyxl.styles import PatternFill

import farfield
from farfield.core.errors import by_cause
from farfield.core.settings import DataSettings
from farfield.data.dataset import Labels
from farfield.data.layouts import manifest, read_dataset
from farfield.data.layouts.asides import warn_of_asides
from farfield.data.preprocessing import Preprocessing
from farfield.tasks.base import TASKS

A, B, BOTH, NONE = Labels(("a",)), Labels(("b",)), Labels(("a", "b")), Labels(())


@pytest.fixture
def folder(tmp_path):
    for number in range(12):
        save(tmp_path / f"set/{number}.png", pixels("a", 0, number, size=4))
    return tmp_path / "set"


def write(file, rows, separator=","):
    file.parent.mkdir(exist_ok=True)
    with file.open("w", newline="", encoding="utf-8") as opened:
        csv.writer(opened, delimiter=separator).writerows(rows)
    return file


def read(folder, header, cells, *, labelled=True, separator=",", name="list.csv", **settings):
    """A table with one picture for each of the cells, or for each tuple of them."""
    rows = [[f"{n}.png", *([each] if isinstance(each, str) else each)] for n, each in enumerate(cells)]
    file = write(folder / name, [["path", *header.split()], *rows], separator)
    return read_dataset(file, DataSettings(**settings), labelled=labelled)


def labels_of(dataset):
    return [each.labels or each.label for each in dataset.samples]


def settings_of(task, classes):
    own = TASKS[task](classes, Preprocessing(size=16)).data_settings
    return {key.removeprefix("data."): value for key, value in own.items()}


def workbook(file, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(file)
    return book


def test_a_workbook_gives_its_visible_sheets_with_their_merged_cells(folder):
    book = workbook(
        file := folder / "list.xlsx",
        old=[["path", "value", "patient"], ["5.png", 1, "x"]],
        notes=[["Notes on the study"]],
        north=[["Ages"], [], ["path", "value", "patient"], ["0.png", 1.125, 7], ["1.png", 750], [], ["2.png", 0, "b"]],
        south=[["Patient", "path", "value"], ["c", "3.png", 2], ["c", "4.png", "#DIV/0!"]],
    )
    book["old"].sheet_state = "hidden"
    book["north"].merge_cells("C4:C5")
    book["north"]["XFD1048576"].fill = PatternFill("solid", fgColor="FF0000")
    book.save(file)
    found = read_dataset(file, DataSettings())
    assert [(each.value, each.group) for each in found.samples] == [(1.125, "7"), (750, "7"), (0, "b"), (2, "c")]
    assert "sheets notes have other columns" in found.notices[0] and "north, south are read as one" in found.notices[1]
    assert "row 3 of sheet south: 'value' is #DIV/0!" in found.problems[0]
    file.write_text("path,value")
    with pytest.raises(farfield.InputError, match="not a readable workbook"):
        farfield.inspect(file)


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["0", "-1", "1.250", "2e0", "NA", "12 kg"], [0, -1, 1.25, 2]),
        (["0,5", "1,250", "12"], [0.5, 1.25, 12]),
        (["0.000", "2.176", "12"], [0, 2.176, 12]),
        (["980", "1.250", "2.750,5"], [980, 1250, 2750.5]),
        (["980", "1,250", "2,750.5"], [980, 1250, 2750.5]),
        (["980", "1\u202f250", "2'750"], [980, 1250, 2750]),
    ],
)
def test_numbers_are_read_or_refused_by_row(cells, values, folder):
    found = read(folder, "value", cells)
    assert [each.value for each in found.samples] == values and len(found.problems) == len(cells) - len(values)


@pytest.mark.parametrize("separator", ";,\t")
@pytest.mark.parametrize(("mark", "decimals", "thousands"), [(".", "point", "comma"), (",", "comma", "point")])
def test_a_mark_that_may_part_thousands_is_asked_about(mark, decimals, thousands, separator, folder):
    cells = ["750", "980", f"2{mark}750", f"1{mark}000"]
    with pytest.raises(farfield.InputError, match=rf"row 4.*2750 or 2\.75.*thousands, --set data\.decimal={thousands}"):
        read(folder, "value", cells, separator=separator)
    for decimal, values in {thousands: [750, 980, 2750, 1000], decimals: [750, 980, 2.75, 1]}.items():
        assert [each.value for each in read(folder, "value", cells, decimal=decimal).samples] == values


@pytest.mark.parametrize(
    ("usual", "far"),
    [
        (range(3, 12), [999999]),
        (range(20, 80, 10), [-999, 9999, 9999]),
        ([0, 1, 2] * 3, [99]),
        ([1, 2, 5, 20, 90, 400, 3000], []),
        ([0, 1, 2, 100] * 3, []),
    ],
)
def test_values_far_from_all_others_are_named(usual, far, folder):
    cells = list(map(str, [*usual, *far]))
    found = read(folder, "value", cells)
    assert [each.value for each in found.samples] == list(usual) and len(found.problems) == len(far)
    assert len(read(folder, "value", cells, keep_outliers=True).samples) == len(cells)


def test_inspect_shows_each_sites_values(folder, cli):
    read(folder, "value domain", [("3", "x"), ("4", "x"), ("11.5", "x"), ("7", "y")])
    assert farfield.inspect(folder / "list.csv")["values"]["x"] == {"least": 3, "median": 4, "most": 11.5}
    assert ["x", "3", "4", "11.5"] in [line.split() for line in cli("inspect", folder / "list.csv").out.splitlines()]


def test_labels_are_joined_by_semicolons_or_bars(folder):
    found = read(folder, "label", ["b; a;", "No Finding", "None", "a|b", "a", "#N/A"])
    assert labels_of(found) == [BOTH, NONE, NONE, BOTH, A] and "row 7" in found.problems[0]


def test_a_second_way_to_join_labels_is_refused(folder):
    with pytest.raises(farfield.InputError, match="several labels in one cell, as in 'a, b'"):
        read(folder, "label", ["a;b", "a", "b", "a, b", "b;a", "none"])


def test_slips_in_names_and_patients_are_told(folder):
    read(folder, "label patient", [("a;b", "1"), ("A", "\uff11"), ("a.", ""), ("b;a", "1.23E+11"), ("none", "2")])
    found = farfield.inspect(folder / "list.csv")
    assert found["counts"]["all"] == {"a": 3, "a.": 1, "b": 2}
    for told in (
        "classes 'a' and 'a.'",
        "patients '1' and '\uff11'",
        "1 rows name no patient",
        "rounded 1 patient ids",
    ):
        assert told in " ".join(found["warnings"])


def test_one_joined_cell_is_a_slip_and_leaves_the_task(folder):
    cells = ["a", "b", "a; b", "a", "b", "a", ""]
    found = read(folder, "label", cells, labelled=False)
    assert found.task == "classification" and labels_of(found) == ["a", "b", "a", "b", "a", None]
    assert "row 4: 'a; b' is a likely slip" in found.problems[0]
    assert labels_of(read(folder, "label", cells, multilabel=True)) == [A, B, BOTH, A, B, A, NONE]


def test_blank_lists_are_negative_only_where_nothing_speaks_against_it(folder):
    scattered, unfinished = ["", "a;b", "a", "", "a;b", "b"], ["a;b", "a", "b;a", "b", "", "", ""]
    assert labels_of(read(folder, "label", scattered)) == [NONE, BOTH, A, NONE, BOTH, B]
    assert labels_of(read(folder, "label", [*scattered, "none"])) == [BOTH, A, BOTH, B, NONE]
    assert labels_of(read(folder, "label", unfinished, blanks="negative"))[4:] == [NONE] * 3
    for header, cells in {"label": unfinished, "label site": zip(scattered, "xyyxyy", strict=True)}.items():
        with pytest.raises(farfield.InputError, match=r"blanks=negative.*blanks=unknown"):
            read(folder, header, cells)


def test_blank_rows_of_a_table_to_label_are_unlabelled(folder):
    model = settings_of("multilabel", ["a", "b"])
    scored = read(folder, "label", ["", "a", "", "a;b"], name="to-label.csv", **model)
    assert labels_of(scored) == [A, BOTH] and not scored.problems
    renamed = read(folder, "patient asked label", [("p", "", ""), ("q", "1", "a")], **model)
    assert labels_of(renamed) == [A] and len(renamed.notices) == 1 and "1 samples have no label" in renamed.notices[0]
    assert labels_of(read(folder, "label", ["", "a"], labelled=False, **model)) == [A, None]


def test_blanks_in_columns_of_0_and_1(folder):
    cells = [("1.0", "no"), ("-1", "TRUE"), ("", ""), ("0", ""), ("2", "0")]
    with pytest.raises(farfield.InputError, match=r"1 blank cells.*blanks=negative.*blanks=unknown"):
        read(folder, "A B", cells, labels="a,b")
    found = read(folder, "A B", cells, labels="a,b,c", blanks="unknown")
    assert labels_of(found) == [Labels(("a",), ("b",)), Labels(("b",), ()), Labels((), ("a",))]
    assert "row 6: 'a' is '2'" in found.problems[0] and "no column for c" in found.notices[0]
    assert labels_of(read(folder, "A B", cells, labels="a,b", blanks="negative"))[2:] == [Labels((), ("a", "b"))] * 2
    ticks = [("1", ""), ("1", "1"), ("", "1")]
    assert [each.absent for each in labels_of(read(folder, "a b", ticks, labels="a,b"))] == [("b",), (), ("a",)]
    with pytest.raises(farfield.InputError, match="No sample is known to be without a, b"):
        read(folder, "a b", ticks, labels="a,b", blanks="unknown")


def test_columns_with_one_1_in_each_row_are_classes(folder):
    cells = [("1", "0", "30"), ("0.0", "1.0", "41"), ("1", "0", "1")]
    for settings in ({}, {"labels": "a,b"}, settings_of("classification", ["a", "b"])):
        assert labels_of(read(folder, "a b age", cells, **settings)) == ["a", "b", "a"]
    assert read(folder, "a b age", cells, **settings_of("multilabel", ["a", "b"])).task == "multilabel"


def test_a_models_own_class_is_never_a_missing_label(folder):
    model = settings_of("classification", ["1", "NA", "None", "x;y"])
    cells = ["NA", "none", "01", "1", "x;y", "nan"]
    assert labels_of(read(folder, "label", cells, labelled=False, **model)) == ["NA", "None", "1", "1", "x;y", None]
    model = settings_of("multilabel", ["NA", "No Finding"])
    assert labels_of(read(folder, "label", ["NA", "No Finding"], **model)) == [Labels(("NA",)), Labels(("No Finding",))]


def rows_read(folder, header, text):
    rows = [[f"{row[0]}.png", *row[1:]] for row in map(str.split, text.split(","))]
    return read_dataset(write(folder / "list.csv", [["path", *header.split()], *rows]), DataSettings())


def test_a_row_for_each_finding_and_reader_gives_one_sample(folder):
    found = rows_read(folder, "label rad_id", "0 none R1, 0 none R2, 1 a R1, 1 b R1, 1 a R2, 2 b R1, 3 a R1, 3 b R1")
    assert labels_of(found) == [NONE, BOTH, B, BOTH]
    assert "Readers disagree on 1 pictures: 1.png (R1: a, b; R2: a)" in found.notices[-1]
    assert labels_of(rows_read(folder, "label", "0 a, 0 b, 1 a, 2 b, 2 a, 2 a, 3 b")) == [BOTH, A, BOTH, B]


@pytest.mark.parametrize("header", ["label reader", "label note", "value note"])
def test_readers_who_give_one_answer_each_must_agree(header, folder):
    found = rows_read(folder, header, "0 1 X, 0 1 Y, 1 1 X, 1 2 Y, 2 2 X, 2 2 Y, 3 2 X, 3 1 Y")
    assert [float(each.label or each.value) for each in found.samples] == [1, 2]
    assert len(found.problems) == 2 and "row 4: the rows of 1.png disagree" in found.problems[0]


@pytest.mark.parametrize(
    ("table", "start"),
    [("set/list.csv", "set/"), ("tables/list.csv", "set/"), ("set/list.csv", "D:\\study\\old name\\")],
)
def test_paths_may_hold_from_another_folder(table, start, folder):
    file = write(folder.parent / table, [["path", "label"], *([f"{start}{n}.png", "ab"[n % 2]] for n in range(12))])
    (folder / "11.png").unlink()
    found = read_dataset(file, DataSettings())
    assert [each.images for each in found.samples] == [(folder / f"{n}.png",) for n in range(11)]
    assert "do not hold from" in found.notices[0] and "row 13" in found.problems[0]


def test_paths_that_fit_two_folders_are_refused(tmp_path):
    for copy in ("raw", "cropped"):
        save(tmp_path / copy / "x/0.png", pixels("a", 0, 0))
    with pytest.raises(farfield.InputError, match="fit several folders"):
        read_dataset(write(tmp_path / "list.csv", [["path", "label"], ["x/0.png", "a"]]), DataSettings())


@pytest.mark.parametrize(
    ("names", "classes"), [("p16 p53 p63", "p16 p53 p63"), ("p10 p11 p12", "x y"), ("p01 p07", "x y")]
)
def test_proteins_are_classes_and_counted_folders_patients(names, classes, tmp_path):
    for top in "xy":
        for name in names.split():
            save(tmp_path / top / name / "0.png", pixels("a", 0, 0))
    assert set(labels_of(read_dataset(tmp_path, DataSettings(global_ids=True)))) == set(classes.split())


def test_one_cause_is_one_message_with_a_count(folder, cli):
    rows = [["path", "label"], ["0.png", "a"], ["1.png", ""], *([f"gone/{name}.png", "b"] for name in "abcde")]
    file = write(folder / "list.csv", rows)
    missing, empty = by_cause(read_dataset(file, DataSettings()).problems)
    assert "row 4: gone/a.png does not exist" in missing and "row 3: 'label' is empty" in empty
    assert missing.endswith("Likewise for 4 more: row 5, row 6, row 7, row 8.")
    assert cli("inspect", file).out.count("does not exist") == 1


SAMPLES = [[f"{n}.png", "north" if n % 2 else "south", str(n + 1)] for n in range(6)]


@pytest.mark.parametrize(
    ("at", "row"),
    [
        (6, ["Total", "", "21"]),
        (6, ["Mean:", "", "3"]),
        (6, ["Total (n = 6)", "", "21"]),
        (6, ["Total: 6 pictures"] * 3),
        (6, ["Source: the clinic's archive, 2019/20.", "", ""]),
        (6, ["", "", "21"]),
        (6, ["", "Measured in May", ""]),
        (3, ["", "north Total", "6"]),
        (0, ["", "", "years"]),
        (0, ["(file)", "", "[years]"]),
    ],
)
def test_a_row_of_totals_or_units_is_left_out_and_named(folder, at, row):
    rows = [["path", "site", "value"], *SAMPLES[:at], row, *SAMPLES[at:]]
    workbook(folder / "list.xlsx", sheet=rows)
    for file in (write(folder / "list.csv", rows, ";"), folder / "list.xlsx"):
        dataset = read_dataset(file, DataSettings())
        assert [each.value for each in dataset.samples] == [1, 2, 3, 4, 5, 6] and not dataset.problems
        assert f"left out row {at + 2}," in " ".join(dataset.notices)


@pytest.mark.parametrize(("at", "row"), [(6, ["", "north", "9"]), (0, ["", "south", "9"]), (3, ["", "", "9"])])
def test_a_sample_that_lost_its_path_is_no_total(folder, at, row):
    file = write(folder / "list.csv", [["path", "site", "value"], *SAMPLES[:at], row, *SAMPLES[at:]])
    (problem,) = read_dataset(file, DataSettings()).problems
    assert f"row {at + 2}: 'path' is empty" in problem


def test_a_folder_in_the_last_row_is_no_note(folder):
    (folder / "head scan").mkdir()
    listed = manifest.read_images(write(folder / "list.csv", [["path"], ["0.png"], ["head scan"]]))
    assert not listed.notices and "head scan" in listed.problems[0]  # it holds no scan


def test_a_list_of_pictures_to_predict_may_have_a_total_too(folder, capsys):
    file = write(folder / "list.csv", [["path", "site", "value"], *SAMPLES, ["Total", "", "21"]])
    listed = manifest.read_images(file)
    warn_of_asides(listed.notices)
    assert len(listed.samples) == 6 and not listed.problems and "row 8" in " ".join(capsys.readouterr().err.split())


def test_a_picture_whose_id_is_a_word_for_a_total_stays(folder):
    (folder / "1.png").rename(folder / "mean.png")
    file = write(folder / "list.csv", [["path", "label"], ["0", "a"], ["2", "b"], ["mean", "a"]])
    assert [each.name for each in read_dataset(file, DataSettings()).samples] == ["0", "2", "mean"]
