"""Reuse of scratch buffers among threads."""

import contextlib
from collections.abc import Callable, Iterator


class ScratchPool[Item]:
    """Creates as many items as are ever in use at the same time."""

    def __init__(self, create_item: Callable[[], Item]) -> None:
        self.items: list[Item] = []  # those that are idle
        self._create_item = create_item

    @contextlib.contextmanager
    def borrow_item(self) -> Iterator[Item]:
        """An item is discarded if the block raises, since its state is then unknown."""
        try:
            item = self.items.pop()
        except IndexError:
            item = self._create_item()
        yield item
        self.items.append(item)
