"""Export of a tree as SVG: a card for each node, joined by edges whose widths are proportional to row counts."""

import colorsys
from typing import Any
from xml.etree.ElementTree import Element, SubElement, indent, tostring

import numpy as np

from duckdb_tree.inspection import formatting, node_labels
from duckdb_tree.inspection.formatting import escape_unprintable, format_count, format_mean_and_std
from duckdb_tree.inspection.node_labels import estimate_text_width, format_branch_label, wrap_text
from duckdb_tree.inspection.svg_layout import compute_layout
from duckdb_tree.model.arguments import find_requested_root
from duckdb_tree.model.model import Model
from duckdb_tree.options import Options
from duckdb_tree.runtime.jit import Array

# Lengths in pixels.
_MARGIN = 20
_PADDING = 10
_FONT_SIZE = 12
_LINE_HEIGHT = 15
_CARD_WIDTH = 204
_COLUMN_GAP = 40
_ROW_GAP = 12
_CONTENT_WIDTH = _CARD_WIDTH - 2 * _PADDING
_COLUMN_WIDTH = _CARD_WIDTH + _COLUMN_GAP
_BAR_HEIGHT = 8
_MAX_EDGE_WIDTH = 30
_MIN_IMAGE_WIDTH = 560
_COLLAPSED_NOTE_WIDTH = 104
_SWATCH_WIDTH = 15

_TEXT_COLOR = "#1c2530"
_MUTED_COLOR = "#566270"
_BOX_COLOR = "#aab4c0"
_EDGE_COLOR = "#d9dfe6"
_NEUTRAL_COLOR = "#cfd4da"
_MAX_LABEL_LINES = 4
_MAX_COLOR_COUNT = 18


def export_svg(model: Model, tree_id: Any = None, max_depth: Any = None) -> str:
    return tostring(render_svg(model, tree_id, max_depth), "unicode")


def render_svg(model: Model, tree_id: Any, max_depth: Any) -> Element:
    """Subtrees below `max_depth` are collapsed."""
    max_depth = None if max_depth is None else Options.parse_arguments({"max_depth": max_depth}).max_depth
    return _SvgRenderer(model, find_requested_root(model, tree_id), max_depth).render_tree()


class _SvgRenderer:
    def __init__(self, model: Model, root: int, max_depth: int | None) -> None:
        self._model = model
        self._nodes = model.nodes
        self._root = root
        self._layout = layout = compute_layout(model.nodes, root, max_depth)
        self._label_lines = {root: ["All rows"]} | {
            node: wrap_text(format_branch_label(model, node), _CONTENT_WIDTH / _FONT_SIZE, _MAX_LABEL_LINES)
            for node in layout.keys() - {root}
        }
        self._notes = formatting.format_naive_bayes_notes(model)
        frequencies = np.empty((len(layout), 0))
        if model.nodes.class_count:
            frequencies = model.nodes.take_frequencies(list(layout))
        self._frequencies = dict(zip(layout, frequencies, strict=True))
        self._class_colors = _assign_class_colors(frequencies)
        self._nodes_by_mean = sorted(layout, key=model.nodes.value.item)
        self._svg = Element("svg", xmlns="http://www.w3.org/2000/svg", role="img")
        terminals = sorted((position.row, node) for node, position in layout.items() if position.is_terminal)
        row_heights = np.array([self._compute_card_height(node) + _ROW_GAP for _, node in terminals])
        self._row_centers = row_heights.cumsum() - row_heights / 2
        self._tree_height = row_heights.sum()
        self._tree_top = 0.0

    def render_tree(self) -> Element:
        svg = self._svg
        title = formatting.format_title(self._model, self._root)
        width = 2 * _MARGIN + _CARD_WIDTH + max(position.depth for position in self._layout.values()) * _COLUMN_WIDTH
        width = max(width + _COLLAPSED_NOTE_WIDTH * any(map(self._is_collapsed, self._layout)), _MIN_IMAGE_WIDTH)
        _add_element(svg, "title", escape_unprintable(title))
        _add_element(svg, "rect", width="100%", height="100%", fill="white")
        [title_line] = wrap_text(title, (width - 2 * _MARGIN) / 16)
        _add_element(svg, "text", title_line, x=_MARGIN, y=_MARGIN + 12, font_size=16, font_weight="bold")
        self._tree_top = self._draw_legend(_MARGIN + 36, width) + _LINE_HEIGHT
        for node in self._layout:
            self._draw_edges(node)
        for node in self._layout:
            self._draw_card(node)
        height = round(self._tree_top + self._tree_height + _MARGIN)
        svg.attrib |= _format_attributes(width=width, height=height, viewBox=f"0 0 {width} {height}", fill=_TEXT_COLOR)
        svg.attrib |= _format_attributes(font_family="Helvetica, Arial, sans-serif", font_size=_FONT_SIZE)
        indent(svg, "")
        return svg

    def _draw_legend(self, y: float, image_width: float) -> float:
        """Return the y coordinate of its last line."""
        model = self._model
        if not self._nodes.class_count:
            min_mean, max_mean = (format_mean_and_std(model, self._nodes_by_mean[i], self._root)[0] for i in (0, -1))
            legend = f"Mean ± standard deviation. Bars run from {min_mean} to {max_mean}."
            if model.output.has_score_terms:
                max_width = (image_width - 2 * _MARGIN) / _FONT_SIZE
                [legend] = wrap_text(formatting.format_score_note(model, self._root), max_width)
            _add_element(self._svg, "text", legend, x=_MARGIN, y=y, fill=_MUTED_COLOR)
            return y
        entries = [(model.classes[class_index], color) for class_index, color in self._class_colors.items()]
        if uncolored_count := len(model.classes) - len(entries):
            entries.append((format_count(uncolored_count, "other"), _NEUTRAL_COLOR))
        x: float = _MARGIN
        for label, color in entries:
            [text] = wrap_text(label, (image_width - 2 * _MARGIN - _SWATCH_WIDTH) / _FONT_SIZE)
            entry_width = _SWATCH_WIDTH + estimate_text_width(text) * _FONT_SIZE
            if x + entry_width > image_width - _MARGIN:
                x = _MARGIN
                y = y + _LINE_HEIGHT + 4
            _draw_class_label(self._svg, text, color, x, y)
            x += entry_width + 16
        return y

    def _draw_edges(self, node: int) -> None:
        left, center = self._compute_anchor(node)
        children = [child for child in self._nodes.get_children(node) if child in self._layout]
        widths = [max(_MAX_EDGE_WIDTH * self._compute_row_fraction(child), 1.5) for child in children]
        start_x = left + _CARD_WIDTH
        control_x = left + _CARD_WIDTH + _COLUMN_GAP / 2
        top = center - sum(widths) / 2
        for child, width in zip(children, widths, strict=True):
            end_x, end_y = self._compute_anchor(child)
            start_y = top + width / 2
            curve = f"M{start_x} {start_y:.1f}C{control_x} {start_y:.1f} {control_x} {end_y:.1f} {end_x} {end_y:.1f}"
            _add_element(self._svg, "path", d=curve, fill="none", stroke=_EDGE_COLOR, stroke_width=width)
            top += width

    def _draw_card(self, node: int) -> None:
        nodes = self._nodes
        left, center = self._compute_anchor(node)
        height = self._compute_card_height(node)
        card = _add_element(self._svg, "g", transform=f"translate({left} {center - height / 2:.1f})")
        _add_element(card, "title", escape_unprintable(self._model.conditions[node].as_py() or "All rows"))
        box: dict[str, Any] = {"width": _CARD_WIDTH, "height": height, "rx": 6, "fill": "white", "stroke": _BOX_COLOR}
        if self._is_collapsed(node):
            leaf_count = sum(not nodes.child_count.item(descendant) for descendant in nodes.iter_preorder(node))
            for offset in (6, 3):
                _add_element(card, "rect", x=offset, y=offset, **box)
            note = f"+ {leaf_count:,} leaves"
            _add_element(card, "text", note, x=_CARD_WIDTH + 14, y=height / 2 + 4, fill=_MUTED_COLOR)
        elif not nodes.child_count[node]:
            box |= {"fill": "#f4f7fa", "stroke": _MUTED_COLOR}
        _add_element(card, "rect", **box)

        y = 3
        for line in self._label_lines[node]:
            y += _LINE_HEIGHT
            _add_element(card, "text", line, x=_PADDING, y=y, font_weight="bold")
        if node in self._notes:
            y += _LINE_HEIGHT
            _add_element(card, "text", self._notes[node], x=_PADDING, y=y, font_style="italic")
        self._draw_value_bar(card, node, y + 6)
        y += 7 + _BAR_HEIGHT + _LINE_HEIGHT
        self._draw_prediction(card, node, y)
        percentage = _format_percentage(self._compute_row_fraction(node))
        size = f"{formatting.format_node_size(self._model, node)} ({percentage} of all)"
        _add_element(card, "text", size, x=_PADDING, y=y + _LINE_HEIGHT, font_size=_FONT_SIZE - 1, fill=_MUTED_COLOR)

    def _draw_value_bar(self, card: Element, node: int, y: float) -> None:
        values = self._nodes.value
        if not self._nodes.class_count:
            min_mean = values[self._nodes_by_mean[0]]
            max_mean = values[self._nodes_by_mean[-1]]
            fraction = max((values[node] - min_mean) / (max_mean - min_mean), 0.01) if max_mean > min_mean else 1
            segments = [(fraction, _get_palette_color(0))]
        else:
            segments = [(self._frequencies[node][index], color) for index, color in self._class_colors.items()]
        _add_element(card, "rect", x=_PADDING, y=y, width=_CONTENT_WIDTH, height=_BAR_HEIGHT, fill=_NEUTRAL_COLOR)
        x: float = _PADDING
        for fraction, color in segments:
            if fraction:
                _add_element(card, "rect", x=x, y=y, width=fraction * _CONTENT_WIDTH, height=_BAR_HEIGHT, fill=color)
                x += fraction * _CONTENT_WIDTH

    def _draw_prediction(self, card: Element, node: int, y: float) -> None:
        model = self._model
        if model.output.has_score_terms:
            _add_element(card, "text", formatting.format_addition(model, node), x=_PADDING, y=y)
            return
        if model.is_regression:
            [text] = wrap_text(" ± ".join(format_mean_and_std(model, node, self._root)), _CONTENT_WIDTH / _FONT_SIZE)
            _add_element(card, "text", text, x=_PADDING, y=y)
            return
        class_index = self._nodes.predicted_class.item(node)
        suffix = f": {_format_percentage(self._frequencies[node][class_index])}"
        max_width = (_CONTENT_WIDTH - _SWATCH_WIDTH) / _FONT_SIZE - estimate_text_width(suffix)
        text = node_labels.abbreviate_class_label(model.classes, class_index, max_width) + suffix
        _draw_class_label(card, text, self._class_colors.get(class_index, _NEUTRAL_COLOR), _PADDING, y)

    def _compute_anchor(self, node: int) -> tuple[float, float]:
        """Return the midpoint of the card's left side."""
        center = np.interp(self._layout[node].row, np.arange(len(self._row_centers)), self._row_centers)
        return _MARGIN + self._layout[node].depth * _COLUMN_WIDTH, self._tree_top + float(center)

    def _compute_card_height(self, node: int) -> int:
        return (len(self._label_lines[node]) + (node in self._notes) + 2) * _LINE_HEIGHT + _BAR_HEIGHT + 19

    def _is_collapsed(self, node: int) -> bool:
        return self._layout[node].is_terminal and self._nodes.child_count.item(node) > 0

    def _compute_row_fraction(self, node: int) -> float:
        return self._model.node_sizes.item(node) / (self._model.node_sizes.item(self._root) or 1)


def _assign_class_colors(frequencies: Array) -> dict[int, str]:
    """Few colors are distinguishable, so they go to the classes with the highest frequency at any visible node."""
    classes = np.argsort(-frequencies.max(axis=0), kind="stable")[:_MAX_COLOR_COUNT]
    return {class_index: _get_palette_color(rank) for rank, class_index in enumerate(sorted(classes.tolist()))}


def _get_palette_color(index: int) -> str:
    """Blue and orange come first, since color-blind viewers can distinguish them. Hues repeat lighter, then darker."""
    hues = 0.58, 0.08, 0.42, 0.93, 0.74, 0.15
    lightnesses = 0.46, 0.74, 0.26
    channels = colorsys.hls_to_rgb(hues[index % len(hues)], lightnesses[index // len(hues)], 0.7)
    return "#" + "".join(f"{round(255 * channel):02x}" for channel in channels)


def _format_percentage(fraction: float) -> str:
    """Only exactly 0 is formatted as 0%, and only exactly 1 as 100%."""
    if 0 < fraction < 0.001 or 0.999 < fraction < 1:
        return "<0.1%" if fraction < 0.5 else ">99.9%"
    return f"{fraction:.1%}" if 0 < fraction < 0.01 or 0.99 < fraction < 1 else f"{fraction:.0%}"


def _draw_class_label(parent: Element, text: str, color: str, x: float, y: float) -> None:
    _add_element(parent, "circle", cx=x + 5, cy=y - 4, r=5, fill=color)
    _add_element(parent, "text", text, x=x + _SWATCH_WIDTH, y=y)


def _add_element(parent: Element, tag: str, text: str | None = None, **attributes: Any) -> Element:
    element = SubElement(parent, tag, _format_attributes(**attributes))
    element.text = text
    return element


def _format_attributes(**attributes: Any) -> dict[str, str]:
    return {
        name.replace("_", "-"): str(round(value, 1) if isinstance(value, float) else value)
        for name, value in attributes.items()
    }
