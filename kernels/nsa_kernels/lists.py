from typing import NamedTuple


class Rule(NamedTuple):
    block: int
    count: int
    sink_blocks: int
    local: int
    selects_from: int
