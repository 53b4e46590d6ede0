"""`--html` writes one page that needs nothing else, shows the report's figures, and keeps names as text."""

import json
from html.parser import HTMLParser
from typing import NamedTuple

import numpy as np
import pytest
from safetensors.numpy import save_file

from tiny_language import write_model

HOSTILE = '</title></text></svg><script>alert(1)</script><img src=x onerror="alert(2)">{{ 7 * 7 }}&amp;'


class Element(NamedTuple):
    tag: str
    attributes: dict[str, str]
    chart: str | None


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.elements, self.texts, self._chart = [], [], None
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self._chart = dict(attrs)["id"] if tag == "svg" else self._chart
        self.elements.append(Element(tag, dict(attrs), self._chart))

    def handle_data(self, data):
        self.texts.append(data.strip())

    def shapes(self, chart, tag):
        return [element.attributes for element in self.elements if (element.chart, element.tag) == (chart, tag)]


@pytest.fixture
def compare(command, tmp_path):
    """Compares three stages with a copy whose second, `name`, has `factor` on its rows 4 and 5."""

    def run(factor, name="second", page="report.html"):
        values = np.random.default_rng(0).normal(size=(16, 32)).astype(np.float32)
        changed = values.copy()
        changed[4:6] *= factor
        for file, second in {"a": changed, "b": values}.items():
            stages = {"first": values, name: second, "third": values}
            save_file(stages, tmp_path / f"{file}.safetensors", {"order": json.dumps(list(stages))})
        return command(
            "diff", *(tmp_path / f"{file}.safetensors" for file in "ab"), "--html", tmp_path / page, "--json"
        )

    return run


def test_page_marks_the_stage_and_the_rows_that_differ(compare, tmp_path):
    outcome = compare(1.5)
    report, page = json.loads(outcome.stdout), Page(tmp_path / "report.html")
    assert outcome.status == 1
    assert {report["cause"], f"{report['stages'][1]['relative']:.2e}", "Where second differs"} <= set(page.texts)
    heights = [float(dot["cy"]) for dot in page.shapes("errors", "circle")]
    assert heights[1] < heights[0] == heights[2]

    grid = report["heat_map"]
    cells = page.shapes("heat", "rect")[: np.size(grid["values"])]
    lightness = np.reshape([int(cell["fill"].split()[-1].rstrip("%)")) for cell in cells], np.shape(grid["values"]))
    dark_rows = np.repeat((lightness < lightness.max()).any(1), grid["rows_per_cell"])
    assert np.flatnonzero(dark_rows).tolist() == [4, 5]


def test_hostile_name_stays_text_and_nothing_is_fetched(compare, tmp_path):
    compare(1.5, page="plain.html")
    compare(1.5, HOSTILE)
    plain, page = Page(tmp_path / "plain.html"), Page(tmp_path / "report.html")
    assert HOSTILE in page.texts
    assert page.elements == plain.elements
    assert not any(each.tag in {"script", "link"} or {"src", "href"} & set(each.attributes) for each in page.elements)


def test_equal_traces_have_no_heat_map(compare, tmp_path):
    assert compare(1).status == 0
    page = Page(tmp_path / "report.html")
    assert "No divergence" in page.texts
    assert (len(page.shapes("errors", "circle")), page.shapes("heat", "rect")) == (3, [])


@pytest.mark.parametrize("factor", [np.nan, np.inf, 1e30])
def test_extreme_values_stay_on_the_chart(compare, tmp_path, factor):
    assert compare(factor).status == 1
    assert all(0 <= float(dot["cy"]) <= 370 for dot in Page(tmp_path / "report.html").shapes("errors", "circle"))


def test_page_replaces_a_page_but_never_a_trace(compare, tmp_path):
    assert (compare(1, page="page").status, compare(2, page="page").status) == (0, 1)
    assert compare(2, page="a.safetensors").refused("a.safetensors", "not an HTML page")
    assert compare(2, page="page/inside.html").refused("inside.html")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.safetensors", "b.safetensors", "page"]


def test_check_writes_the_same_page(command, tmp_path):
    report = command("check", write_model(tmp_path / "model"), "--html", tmp_path / "report.html", "--json").json()
    assert {stage["name"] for stage in report["stages"]} <= set(Page(tmp_path / "report.html").texts)
