"""The JavaScript and CSS that js/ builds."""

from ggnb._core.assets import built


def asset(name: str) -> str:
    path = built(f"_static/{name}", "Reinstall it with Node 20 on PATH, which builds the widgets.")
    return path.read_text(encoding="utf-8")
