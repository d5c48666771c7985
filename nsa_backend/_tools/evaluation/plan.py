"""Turn the options of `eval` into the settings to compare and the prompts to send."""

import argparse
import os
from functools import cached_property, partial
from importlib.util import find_spec
from types import SimpleNamespace

from nsa_backend._core.method import trained_with
from nsa_backend._methods.sketch import DEFAULT_BUDGET
from nsa_backend._serving.settings import ServerConfig
from nsa_backend._tools.engines import ENGINES, Server
from nsa_backend._tools.harness.model import read_saved_config
from nsa_backend._tools.inputs import length_limit, require, served_files
from nsa_backend._tools.limits import MAX_STEPS, check_limit
from nsa_backend._tools.output import check_outputs, note
from nsa_backend._tools.text import Text, encode, load_tokenizer, paragraphs, read_and_preview

from .conversations import passage_as_turns
from .divergence import TOP
from .options import check_options
from .rendering import Request, Requests, Wanted, render_requests
from .setting import BUDGETS, EXACT, LOSSLESS, SHARES, Setting, group_by_work, sparse_settings
from .similar_lines import SIMILAR_LINES, make_similar_lines
from .tasks import Document, make_document, make_passages

RESULTS, PLOT, _RENDER_LOG = "results.json", "accuracy.png", "render.log"


class Plan:
    """The model, the settings, and either the documents or the requests of one run."""

    def __init__(self, options: argparse.Namespace, engine: str) -> None:
        self.options, self.engine = options, engine
        budgets, shares = _sizes(options)
        self.settings = sparse_settings(options.sparse, budgets, options.settings, shares)
        baselines = [Setting(backend=options.baseline)] if options.baseline else []
        self.compared = [EXACT, *baselines, *self.settings]

        loading = ENGINES[engine].read_eval_arguments(options.engine_arguments)
        if not (config := read_saved_config(options.model, loading.revision)):
            raise ValueError(f"{options.model} has no config.json")
        if trained_with(SimpleNamespace(**config)):
            raise ValueError(f"{options.model} was trained sparse: it has no budget to choose")
        config = config.get("text_config", config)
        exact_layers = ServerConfig.load(self.settings[0].server_settings, None).exact_layers
        if exact_layers >= config.get("num_hidden_layers", exact_layers + 1):
            raise ValueError(
                f"with exact_layers {exact_layers}, no layer of this model would select"
            )
        self.limit = length_limit(SimpleNamespace(**config), loading)
        self.tokenizer = load_tokenizer(options.model, loading)
        self.vocabulary: int = config.get("vocab_size", len(self.tokenizer))
        self.top = min(TOP, self.vocabulary)  # the logprobs to ask for
        ends = config.get("eos_token_id")
        ends = {self.tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])}
        self.end_tokens = frozenset(ends - {None})

        self.text: Text | None = None
        self.documents: dict[int, list[Document]] = {}  # by length
        self.repeating: set[int] = set()  # the lengths at which the built-in prose repeats
        self.requests: Requests | None = None

    @cached_property
    def _ends(self) -> dict[int, int]:
        """For each length of prompt, the length of the longest request with its output."""
        if self.requests:
            turns = (turn for request in self.requests.usable for turn in request.turns)
            sizes = sorted((len(turn.tokens), turn.new_tokens) for turn in turns)
            return {length: length + output for length, output in sizes}
        return {
            length: max(document.longest for document in each)
            for length, each in self.documents.items()
        }

    @property
    def longest(self) -> int:
        """The length of the longest request, with its output."""
        return max(self._ends.values())

    @cached_property
    def runs(self) -> dict[Setting, list[Setting]]:
        """The settings that get a server, exact first, each with those that share its results."""
        return group_by_work(self.compared, self._ends)

    def start(self, setting: Setting) -> Server:
        """Start the server of a setting. All but a lossless one can be forced through a text."""
        options, top = self.options, 0 if setting.mode == LOSSLESS else TOP
        log, backend = options.output / setting.log_name, setting.server_backend
        arguments = options.model, options.engine_arguments, log, backend, self.longest, top
        return ENGINES[self.engine].for_eval(*arguments)


def _sizes(options: argparse.Namespace) -> tuple[list[int], list[float]]:
    """The budgets and shares that were given, or the defaults of both if there are none."""
    if options.budgets is not BUDGETS:
        return options.budgets, options.shares or []
    if LOSSLESS in options.sparse:  # its output is the same at any size
        return ([], options.shares) if options.shares else ([DEFAULT_BUDGET], [])
    return ([], options.shares) if options.shares else (sorted([*BUDGETS, DEFAULT_BUDGET]), SHARES)


def _check_lengths(settings: list[Setting], shortest: int) -> None:
    for setting in settings:
        floor = setting.budgets_at(0)[0] or 0
        if (budget := max(floor, setting.others.get("prefill_budget") or 0)) >= shortest:
            least = " (the least that a share gives)" if setting.share and budget == floor else ""
            raise ValueError(
                f"a budget of {budget}{least} covers a context of {shortest}, so nothing would be "
                "left out: every length must be over every budget"
            )


def _note_exact_prompts(settings: list[Setting], lengths: list[int]) -> None:
    for length in lengths:
        floors = {setting.budgets_at(0)[1] for setting in settings}
        if floor := max((floor for floor in floors if floor and floor >= length), default=None):
            note(
                f'By default, "all" leaves a prompt of up to {floor} tokens exact, so at '
                f"{length} only decode selects. A prefill_budget in --settings changes that."
            )


def _check_outputs(plan: Plan) -> None:
    options, folder = plan.options, plan.options.output
    if (folder / RESULTS).exists():
        raise ValueError(f"{folder} already has results: move them, or give another --output")
    existing = next(path for path in [folder, *folder.absolute().parents] if path.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise ValueError(f"cannot write to {folder}")
    names = PLOT, _RENDER_LOG, *(setting.log_name for setting in plan.compared)
    inputs = options.text, options.prompts, *served_files(options.model, options.engine_arguments)
    check_outputs((folder / name for name in names), inputs)


def _passages(plan: Plan, text: Text, length: int, sequel: int) -> list[Document]:
    seed, count = plan.options.seed, plan.options.documents
    return make_passages(plan.tokenizer, text.content, length, seed, count, sequel)


def _documents(plan: Plan, length: int) -> list[Document]:
    """Make the documents with questions, and the passages of the user's text for KL.

    Without such a text, KL is measured on how each document goes on, so one prefill serves both.
    """
    options, tokenizer = plan.options, plan.tokenizer
    sequel = options.steps + 2  # one token ends the prompt, and prefill predicts one
    tasks = list(dict.fromkeys(options.tasks))
    make = partial(
        make_similar_lines if SIMILAR_LINES in tasks else partial(make_document, tasks=tasks),
        questions=options.questions,
        depths=tuple(options.depths),
        sequel=0 if plan.text else sequel,
    )
    documents = [make(tokenizer, length, f"{options.seed}.{n}") for n in range(options.documents)]
    if plan.text:
        return documents + _passages(plan, plan.text, length, sequel)
    prose = len(encode(tokenizer, "".join(paragraphs())))
    if SIMILAR_LINES not in tasks and length > prose:
        plan.repeating.add(length)
        copying = f"so KL at {length} is of copying, and nothing can hold. Give a longer --text."
        note(f"The built-in prose repeats after {prose} tokens, {copying}")
    return documents


def _add_documents(plan: Plan) -> None:
    """Make the documents of each length or, with --turns, the conversations."""
    options, limit, lengths = plan.options, plan.limit, sorted(set(plan.options.lengths))
    _check_lengths(plan.settings, lengths[0])
    if limit is not None and lengths[-1] > limit:  # before the work of making the documents
        raise ValueError(f"--lengths has {lengths[-1]} tokens, and the model takes {limit}")
    plan.text = read_and_preview(options.text, options.encoding)
    if options.turns and plan.text:
        passages = _passages(plan, plan.text, lengths[0], options.steps)
        made = [Request(None, None, passage_as_turns(each, options.turns)) for each in passages]
        plan.requests = Requests(made)
    else:
        plan.documents = {length: _documents(plan, length) for length in lengths}
    if limit is not None and plan.longest > limit:
        raise ValueError(
            f"requests come to {plan.longest} tokens, and the model takes {limit}: "
            f"give --lengths of at most {limit - (plan.longest - lengths[-1])}"
        )
    _note_exact_prompts(plan.settings, lengths)


def _add_requests(plan: Plan) -> None:
    """Read the file of --prompts, and have a server turn its requests into tokens."""
    from .request_file import read_entries  # it needs pydantic, which comes with the engine

    options, log = plan.options, plan.options.output / _RENDER_LOG
    entries = read_entries(options.prompts, options.encoding, plan.vocabulary, options.replay)
    steps = sorted(each.new_tokens(options.steps) * max(1, len(each.turn_ends)) for each in entries)
    check_limit("--steps, over the whole run,", sum(steps[-options.requests :]), MAX_STEPS)
    shortest = min(rule.selects_from for each in plan.settings for rule in each.rules if rule)
    wanted = Wanted(options.requests, options.steps, shortest, plan.end_tokens)
    options.output.mkdir(parents=True, exist_ok=True)
    note(f"Rendering the requests: starting a server, which logs to {log}")
    with ENGINES[plan.engine].for_rendering(options.model, options.engine_arguments, log) as server:
        plan.requests = render_requests(server, options.prompts, entries, wanted)


def make_plan(options: argparse.Namespace) -> Plan:
    engine = options.engine or next(filter(find_spec, ENGINES), "vllm")
    check_options(options, engine)
    require("tools", "matplotlib", "scipy")
    require(engine, engine)
    _check_outputs(plan := Plan(options, engine))
    (_add_requests if options.prompts else _add_documents)(plan)
    options.output.mkdir(parents=True, exist_ok=True)
    return plan
