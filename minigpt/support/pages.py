"""HTML: pages that open offline, and results that a notebook shows as a table and a plot."""

import base64
import html
from typing import Any


def page(template: str, **values: Any) -> str:
    """Fill in a file of minigpt/templates. Every value is escaped, so that a user's text stays text."""
    from jinja2 import Environment, PackageLoader, StrictUndefined

    templates = Environment(
        loader=PackageLoader("minigpt"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["data_uri"] = data_uri
    return templates.get_template(template).render(values)


class Displayed(dict[str, Any]):
    """A command's results: a plain dict that can also show itself as text, as a frame or in a notebook.

    The results of a dry run have a `plan`, and no rows or plots.
    """

    def summary(self) -> str:
        """What the command prints."""
        raise NotImplementedError

    def _rows(self) -> list[dict[str, Any]]:
        return self["rows"]

    def _images(self) -> list[bytes | str]:
        """The plots that a notebook shows, each as PNG bytes or as SVG text."""
        return []

    def to_frame(self) -> Any:
        """The rows, as a pandas DataFrame."""
        from pandas import DataFrame

        if "plan" in self:
            return DataFrame(self["plan"])
        return DataFrame(self._rows())

    def _repr_html_(self) -> str:
        markup = f'<pre style="white-space: pre; overflow-x: auto">{html.escape(self.summary())}</pre>'
        if "plan" not in self:
            for image in self._images():
                markup += f'<img alt="plot" style="width: 44rem; max-width: 100%" src="{data_uri(image)}">'
        return markup


def framed(whole_page: str) -> str:
    """A whole page as one element, so that its scripts and styles cannot reach the notebook around it."""
    look = "width: 100%; height: 46rem; border: 0"
    return f'<iframe sandbox="allow-scripts" style="{look}" srcdoc="{html.escape(whole_page)}"></iframe>'


def data_uri(image: bytes | str) -> str:
    """An address that holds the image itself, which is PNG bytes or SVG text."""
    kind = "png"
    if isinstance(image, str):
        kind, image = "svg+xml", image.encode(errors="replace")
    return f"data:image/{kind};base64,{base64.b64encode(image).decode()}"
