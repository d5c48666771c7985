"""The file results.json, which docs/formats.md describes."""

import hashlib
import platform
from collections.abc import Iterator, Sequence
from importlib.metadata import version

from nsa_backend._tools.output import note
from nsa_backend._tools.runs import write_report

from .plan import RESULTS, Plan
from .rows import Row
from .setting import Setting
from .verdict import judge, recommend

_OPTIONS = ("model", "seed", "documents", "tasks", "depths", "steps")
_SECRET_FLAGS = ("--hf-token", "--api-key", "--admin-api-key", "--ssl-keyfile-password")
_REDACTED = "<redacted>"


def _redacted(arguments: Sequence[str]) -> Iterator[str]:
    """Hide the values of secret flags. A flag may be abbreviated, or have several values."""
    secret = False
    for argument in arguments:
        if argument.startswith("--"):
            flag, equals, _ = argument.partition("=")
            secret = any(name.startswith(flag.replace("_", "-")) for name in _SECRET_FLAGS)
            yield f"{flag}={_REDACTED}" if secret and equals else argument
        else:
            secret = secret and not argument.startswith("-")
            yield _REDACTED if secret else argument


class Report:
    """The results so far. They are saved as they come, so a run that stops keeps them."""

    def __init__(self, plan: Plan) -> None:
        options = plan.options
        self.file = options.output / RESULTS
        self.rows: dict[tuple[Setting, int], Row] = {}  # by setting and length
        self.errors: list[str] = []
        versions = {name: version(name) for name in ("nsa-rocm", plan.engine, "torch")}
        text = plan.text and {
            "file": str(options.text),
            "encoding": plan.text.encoding,
            "sha256": hashlib.sha256(plan.text.content.encode()).hexdigest(),
        }
        self._keys: dict[str, object] = {
            "versions": versions | {"python": platform.python_version()},
            **{name: getattr(options, name) for name in _OPTIONS},
            "engine_arguments": list(_redacted(options.engine_arguments)),
            "text": text,
            "complete": False,
            **dict.fromkeys(["recommended", "recommended_share", "floor_holds"]),
            "errors": self.errors,
        }

    def save(self, **keys: object) -> None:
        """Write the file again, with these keys added or replaced."""
        self._keys |= keys
        rows = [
            {"verdict": judge(row) if row.budget else None, **vars(row)}
            for row in self.rows.values()
        ]
        write_report(self.file, self._keys | {"rows": rows})

    def fail(self, setting: Setting, error: Exception) -> None:
        """Record the failure of the baseline's server. That of any other ends the run."""
        if not setting.backend:
            raise error
        note(f"FAILED {setting}: {error}")
        self.errors.append(f"{setting}: {error}")
        self.save()

    def finish(self) -> None:
        advice = recommend(list(self.rows.values())).items()
        self.save(
            complete=True,
            recommended={mode: each.budget for mode, each in advice},
            recommended_share={mode: each.share for mode, each in advice},
            floor_holds={mode: each.floor_holds for mode, each in advice},
        )
