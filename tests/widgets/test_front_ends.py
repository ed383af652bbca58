"""The main path in each front end: search, read a value, edit it, and see what that changes."""

import contextlib
import textwrap

import pytest

from support import lab, needs
from support.lab import box, cell, enter

expect = needs.module("playwright.sync_api").expect
pytestmark = pytest.mark.xdist_group("browser")

CODE = """\
import numpy as np, ggnb as gg
x = gg.ops.tensor(np.array([[1.0, 2, 3], [4, 5, 6]]), name="given")
gg.show(gg.run(gg.ops.scale(x, 2.0).named("doubled")))"""
EDIT = "Edit the selected elements"


def main_path(page):
    view = lab.settled(page.locator(".ggnb.gg-ready"))
    view.get_by_label("Search").press_sequentially("giv")
    view.get_by_role("listbox").get_by_role("option").click()
    cell(view, 1, 2).click()
    expect(view.get_by_label(EDIT)).to_have_value("6.0")
    enter(view.get_by_label(EDIT), "10")
    expect(cell(view, 1, 2)).to_have_text("10")
    expect(view.get_by_label(EDIT)).to_be_focused()
    box(view, "doubled").click()
    expect(cell(view, 1, 2)).to_have_text("20")
    page.keyboard.press("x")  # folds, and must not cut the cell
    page.keyboard.press("ArrowUp")
    expect(view.locator(".gg-tensor-name")).to_have_text("given")


@contextlib.contextmanager
def page_at(browser, url):
    with browser.new_context(viewport={"width": 1280, "height": 1000}) as context:
        page = context.new_page()
        page.set_default_timeout(lab.PATIENCE * 1000)
        page.goto(url)
        yield page


def test_jupyterlab(notebook):
    notebook.run(CODE)
    main_path(notebook.page)


def test_notebook_7(browser, server):
    notebook = lab.Notebook(browser, server, "seven.ipynb", app="notebooks")
    try:
        notebook.run(CODE)
        main_path(notebook.page)
    finally:
        notebook.close()


def test_voila(browser, server):
    needs.module("voila")
    lab.write_notebook(server.folder / "voila.ipynb", CODE)
    with page_at(browser, f"{server.url}/voila/render/voila.ipynb?token={server.token}") as page:
        main_path(page)


def test_marimo(browser, tmp_path):
    body = textwrap.indent(CODE, "    ")
    script = tmp_path / "notebook.py"
    script.write_text(f"import marimo\n\napp = marimo.App()\n\n\n@app.cell\ndef _():\n{body}\n")
    with lab.marimo(script) as url, page_at(browser, url) as page:
        main_path(page)


def test_jupyterlab_in_firefox(server):
    keys = needs.module("selenium.webdriver").Keys
    errors = needs.module("selenium.common")
    lab.write_notebook(server.folder / "firefox.ipynb", CODE)
    with lab.firefox() as browser:

        def act(selector, action=lambda element: True, text=None):
            """Wait for an element, which may be replaced at any moment, and do something to it."""

            def attempt():
                with contextlib.suppress(errors.StaleElementReferenceException):
                    for element in browser.find_elements("css selector", selector):
                        if element.is_displayed() and text in (None, element.text):
                            return action(element) or True

            lab.eventually(attempt)

        browser.get(f"{server.url}/lab/tree/firefox.ipynb?token={server.token}&reset")
        lab.eventually(lambda: browser.execute_script(f"return {lab.CONNECTED}"))
        browser.execute_script("jupyterapp.commands.execute('notebook:run-all-cells')")
        last = '.gg-grid td[data-at="1,2"]'
        try:
            act('.ggnb [aria-label="Search"]', lambda field: field.send_keys("giv"))
            act('.gg-results [role="option"]', lambda option: option.click())
            act(last, lambda number: number.click(), "6")
            typed = keys.BACKSPACE * len("6.0"), "10", keys.ENTER
            act(f'[aria-label="{EDIT}"]', lambda field: field.send_keys(*typed))
            act(last, text="10")
            act(".gg-box .gg-name", lambda name: name.click(), "doubled")
            act(last, text="20")
            browser.switch_to.active_element.send_keys(keys.ARROW_UP)
            act(".gg-tensor-name", text="given")
        finally:
            browser.execute_script(
                "return jupyterapp.shell.currentWidget.sessionContext.shutdown()"
            )
