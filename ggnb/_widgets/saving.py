"""Keeps ggnb's dead widgets out of saved notebooks. This is a Jupyter server extension.

A saved widget view names a model in a kernel. Once that kernel is gone, JupyterLab shows
"model not found" in place of the picture and text that the same output carries.
"""

from collections.abc import Mapping
from typing import Any

_VIEW = "application/vnd.jupyter.widget-view+json"
MARK = {"ggnb": {"live": True}}  # in the metadata of an output that shows a widget of ours
_STATE = "application/vnd.jupyter.widget-state+json"


def drop_live_views(notebook: Mapping[str, Any]) -> None:
    """Remove the widget views that are marked as ours, and that have no saved state."""
    saved = notebook.get("metadata", {}).get("widgets", {}).get(_STATE, {}).get("state", {})
    for cell in notebook.get("cells", ()):
        for output in cell.get("outputs", ()):
            data = output.get("data", {})
            is_ours = MARK.keys() <= output.get("metadata", {}).keys()
            if is_ours and _VIEW in data and data[_VIEW].get("model_id") not in saved:
                del data[_VIEW], output["metadata"]["ggnb"]


def _before_save(model: Mapping[str, Any], **_: Any) -> None:
    if model.get("type") == "notebook" and model.get("content"):
        drop_live_views(model["content"])


def _jupyter_server_extension_points() -> list[dict[str, str]]:
    return [{"module": __name__}]


def _load_jupyter_server_extension(server: Any) -> None:
    server.contents_manager.register_pre_save_hook(_before_save)
