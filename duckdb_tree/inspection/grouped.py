"""Text and SVG of a ModelSet: one group's tree below another's, each under the condition that names its group."""

from collections.abc import Callable
from typing import Any
from xml.etree.ElementTree import Element, SubElement, tostring

from duckdb_tree.inspection.formatting import escape_unprintable, format_count
from duckdb_tree.inspection.node_labels import wrap_text
from duckdb_tree.inspection.svg import render_svg
from duckdb_tree.inspection.text import export_text
from duckdb_tree.model.model import Model
from duckdb_tree.model.model_set import ModelSet, format_group

_MAX_DRAWN_GROUPS = 20
# In pixels:
_MARGIN = 20
_HEADING_HEIGHT = 40
_HEADING_FONT_SIZE = 18


def export_grouped_text(model_set: ModelSet, tree_id: Any = None) -> str:
    sections = _export_groups(
        model_set, model_set.select_groups(tree_id=tree_id), lambda group: export_text(group, tree_id)
    )
    return "\n\n".join(f"{heading}\n{text}" for heading, text in sections)


def export_grouped_svg(model_set: ModelSet, tree_id: Any = None, max_depth: Any = None) -> str:
    groups = model_set.select_groups(tree_id=tree_id)
    sections = _export_groups(
        model_set, groups[:_MAX_DRAWN_GROUPS], lambda group: render_svg(group, tree_id, max_depth)
    )
    first_image = sections[0][1]
    width = max(float(image.attrib["width"]) for _, image in sections)
    height = 0.0
    svg = Element("svg", first_image.attrib)
    SubElement(svg, "title").text = escape_unprintable(f"A tree for each {model_set.key_column.name}")
    SubElement(svg, "rect", width="100%", height="100%", fill="white")

    def add_heading(text: str, top: float) -> None:
        position = {"x": str(_MARGIN), "y": f"{top + _HEADING_HEIGHT - _MARGIN / 2:g}"}
        [line] = wrap_text(text, (width - 2 * _MARGIN) / _HEADING_FONT_SIZE)
        SubElement(svg, "text", position | {"font-size": str(_HEADING_FONT_SIZE)}).text = line

    for heading, image in sections:
        add_heading(heading, height)
        image.set("y", str(round(height + _HEADING_HEIGHT)))
        svg.append(image)
        height += _HEADING_HEIGHT + float(image.attrib["height"])
    if hidden_count := len(groups) - len(sections):
        add_heading(f"{format_count(hidden_count, 'more group')}: select by group_key", height)
        height += _HEADING_HEIGHT + _MARGIN
    svg.attrib |= {"width": f"{width:.0f}", "height": f"{height:.0f}", "viewBox": f"0 0 {width:.0f} {height:.0f}"}
    return tostring(svg, "unicode")


def _export_groups[Result](
    model_set: ModelSet, groups: list[int], export: Callable[[Model], Result]
) -> list[tuple[str, Result]]:
    """Return each group's heading and export."""
    return [
        (escape_unprintable(f"Group {format_group(model_set.key_column, key)}"), result)
        for key, result in model_set.map_groups(export, groups).items()
    ]
