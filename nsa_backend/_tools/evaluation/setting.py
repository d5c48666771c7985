"""The kinds of attention that are compared."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from nsa_backend._methods.sketch import DEFAULT_BUDGET
from nsa_backend._serving.settings import ServerConfig
from nsa_backend._tools.engines.server import Reply
from nsa_backend._tools.inputs import other_settings
from nsa_kernels.common.draw_rule import QUERY_BLOCK, DrawRule
from nsa_kernels.variants import PROMPT_END_LEN

from .tasks import MAX_QUESTIONS

LOSSLESS = "lossless"
MODES = ("decode", "all", LOSSLESS)
BUDGETS = [1024, 2048, 4096]
SHARES = [1 / 32, 1 / 16, 1 / 8]
_SWEPT = ("sparse", "budget", "budget_share", "exact_below")
# Just past the budget, a query block that began before it and the end of that chunk may be exact.
_RUN_UP = QUERY_BLOCK.value + PROMPT_END_LEN


def format_share(share: float) -> str:
    return f"1/{parts}" if share == 1 / (parts := round(1 / share)) else str(share)


@dataclass(frozen=True)
class Setting:
    """A sparse mode at a fixed budget or at a share of the context, or exact attention.

    `others` are the user's --settings.
    """

    mode: str = "off"
    budget: int | None = None
    others: dict[str, int] = field(default_factory=dict, compare=False)
    share: float | None = None
    backend: str | None = None  # the engine's own, if this is the baseline

    def __str__(self) -> str:
        size = format_share(self.share) if self.share else self.budget
        return self.backend or "exact" if size is None else f"{self.mode}-{size}"

    @property
    def log_name(self) -> str:
        return f"{'baseline-' * bool(self.backend)}{self}.log".replace("/", "-in-")

    @property
    def server_settings(self) -> dict[str, object]:
        if self.mode == "off":
            return {"sparse": self.mode}
        size = {"budget": self.budget} if self.share is None else {"budget_share": self.share}
        return {"sparse": self.mode, **size, "exact_below": 0, **self.others}

    @property
    def server_backend(self) -> str | dict[str, object]:
        return self.backend or self.server_settings

    @cached_property
    def rules(self) -> tuple[DrawRule | None, DrawRule | None]:
        """How a server selects in decode and in prefill. None is exact."""
        if self.mode == "off":
            return None, None
        config = ServerConfig.load(self.server_settings, None).method.config
        return config._decode_rule, config._prefill_rule

    @property
    def concurrency(self) -> int:
        """How many requests on one document may run at once.

        The kernels read a shared prefix exactly where that beats drawing. Two requests can be
        enough for that, if the context is short or their steps have several queries.
        """
        return MAX_QUESTIONS + 1 if self.mode == "off" else 1

    def budgets_at(self, context: int) -> list[int | None]:
        """The budgets of decode and of prefill, in tokens."""
        decode, prefill = self.rules
        return [
            round(decode.budget_at(context)) if decode else None,
            round(prefill.budget_at(context)) if prefill else None,
        ]

    def is_under_floor(self, context: int) -> bool:
        """Whether the share of that context is less than the floor, which then applies."""
        if self.share is None or (rule := self.rules[0]) is None:
            return False
        return rule._replace(budget=0).budget_at(context) < rule.budget

    def eligible(self, prompt_positions: range, decode_positions: range) -> int:
        """Count the queries that must reach selection, wherever the prompt's chunks end."""
        (decode, prefill), count = self.budgets_at(0), 0
        if decode:
            count += len(range(max(decode_positions.start, decode), decode_positions.stop))
        if prefill:
            first = max(prompt_positions.start, prefill + _RUN_UP)
            count += len(range(first, prompt_positions.stop - PROMPT_END_LEN))
        return count

    def eligible_in(self, reply: Reply) -> int:
        """Count those among the queries that a server computed for one request."""
        length, cached, tokens, _ = reply
        return self.eligible(range(cached, length), range(length, length + len(tokens) - 1))

    def work(self, longest: Mapping[int, int]) -> Hashable:
        """The budget of every query of a run, which is equal for settings that give equal results.

        `longest` maps each length of prompt to that of its longest request with the output.
        """
        decode, prefill = self.rules
        steps = (context for length, end in longest.items() for context in range(length, end + 1))
        end = max(longest.values()) + 1
        return (
            tuple(map(decode.budget_at, steps)) if decode else (),
            tuple(map(prefill.budget_at, range(0, end, QUERY_BLOCK.value))) if prefill else (),
        )


EXACT = Setting()


def sparse_settings(
    modes: Sequence[str], budgets: Sequence[int], given: str, shares: Sequence[float] = ()
) -> list[Setting]:
    """List every mode at every budget and share, checked as a server would.

    `given` is --settings. In "all", a budget is prefill's too, but the default one goes with
    prefill's default.
    """
    others = other_settings(given, "--settings", _SWEPT)
    if "prefill_budget" in others and "all" not in modes:
        raise ValueError("prefill_budget has no effect without --sparse all")
    shared = {key: value for key, value in others.items() if key != "prefill_budget"}
    settings = []
    for mode in dict.fromkeys(modes):
        ours = others if mode == "all" else shared
        for budget in sorted(set(budgets)):
            prefill = (
                {"prefill_budget": budget} if mode == "all" and budget != DEFAULT_BUDGET else {}
            )
            settings.append(Setting(mode, budget, prefill | ours))
        settings += [Setting(mode, None, ours, share) for share in sorted(set(shares))]
    for setting in settings:
        ServerConfig.load(setting.server_settings, None)
    return settings


def group_by_work(
    settings: Sequence[Setting], longest: Mapping[int, int]
) -> dict[Setting, list[Setting]]:
    """Group the settings that do the same work, under the one whose server will run it.

    That is the default budget if the group has it, and otherwise the first.
    """
    groups: dict[Hashable, list[Setting]] = {}
    for setting in settings:
        groups.setdefault((setting.backend, setting.work(longest)), []).append(setting)
    return {
        min(group, key=lambda setting: setting.budget != DEFAULT_BUDGET): group
        for group in groups.values()
    }
