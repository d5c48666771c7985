"""Turn the command's options into the work to do, with every check that needs no server."""

import argparse
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

from nsa_backend._core.method import trained_with
from nsa_backend._methods.sketch import DEFAULT_BUDGET
from nsa_backend._serving.settings import SETTINGS_VARIABLE, ServerConfig
from nsa_backend._tools.engines import ENGINES
from nsa_backend._tools.engines.server import ModelOptions
from nsa_backend._tools.harness.model import read_saved_config
from nsa_backend._tools.limits import (
    MAX_DOCUMENT_TOKENS,
    MAX_DOCUMENTS,
    MAX_LENGTH,
    MAX_LENGTHS,
    MAX_STEPS,
    MAX_TURN_TOKENS,
    check_limit,
)
from nsa_backend._tools.output import note
from nsa_backend._tools.text import (
    Text,
    Tokenizer,
    check_text_options,
    encode,
    load_tokenizer,
    paragraphs,
    read_and_preview,
)

from .conversations import passage_as_turns
from .rendering import Request, Requests
from .request_file import Entry, read_entries
from .setting import BUDGETS, EXACT, LOSSLESS, SHARES, Setting, group_by_work, sparse_settings
from .similar_lines import SIMILAR_LINES, make_similar_lines
from .tasks import DEPTHS, TASKS, Document, make_document, make_passages

LENGTHS, DOCUMENTS, QUESTIONS, REQUESTS = [16384], 8, 24, 64
_FOR_DOCUMENTS = {  # the options that --prompts has no use for, with their defaults
    "lengths": LENGTHS,
    "documents": DOCUMENTS,
    "questions": QUESTIONS,
    "tasks": [*TASKS],
    "depths": [*DEPTHS],
    "text": None,
    "seed": 0,
    "turns": None,
}


@dataclass(frozen=True)
class Plan:
    """What to measure: every document under exact attention, and then under each setting."""

    engine: str  # a key of ENGINES
    settings: list[Setting]  # the sparse ones
    documents: dict[int, list[Document]]  # by length
    tokenizer: Tokenizer
    vocabulary: int
    text: Text | None
    baseline: str | None = None
    entries: Sequence[Entry] = ()  # the user's own requests, in the place of documents
    requests: Requests | None = None  # those to measure, once a server has rendered them
    end_tokens: frozenset[int] = frozenset()  # at which the continuation of one stops

    @cached_property
    def _ends(self) -> dict[int, int]:
        """The length of the longest request with its output, for each length of prompt."""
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

    @property
    def compared(self) -> list[Setting]:
        """Exact attention, the baseline if there is one, and the sparse settings."""
        baselines = [Setting(backend=self.baseline)] if self.baseline else []
        return [EXACT, *baselines, *self.settings]

    @cached_property
    def runs(self) -> dict[Setting, list[Setting]]:
        """The settings that get a server, exact first, each with all that it stands for."""
        return group_by_work(self.compared, self._ends)


def _check_environment(engine: str) -> None:
    for module, extra in ("matplotlib", "tools"), (engine, engine):
        if find_spec(module) is None:
            raise ValueError(f"the evaluation needs {module}: install nsa-rocm[{extra}]")
    if os.environ.get(SETTINGS_VARIABLE, "").strip():
        raise ValueError(f"unset {SETTINGS_VARIABLE}, and give its other keys in --settings")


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
                f'With a share, "all" leaves a prompt of up to {floor} tokens exact, so at '
                f"{length} only decode selects. A prefill_budget in --settings changes that."
            )


def _check_modes(modes: list[str], engine: str) -> None:
    if LOSSLESS in modes and engine != "vllm":
        raise ValueError("--sparse lossless needs vLLM")
    if LOSSLESS in modes and set(modes) != {LOSSLESS}:
        raise ValueError("--sparse lossless is confirmed, and not measured: run it alone")


def _check_tasks(tasks: list[str]) -> None:
    if SIMILAR_LINES in tasks and (others := [task for task in tasks if task != SIMILAR_LINES]):
        raise ValueError(
            f"{SIMILAR_LINES} fills a whole document, so it cannot share one with {others[0]}: "
            "run it alone"
        )


def _load(model: str, loading: ModelOptions) -> tuple[dict[str, Any], Tokenizer]:
    """Load the config of the model's language part, and its tokenizer."""
    if not (config := read_saved_config(model, loading.revision)):
        raise ValueError(f"{model} has no config.json")
    if trained_with(SimpleNamespace(**config)):
        raise ValueError(f"{model} was trained sparse: it has no budget to choose")
    return config.get("text_config", config), load_tokenizer(model, loading)


def _documents(
    options: argparse.Namespace, tokenizer: Tokenizer, text: Text | None, length: int
) -> list[Document]:
    """Make the documents with questions, and the passages of the user's text for KL.

    Without such a text, KL is measured as each document goes on, so one prefill serves both.
    """
    count, sequel = options.documents, options.steps + 2  # one ends the prompt, one is prefill's
    tasks = list(dict.fromkeys(options.tasks))
    make = partial(
        make_similar_lines if SIMILAR_LINES in tasks else partial(make_document, tasks=tasks),
        questions=options.questions,
        depths=tuple(options.depths),
        sequel=0 if text else sequel,
    )
    documents = [make(tokenizer, length, f"{options.seed}.{number}") for number in range(count)]
    if text is not None:
        documents += make_passages(tokenizer, text.content, length, options.seed, count, sequel)
    elif SIMILAR_LINES not in tasks and length > (
        prose := len(encode(tokenizer, "".join(paragraphs())))
    ):
        copying = f"so KL at {length} is of copying. Give a longer --text."
        note(f"The built-in prose repeats after {prose} tokens, {copying}")
    return documents


def _length_limit(config: dict[str, Any], loading: ModelOptions) -> int | None:
    """The longest request, or None if the engine works that out, and refuses at start-up."""
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    if loading.max_model_len is not None:
        return int(loading.max_model_len) if loading.max_model_len.isdecimal() else None
    if loading.hf_overrides or ("factor" in rope and rope.get("rope_type") != "llama3"):
        return None
    return config.get("max_position_embeddings")


def _check_layers(setting: Setting, config: dict[str, Any]) -> None:
    exact_layers = ServerConfig.load(setting.server_settings, None).exact_layers
    if exact_layers >= config.get("num_hidden_layers", exact_layers + 1):
        raise ValueError(f"with exact_layers {exact_layers}, no layer of this model would select")


def _check_size(options: argparse.Namespace) -> None:
    lengths, count = set(options.lengths), options.documents
    check_limit("the longest of --lengths", max(lengths), MAX_LENGTH)
    check_limit("the number of --lengths", len(lengths), MAX_LENGTHS)
    check_limit("--documents", count, MAX_DOCUMENTS)
    check_limit("--documents times the sum of --lengths", count * sum(lengths), MAX_DOCUMENT_TOKENS)
    check_limit("--steps, over all documents,", options.steps * count * len(lengths), MAX_STEPS)


def _check_turns(options: argparse.Namespace) -> None:
    if not options.text or len(set(options.lengths)) > 1:
        raise ValueError("--turns needs --text, and one of --lengths for a conversation to grow to")
    for name in "questions", "tasks", "depths":
        if getattr(options, name) != _FOR_DOCUMENTS[name]:
            raise ValueError(f"--{name} is for retrieval questions: leave it out with --turns")
    length, turns = options.lengths[0], options.turns * options.documents
    if (added := length // options.turns) <= options.steps:
        raise ValueError(
            f"a turn adds {added} tokens, which must be more than its reply of {options.steps}: "
            "lower --turns or --steps"
        )
    check_limit("--steps, over all turns,", options.steps * turns, MAX_STEPS)
    check_limit("the sum of the prompts of all turns", length * turns // 2, MAX_TURN_TOKENS)


def _check_inputs(options: argparse.Namespace, settings: list[Setting]) -> None:
    if LOSSLESS in options.sparse and (options.prompts or options.turns or options.baseline):
        raise ValueError("--sparse lossless takes none of --prompts, --turns and --baseline")
    if options.prompts:
        for name, default in _FOR_DOCUMENTS.items():
            if getattr(options, name) != default:
                raise ValueError(f"--{name} is for made-up documents: leave it out with --prompts")
        return
    if options.requests != REQUESTS or options.replay:
        raise ValueError("--requests and --replay are for the file of --prompts, and there is none")
    if options.turns:
        _check_turns(options)
    _check_size(options)
    _check_tasks(options.tasks)
    _check_lengths(settings, min(options.lengths))
    check_text_options(options.text, options.encoding)


def _with_documents(plan: Plan, options: argparse.Namespace, limit: int | None) -> Plan:
    lengths = sorted(set(options.lengths))
    if limit is not None and lengths[-1] > limit:  # before the work of making the documents
        raise ValueError(f"--lengths has {lengths[-1]} tokens, and the model takes {limit}")
    if options.turns and plan.text:
        sizes = lengths[0], options.seed, options.documents, options.steps
        passages = make_passages(plan.tokenizer, plan.text.content, *sizes)
        made = [Request(None, None, passage_as_turns(each, options.turns)) for each in passages]
        plan = replace(plan, requests=Requests(made))
    else:
        documents = {each: _documents(options, plan.tokenizer, plan.text, each) for each in lengths}
        plan = replace(plan, documents=documents)
    if limit is not None and plan.longest > limit:
        raise ValueError(
            f"requests come to {plan.longest} tokens, and the model takes {limit}: "
            f"give --lengths of at most {limit - (plan.longest - lengths[-1])}"
        )
    _note_exact_prompts(plan.settings, lengths)
    return plan


def _with_entries(plan: Plan, options: argparse.Namespace, config: dict[str, Any]) -> Plan:
    entries = read_entries(options.prompts, options.encoding, plan.vocabulary, options.replay)
    steps = sorted(min(entry.max_tokens or options.steps, options.steps) for entry in entries)
    check_limit("--steps, over all requests,", sum(steps[-options.requests :]), MAX_STEPS)
    ends = config.get("eos_token_id")
    ends = {plan.tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])}
    return replace(plan, entries=entries, end_tokens=frozenset(ends - {None}))


def make_plan(options: argparse.Namespace) -> Plan:
    engine = options.engine or next(filter(find_spec, ENGINES), "vllm")
    _check_modes(options.sparse, engine)
    _check_environment(engine)
    loading = ENGINES[engine].read_eval_arguments(options.engine_arguments)
    budgets, shares = _sizes(options)
    settings = sparse_settings(options.sparse, budgets, options.settings, shares)
    _check_inputs(options, settings)
    text = options.text and read_and_preview(options.text, options.encoding)
    config, tokenizer = _load(options.model, loading)
    _check_layers(settings[0], config)
    vocabulary, limit = config.get("vocab_size", len(tokenizer)), _length_limit(config, loading)
    plan = Plan(engine, settings, {}, tokenizer, vocabulary, text, options.baseline)
    if options.prompts:
        return _with_entries(plan, options, config)
    return _with_documents(plan, options, limit)
