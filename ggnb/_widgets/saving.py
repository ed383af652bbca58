"""Keeps dead widgets out of saved notebooks. This is a Jupyter server extension.

A saved widget view names a model in a kernel. Once that kernel is gone, JupyterLab shows
"model not found" in place of the picture and text that the same output carries.
"""

from collections.abc import Mapping
from typing import Any

_VIEW = "application/vnd.jupyter.widget-view+json"
_STATE = "application/vnd.jupyter.widget-state+json"


def drop_live_views(notebook: Mapping[str, Any]) -> None:
    """Remove the widget views that have no saved state, if the notebook's code mentions ggnb.

    That includes boxes and sliders, since ggnb's displays are put inside them.
    """
    cells = [cell for cell in notebook.get("cells", ()) if cell.get("cell_type") == "code"]
    if not any("ggnb" in "".join(cell.get("source", "")) for cell in cells):
        return
    saved = notebook.get("metadata", {}).get("widgets", {}).get(_STATE, {}).get("state", {})
    for cell in cells:
        for output in cell.get("outputs", ()):
            data = output.get("data", {})
            if _VIEW in data and data[_VIEW].get("model_id") not in saved:
                del data[_VIEW]


def _before_save(model: Mapping[str, Any], **_: Any) -> None:
    if model.get("type") == "notebook" and model.get("content"):
        drop_live_views(model["content"])


def _jupyter_server_extension_points() -> list[dict[str, str]]:
    return [{"module": __name__}]


def _load_jupyter_server_extension(server: Any) -> None:
    server.contents_manager.register_pre_save_hook(_before_save)
