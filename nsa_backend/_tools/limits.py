"""The most that the tools take of each input. docs/tools.md states these limits."""

MAX_FILE_SIZE = 1 << 30  # of --text, and of what is read of --prompts
MAX_LINE_SIZE = 1 << 24  # in characters, of one request
MAX_LINES = 100_000  # that are read of --prompts
MAX_PROMPTS_IN_A_LINE = 4096
MAX_CONFIG_BYTES = 1 << 26
MAX_LAYERS = 4096
MAX_PAGE_SIZE = 1 << 16
MAX_LENGTH = 1 << 22  # in tokens, of a prompt or of an output

MAX_LENGTHS = 64  # each is a row of the plot
MAX_DOCUMENTS = 1024
MAX_DOCUMENT_TOKENS = 1 << 26  # of a run of `eval`, which holds them all in memory
MAX_TURN_TOKENS = 1 << 27  # likewise, in the prompts of all turns
MAX_STEPS = 1 << 20  # likewise. Each keeps its likeliest tokens

MAX_POINTS = 256
MAX_LOADS = 64  # each is a row of the plot
MAX_BACKENDS = 16
MAX_REQUESTS = 1 << 16  # of a point
MAX_POINT_TOKENS = 1 << 28  # in and out


def check_limit(what: str, value: int, limit: int) -> None:
    if value > limit:
        raise ValueError(f"{what} is {value}, and the limit is {limit}")
