"""The page, in Chromium."""

import shutil

import numpy as np
import pytest

import abele
import popxl
from popxl import ops
from tests.abele.viewer.programs import ir_of, thirty_layers

pytestmark = pytest.mark.browser


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium") or pytest.fail("These tests need `chromium` on the PATH.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def show(browser, tmp_path):
    """Opens a page from a file. It must raise no error and ask for nothing more."""
    page = browser.new_page(offline=True)
    page.set_default_timeout(60_000)
    problems = []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: message.type == "error" and problems.append(message.text))
    page.on("request", lambda request: request.url.endswith("/report.html") or problems.append(request.url))

    def show(text):
        (tmp_path / "report.html").write_text(text, "utf-8")
        page.goto((tmp_path / "report.html").as_uri())
        return page

    yield show
    page.close()
    assert not problems


@pytest.fixture(scope="module")
def model():
    return abele.inspect(ir_of(thirty_layers))


def press(page, name):
    page.get_by_role("button", name=name).first.click()


def test_ops_are_laid_out_apart_and_a_long_graph_has_pages(show, model):
    page = show(model.html)
    boxes = page.locator(".node rect").evaluate_all("all => all.map(r => r.getBoundingClientRect().toJSON())")
    for index, a in enumerate(boxes):
        for b in boxes[:index]:
            assert (
                max(
                    a["left"] - b["right"],
                    b["left"] - a["right"],
                    a["top"] - b["bottom"],
                    b["top"] - a["bottom"],
                )
                > 0
            )
    assert page.locator(".op").count() == 80
    press(page, "Later")
    # Three for each layer, two to load, four for the last product and one to store.
    assert page.locator(".op").count() == 97 - 80
    assert page.locator(".op.unfused").count() == 1
    page.select_option("#pager select", "ops 1 to 80 of 97")
    assert page.locator(".op").count() == 80


def test_a_call_opens_and_an_op_shows_its_shapes_and_line(show, model):
    page = show(model.html)
    page.locator(".op.call").first.dblclick()
    assert "block" in page.inner_text("#path")
    page.locator(".op.native").click()
    for text in ("return x + ops.gelu(x @ weight)", "programs.py:", "float32 (64, 64)", "int4_matmul"):
        assert text in page.inner_text("#side")
    press(page, "main")
    assert page.locator(".op.call").count() > 20


def test_search_leads_to_an_op_on_another_page(show, model):
    page = show(model.html)
    page.fill("#search", "LAYER29/codes groupquantize")
    assert "1 op found" in page.inner_text("#side")
    press(page, "GroupQuantizeDecompress")
    assert page.locator(".selected").is_visible() and "layer29/scale" in page.inner_text("#side")


def test_the_sheets(show, model):
    page = show(model.html)
    press(page, "Variables")
    # 31 weights of 2048 bytes of codes, and 256 each of scales and biases.
    assert "93 variables, 79.36 kB" in page.inner_text("#variables")
    press(page, "Memory and FLOPs")
    assert "MatMul\t507.9 kFLOP" in page.inner_text("#costs") and "Temporaries" in page.inner_text("#costs")
    press(page, "Kernels")
    assert "Mul, at programs.py:" in page.inner_text("#kernels")
    press(page, "MatMul")
    assert "Not fused" in page.inner_text("#side")


def test_names_stay_text(show):
    name = '</script><!--<b id="bold">&amp; $title'

    def build(x):
        graph = popxl.gir().create_empty_graph(name)
        with graph:
            popxl.graph_output(ops.relu(popxl.graph_input((), popxl.float32, name)))
        return ops.call(graph, popxl.variable(np.float32(1), name=name))[0]

    page = show(abele.inspect(ir_of(build), title=name).html)
    assert page.title() == page.inner_text("h1") == name
    page.locator(".op.call").click()
    assert f"Open {name}" in page.inner_text("#side")
    press(page, "Variables")
    assert name in page.inner_text("#variables") and page.locator("#bold").count() == 0


def test_in_a_notebook(show, model):
    frame = show(f"<meta charset=utf-8>{model._repr_html_()}").frame_locator("iframe")
    frame.locator(".op.call").first.dblclick()
    assert frame.locator(".op").count() == 3


def test_an_empty_program(show):
    assert "0 ops" in show(abele.inspect(popxl.Ir()).html).inner_text("#side")
