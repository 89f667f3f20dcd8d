import base64
import io
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
from made_up import read_rows, save
from PIL import Image
from playwright.sync_api import sync_playwright
from sklearn.calibration import calibration_curve
from sklearn.metrics import confusion_matrix

import farfield
from farfield.data.dataset import Sample
from farfield.display.tables import Table
from farfield.pipeline.card import ModelCard
from farfield.report.model_page import POOLED, ModelPage
from farfield.tasks.outcomes import Outcome
from farfield.tasks.steps import Review, Thresholds

# Site, reference, and the probability of the first class.
CASES = [("<b>", "<script>", p) for p in (0.99, 0.9, 0.8, 0.4)]
CASES += [("y", "dog", p) for p in (0.02, 0.3, 0.45, 0.97)] + [("y", "fox", 0.65), ("y", "Dog", 0.1)]


def outcome(name, site, label, probabilities):
    return Outcome(Sample(name, (), site, label), name, None, None, 0, np.array(probabilities))


def changed(page, **fields):
    return replace(page, card=page.card.model_copy(update=fields))


@pytest.fixture
def evidence(classifier):
    outcomes = [outcome(f"{n}.png", site, label, [p, 1 - p]) for n, (site, label, p) in enumerate(CASES)]
    tried = Table("tried", "What was tried", ["Candidate", "Score"], [["<b>one</b>", "70"]])
    card, verdict = ModelCard.read(classifier / "model.json"), ["Expect 70%.", "That is a guess."]
    page = ModelPage(
        "<b>Model", verdict, True, card, "accuracy", outcomes, "Left out.", {}, {"Licence": "<b>MIT</b>"}, [tried]
    )
    return changed(page, classes=["<script>", "dog"], review=Review(below=0.75, accuracy=0.95))


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


def written(evidence, folder):
    evidence.write(folder / "page.html")
    return (folder / "page.html").read_text("utf-8")


def opened(browser, evidence, folder, width):
    written(evidence, folder)
    page, requests = browser.new_page(viewport={"width": width, "height": 800}), []
    page.on("request", lambda request: requests.append(request.url))
    page.goto((folder / "page.html").as_uri())
    assert [url for url in requests if not url.startswith("data:")] == [(folder / "page.html").as_uri()]
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    return page


def cells(page, table):
    return [" ".join(row.split()) for row in page.locator(f"table.{table} tbody tr").all_inner_texts()]


def random_outcomes(classes, count):
    random = np.random.default_rng(0)
    drawn = random.dirichlet(np.full(len(classes), 0.5 / len(classes) + 0.01), count)
    return [outcome(str(n), "a", classes[random.choice(len(classes), p=each)], each) for n, each in enumerate(drawn)]


@pytest.mark.parametrize("width", [1280, 360])
def test_the_page_shows_a_worked_case(width, evidence, browser, tmp_path):
    page = opened(browser, evidence, tmp_path, width)
    assert page.inner_text(".verdict h2") == "Expect 70%." and page.locator("script, b, .warning").count() == 0
    assert page.get_attribute("meta[name=generator]", "content") == "Farfield"
    assert page.locator("table.classes").bounding_box()["width"] <= width - 32  # within the margins
    assert cells(page, "sites") == ["<b> 4 75% 30% to 95%", "y 6 67% 30% to 90%"]
    assert cells(page, "classes") == [
        "fox * 1 0% 0% to 79% 100% 70% to 100%",
        "<script> 4 75% 30% to 95% 67% 30% to 90%",
        "dog 5 80% 38% to 96% 80% 38% to 96%",
    ]
    assert cells(page, "matrix") == ["<script> 3 1 ·", "dog 1 4 ·", "fox 1 · ·"]
    assert "marks 40% of them. Of the other 6, it gets 83% right" in page.inner_text("body")
    assert "<b>MIT</b>" in page.inner_text("dl") and cells(page, "tried") == ["<b>one</b> 70"]


def test_figures_that_differ_say_why(evidence, tmp_path):
    """At a, 9 of 10 dogs are found. At b, 1 of 5 cats is the likelier class, and all five reach the threshold."""
    cases = [("a", "dog", 0.1)] * 9 + [("a", "dog", 0.9), ("b", "cat", 0.9)] + [("b", "cat", 0.4)] * 4
    outcomes = [outcome(f"{n}.png", site, label, [p, 1 - p]) for n, (site, label, p) in enumerate(cases)]
    page = changed(evidence, classes=["cat", "dog"], steps=[Thresholds(values={"cat": 0.3}, sensitivity=0.5)])
    task = page.card.make_task()
    page = replace(page, outcomes=outcomes, headline=task.estimate(outcomes, "accuracy"), headline_is=POOLED)
    text = written(page, tmp_path)
    assert re.search(r"<tfoot>.*<strong>67%</strong>", text) and POOLED in text
    assert "sensitivities average 55%" in text and "In the accuracy, 67%" in text
    assert "finds cat from a probability of 0.3 on" in text
    assert "Its likeliest class misses most samples of cat (1 of 5 found)." in task.calibrator.remarks(outcomes)


def test_an_auc_of_several_sites_says_how_they_were_joined(evidence):
    """Each site ranks perfectly, but the dog of a lies above the cat of b: 3 of 4 pairs are in order."""
    cases = [("a", "cat", 0.9), ("a", "dog", 0.7), ("b", "cat", 0.3), ("b", "dog", 0.1)]
    outcomes = [outcome(f"{n}.png", site, label, [p, 1 - p]) for n, (site, label, p) in enumerate(cases)]
    calibrator = changed(evidence, classes=["cat", "dog"]).card.make_task().calibrator
    assert re.match(r"Its AUC is 0.75 .* pooled, and 1.00 .* within sites", calibrator.remarks(outcomes)[0])
    assert calibrator.ranking(outcomes).value == 1 and "pooled" not in calibrator.remarks(outcomes[:2])[0]


def test_two_hundred_classes_fit_a_narrow_page(evidence, browser, tmp_path):
    classes = [f"a rather long name of class {number}" for number in range(200)]
    many = replace(
        changed(evidence, classes=classes), outcomes=random_outcomes(classes, 600), metric="balanced_accuracy"
    )
    page = opened(browser, many, tmp_path, 360)
    assert len(cells(page, "classes")) == 200 and page.locator("img[alt='The confusion matrix']").count() == 1


def test_the_surest_mistakes_are_shown_first_or_not_at_all(classifier, tmp_path):
    for number in range(4):
        file = save(tmp_path / f"{number}.png", np.full((9, 9), 60 * number, np.uint8))
        wrong = {"cat": "dog", "dog": "cat"}[farfield.load(classifier).predict(file)[0].label]
        save(tmp_path / f"data/x/{wrong}/{number}.png", Image.open(file))

    def greys(count):
        farfield.evaluate(classifier, tmp_path / "data", out=tmp_path / "out", settings={"page.mistakes": count})
        mistakes, _, heat_maps = (tmp_path / "out/report.html").read_text("utf-8").partition("Where does it look?")
        assert heat_maps.count("image/jpeg") <= count
        jpegs = re.findall(r"image/jpeg;base64,([^\"]+)", mistakes)
        return [round(np.mean(Image.open(io.BytesIO(base64.b64decode(each)))) / 60) for each in jpegs]

    shown, rows = greys(12), read_rows(tmp_path / "out/samples.csv")
    wrong = sorted((row for row in rows if row["label"] != row["reference"]), key=lambda row: -float(row["confidence"]))
    assert len(shown) == 4 and shown == [int(row["path"][-5]) for row in wrong]
    assert greys(1) == shown[:1] and greys(0) == []


@pytest.mark.parametrize(
    ("review", "words"),
    [
        (None, "has no threshold"),
        (Review(below=1.5, accuracy=0.95), "Every picture is marked"),
        (Review(below=0.999, accuracy=0.95), "Here that marks every picture"),
    ],
)
def test_the_edges_are_put_into_words(review, words, evidence, tmp_path):
    assert words in written(changed(evidence, review=review), tmp_path)


def test_a_page_without_scores_warns(evidence, tmp_path):
    assert 'class="verdict warning"' in written(replace(evidence, outcomes=[], works=False), tmp_path)


def test_the_curves_and_counts_agree_with_their_definitions(evidence):
    pictures = random_outcomes(list("uvwx"), 500)
    scores = changed(evidence, classes=list("uvwx")).card.make_task().counts(pictures)
    true, said = ["uvwx".index(each.sample.label) for each in pictures], [each.result.argmax() for each in pictures]
    correct, confidence = np.equal(true, said), np.array([each.result.max() for each in pictures])
    assert (scores.confusion == confusion_matrix(true, said)).all()
    np.testing.assert_allclose(scores.reliability().T[[1, 0]], calibration_curve(correct, confidence, n_bins=10))
    literal = [((confidence < each).mean(), correct[confidence >= each].mean()) for each in np.unique(confidence)]
    np.testing.assert_allclose(np.transpose(scores.review_curve()), literal)
