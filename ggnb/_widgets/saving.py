"""Keeps dead widgets out of saved notebooks. This is a Jupyter server extension.

A saved widget view names a model in a kernel. Once that kernel is gone, JupyterLab shows
"model not found" in place of the picture and text that the same output carries.
"""

from collections.abc import Mapping
from typing import Any

MARK = "ggnb"  # the key in an output's metadata that says that it is one of ours
_VIEW = "application/vnd.jupyter.widget-view+json"
_STATE = "application/vnd.jupyter.widget-state+json"


def drop_live_views(notebook: Mapping[str, Any]) -> None:
    """Remove the widget views that have no saved state, if the notebook shows anything of ggnb's.

    That includes boxes and sliders, since ggnb's displays are put inside them.
    """
    outputs = [out for cell in notebook.get("cells", ()) for out in cell.get("outputs", ())]
    saved = notebook.get("metadata", {}).get("widgets", {}).get(_STATE, {}).get("state", {})
    if any(map(_is_ours, outputs)):
        for output in outputs:
            data = output.get("data", {})
            if _VIEW in data and data[_VIEW].get("model_id") not in saved:
                del data[_VIEW]


def _is_ours(output: Mapping[str, Any]) -> bool:
    text = "".join(output.get("data", {}).get("text/plain", ""))
    boxed = "children=" in text and any(s in text for s in ("<Graph ", "<Trace ", "<Recording "))
    return boxed or MARK in output.get("metadata", {})


def _before_save(model: Mapping[str, Any], **_: Any) -> None:
    if model.get("type") == "notebook" and model.get("content"):
        drop_live_views(model["content"])


def _jupyter_server_extension_points() -> list[dict[str, str]]:
    return [{"module": __name__}]


def _load_jupyter_server_extension(server: Any) -> None:
    server.contents_manager.register_pre_save_hook(_before_save)
