"""Selection and layout of the nodes in an SVG export. The root is on the left, so that long conditions fit."""

from typing import NamedTuple

from duckdb_tree.errors import Argument, TreeError
from duckdb_tree.model.tree import Tree

_MAX_NODE_COUNT = 2_000
_DEFAULT_MAX_DEPTH = 5
_DEFAULT_MAX_TERMINAL_COUNT = 16


class GridPosition(NamedTuple):
    depth: int
    row: float  # counted from the top
    is_terminal: bool  # a leaf, or a collapsed subtree


def compute_layout(nodes: Tree, root: int, max_depth: int | None) -> dict[int, GridPosition]:
    """Return the visible nodes in level order. Terminal nodes get a row each, and parents are centered on children."""
    depths = {node: depth for depth, level in enumerate(_select_levels(nodes, root, max_depth)) for node in level}
    positions: dict[int, GridPosition] = {}
    stack = [root]
    while stack:
        children = nodes.get_children(node := stack.pop())
        if children and children[0] in depths:
            stack += reversed(children)
        else:
            positions[node] = GridPosition(depths[node], len(positions), is_terminal=True)
    for node in reversed(depths):
        if node not in positions:
            children = nodes.get_children(node)
            row = (positions[children[0]].row + positions[children[-1]].row) / 2
            positions[node] = GridPosition(depths[node], row, is_terminal=False)
    return {node: positions[node] for node in depths}


def _select_levels(nodes: Tree, root: int, max_depth: int | None) -> list[list[int]]:
    levels = [[root]]
    terminal_count = 1
    while len(levels) <= (_DEFAULT_MAX_DEPTH if max_depth is None else max_depth):
        child_ranges = [children for node in levels[-1] if (children := nodes.get_children(node))]
        terminal_count += sum(len(children) - 1 for children in child_ranges)
        max_terminal_count = _DEFAULT_MAX_TERMINAL_COUNT if len(levels) > 1 else _MAX_NODE_COUNT - 1
        if not child_ranges or (max_depth is None and terminal_count > max_terminal_count):
            break
        levels.append([child for children in child_ranges for child in children])
        if sum(map(len, levels)) > _MAX_NODE_COUNT:
            reason = t"{Argument('max_depth', max_depth)} would show more than the limit of {_MAX_NODE_COUNT:,} nodes"
            raise TreeError(reason, f"pass {len(levels) - 2} or less, or use tree_text")
    return levels
