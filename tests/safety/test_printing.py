"""Each command prints its answer first, and fits a screen of 24 lines by 100 columns."""

import json
import math
import re

import pytest

from xbottleneck.cli.summaries import wrapped

ANSWERS = {
    "audit": "Shortcut found: |Cannot tell: |Pass: ",
    "remove": r"(Fixed|Partly fixed|No better|Cannot tell)\. ",
    "inspect": "Possible shortcut: |Nothing that was tried predicts the class",
    "annotate": r"Wrote \d+ concepts for ",
    "label": "To label the images, open ",
    "fit": r"Accuracy is [\d.]+% \(95% CI ",
    "explain": r"Predictions for \d+ images: ",
    "explain one": "Prediction: ",
    "debate": r"Faithfulness .* is [\d.]+% ",
    "debate one": r"No (single )?region |The model predicts |.* won for ",
    "compare": "deeplift .* was measured on model, over 2 images",
}


@pytest.mark.parametrize("name", ANSWERS)
def test_the_answer_comes_first_and_all_fits_a_screen(work, name):
    answer, said = json.loads(work.printed.read_text())[name]
    assert re.match(ANSWERS[name], answer)
    # Progress lines depend on the machine's speed, and the warnings on the fixture's flawed data.
    rest = re.sub(r"(?m)^(Warning:|[\w ()]+: [\d,]+/[\d,]+).*\n", "", said)
    lines = (answer + rest).replace(str(work.folder), "").splitlines()
    assert sum(math.ceil(len(line) / 100) or 1 for line in lines) <= 24, answer + rest
    assert "Preprocessing: " not in answer + said and "Data(" not in answer + said


def test_wrapping_splits_no_table_and_no_option_from_its_value(monkeypatch):
    monkeypatch.setenv("COLUMNS", "30")
    row = "  " + "cell  " * 10
    text = wrapped(f"To waive that test, pass --allow 'tone:blue circle'.\n{row}")
    assert text == f"To waive that test, pass\n--allow 'tone:blue circle'.\n{row}"
