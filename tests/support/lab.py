"""Real notebook servers on loopback, and the browsers that drive them."""

import ast
import contextlib
import json
import os
import secrets
import socket
import subprocess
import sys
import time

from support import needs

PATIENCE = 120  # seconds; only a failing test waits this long
CONNECTED = (
    "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel"
    "?.connectionStatus === 'connected'"
)
_SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "notebook-extension/tracker": {"windowingMode": "none"},
}
_KERNEL = {"name": "python3", "display_name": "Python 3", "language": "python"}


@contextlib.contextmanager
def chromium():
    program = needs.program("chromium", "chromium-browser", "google-chrome")
    api = needs.module("playwright.sync_api")
    api.expect.set_options(timeout=PATIENCE * 1000)
    with api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=["--disable-gpu"])
        yield browser
        browser.close()


class Server:
    """Serves JupyterLab, Notebook 7 and Voilà from `folder`, with settings of its own."""

    def __init__(self, folder):
        needs.module("jupyterlab")
        self.folder, self.token = folder / "notebooks", secrets.token_hex(16)
        self.folder.mkdir()
        for name, settings in _SETTINGS.items():
            path = folder / f"config/lab/user-settings/@jupyterlab/{name}.jupyterlab-settings"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(settings))
        # A wheel installs this file; a checkout has not.
        hook = (needs.ROOT / "js/jupyter/ggnb.json").read_text()
        (folder / "config/jupyter_server_config.d").mkdir()
        (folder / "config/jupyter_server_config.d/ggnb.json").write_text(hook)
        private = {"JUPYTER_CONFIG_DIR": "config", "JUPYTER_DATA_DIR": "data", "IPYTHONDIR": "ipy"}
        env = os.environ | {key: str(folder / name) for key, name in private.items()}
        env |= {"JUPYTER_RUNTIME_DIR": str(folder / "run"), "JUPYTER_TOKEN": self.token}
        env |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}  # spinning starves the browser
        options = ["--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0"]
        options += ["--LabApp.expose_app_in_browser=True", "--LabApp.extension_manager=readonly"]
        options += ["--JupyterNotebookApp.expose_app_in_browser=True", "--LabApp.news_url=None"]
        options += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
        self.log = folder / "server.log"
        with self.log.open("w") as log:
            command = [sys.executable, "-m", "jupyterlab", *options]
            self.process = subprocess.Popen(
                command, cwd=self.folder, env=env, stdout=log, stderr=log
            )
        try:
            self.url = eventually(lambda: self._address(folder / "run"))
        except BaseException:
            self.close()
            raise

    def _address(self, runtime):
        assert self.process.poll() is None, self.log.read_text()
        for path in runtime.glob("jpserver-*.json"):
            with contextlib.suppress(ValueError):
                return f"http://127.0.0.1:{json.loads(path.read_text())['port']}"

    def close(self):
        self.process.terminate()
        self.process.wait(PATIENCE)


@contextlib.contextmanager
def firefox():
    """Playwright drives only a Firefox of its own, so this is Selenium's."""
    program, driver = needs.firefox()
    webdriver = needs.module("selenium.webdriver")
    options = webdriver.FirefoxOptions()
    options.binary_location = program
    options.add_argument("--headless")
    with webdriver.Firefox(options, webdriver.FirefoxService(driver)) as browser:
        browser.set_window_size(1280, 1100)
        browser.set_script_timeout(PATIENCE)
        yield browser


@contextlib.contextmanager
def marimo(script):
    """marimo's editor on a notebook, which it runs when a browser comes. Gives its address."""
    needs.module("marimo")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    folder, token = script.parent, secrets.token_hex(16)
    (folder / ".marimo.toml").write_text("[runtime]\nauto_instantiate = true\n")
    command = [sys.executable, "-m", "marimo", "edit", script.name, "--headless"]
    command += ["--skip-update-check", f"--port={port}", f"--token-password={token}"]
    private = {f"XDG_{kind}_HOME": str(folder) for kind in ("CONFIG", "STATE", "CACHE")}
    log = folder / "marimo.log"
    with log.open("w") as out:
        process = subprocess.Popen(
            command, cwd=folder, env=os.environ | private, stdout=out, stderr=out
        )

    def is_listening():
        assert process.poll() is None, log.read_text()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    try:
        eventually(is_listening)
        yield f"http://127.0.0.1:{port}/?access_token={token}"
    finally:
        process.terminate()
        process.wait(PATIENCE)


def write_notebook(path, source=""):
    cell = {"cell_type": "code", "id": "only", "source": source, "metadata": {}}
    cells = [cell | {"outputs": [], "execution_count": None}]
    content = {"cells": cells, "metadata": {"kernelspec": _KERNEL}}
    path.write_text(json.dumps(content | {"nbformat": 4, "nbformat_minor": 5}))


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
    return result


class Notebook:
    """An open notebook. By default it is a new one, whose one cell `show` rewrites and runs."""

    def __init__(self, browser, server, name, *, app="lab/tree", size=(1280, 1000), scale=1):
        self.path = server.folder / name
        if not self.path.exists():
            write_notebook(self.path)
        self.context = browser.new_context(
            viewport={"width": size[0], "height": size[1]},
            device_scale_factor=scale,
            permissions=["clipboard-read", "clipboard-write"],
        )
        self.page = self.context.new_page()
        self.page.set_default_timeout(PATIENCE * 1000)
        self.errors = []
        self.page.on("pageerror", self._on_error)
        self.received = 0  # bytes from the kernel
        self.page.on("websocket", lambda opened: opened.on("framereceived", self._on_frame))
        self.page.goto(f"{server.url}/{app}/{name}?token={server.token}&reset")
        self.page.wait_for_function(CONNECTED)
        self.page.evaluate("jupyterapp.restored.then(() => jupyterapp.shell.collapseLeft())")

    def _on_frame(self, frame):
        self.received += len(frame)

    def _on_error(self, error):
        if "blob:" in (error.stack or ""):  # where anywidget loads our bundle from
            self.errors.append(error.stack)

    def command(self, name, **arguments):
        script = "async ([name, args]) => void await jupyterapp.commands.execute(name, args)"
        self.page.evaluate(script, [name, arguments])

    def run(self, code):
        """Run `code` as the first cell, and give that cell's output area."""
        failure = self.page.evaluate(
            """async (code) => {
                const notebook = jupyterapp.shell.currentWidget.content;
                notebook.activeCellIndex = 0;
                notebook.activeCell.model.sharedModel.setSource(code);
                await jupyterapp.commands.execute("notebook:run-cell");
                return notebook.activeCell.model.outputs.toJSON().find((out) => out.ename);
            }""",
            code,
        )
        assert not failure, "\n".join(failure["traceback"])
        return self.page.locator(".jp-Cell .jp-OutputArea").first

    def show(self, code):
        """Run `code`, and give the debugger that it displays once that has loaded."""
        return settled(self.run(code).locator(".ggnb.gg-ready").first)

    def python(self, code="", expression="None"):
        """Run `code` in the kernel without touching the cell, and give a literal's value."""
        reply = self.page.evaluate(
            """async ([code, result]) => {
                const { kernel } = jupyterapp.shell.currentWidget.sessionContext.session;
                const request = { code, user_expressions: { result }, store_history: false };
                return (await kernel.requestExecute(request).done).content;
            }""",
            [code, f"repr(({expression}))"],
        )
        result = reply.get("user_expressions", {}).get("result", reply)
        assert result["status"] == "ok", "\n".join(result["traceback"])
        return ast.literal_eval(ast.literal_eval(result["data"]["text/plain"]))

    def value(self, expression):
        return self.python(expression=expression)

    def close(self):
        self.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.shutdown()")
        self.context.close()


def settled(view):
    """Wait until a debugger has no request unanswered."""
    from playwright.sync_api import expect

    expect(view).to_have_attribute("aria-busy", "false")
    return view


def box(view, name):
    """The boxes of the graph that have exactly this name."""
    return view.locator(".gg-box").filter(has=view.page.get_by_text(name, exact=True))


def cell(view, row, column):
    """A number in the ellipsized grid. Its title is the exact value."""
    return view.locator(f'.gg-grid td[data-at="{row},{column}"]')


def enter(field, text):
    field.fill(text)
    field.press("Enter")
