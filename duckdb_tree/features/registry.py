"""The registry of transforms, by the name under which a model stores them."""

from duckdb_tree.features.base import Transform
from duckdb_tree.features.calendar import CalendarParts, LocalTime
from duckdb_tree.features.key_statistics import KeyStatistics
from duckdb_tree.features.list_scores import ListScores
from duckdb_tree.features.lists import JoinedList, ListElements
from duckdb_tree.features.nested import ArrayElements, StructFields
from duckdb_tree.features.words import Words

TRANSFORMS: dict[str, type[Transform]] = {
    "local_time": LocalTime,
    "calendar": CalendarParts,
    "field": StructFields,
    "element": ArrayElements,
    "words": Words,
    "joined_list": JoinedList,
    "contains": ListElements,
    "key_statistics": KeyStatistics,
    "list_scores": ListScores,
}
