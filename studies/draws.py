"""Measure the KL of sparse attention from exact on a real model, for many settings in one run.

    python studies/draws.py MODEL --length 64512 --texts prose.txt --settings '{"budget": 1024}'

A document is prefilled once. Each setting then decodes the same tokens over it: the text's own
sequel, or the right answers to questions on planted codes. `eval` needs a server for each setting.
A setting with "sparse": "all" prefills the document again, in chunks of 8k.
The floor is the KL of another exact kernel, which only rounds differently.
"""

import argparse
import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import transformers

from nsa_backend import PagedKVCache, SparseConfig, write_kv
from nsa_backend._core.layer_spec import LayerSpec
from nsa_backend._serving import EXACT, BatchMetadata, ServerConfig, make_score_mod
from nsa_backend._tools.evaluation.similar_lines import make_similar_lines
from nsa_backend._tools.evaluation.tasks import Document, make_document, make_passages
from nsa_backend._tools.text import encode, read_text
from nsa_backend._triton.stages.cascade import Cascade
from nsa_kernels.common.counters import COUNTERS, HISTOGRAMS, MASS_UNIT

PAGE, CHUNK, DRAFTS, TEMPERATURE = 64, 8192, 7, 0.6
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPE = torch.bfloat16 if DEVICE == "cuda" else torch.float32


class Branch(NamedTuple):
    """What follows a document: an exact prompt, and then tokens that are fed as if generated."""

    prompt: list[int]
    generated: list[int]


class Model:
    """A transformers model that attends by our plans, over one document and its branches."""

    def __init__(self, name: str, length: int, longest: int) -> None:
        config = transformers.AutoConfig.from_pretrained(name)
        if length > (trained := config.max_position_embeddings):
            yarn = dict(rope_type="yarn", factor=2.0, original_max_position_embeddings=trained)
            config.rope_parameters |= yarn
            config.max_position_embeddings *= 2
        transformers.AttentionInterface.register("planned", self._attend)
        self._model = transformers.AutoModelForCausalLM.from_pretrained(
            name, config=config, dtype=DTYPE, attn_implementation="planned"
        ).to(DEVICE)
        self._length, self._pages = length, (length + longest) // PAGE + 64
        self._caches: dict[int, PagedKVCache] = {}
        self.counters = torch.zeros(len(COUNTERS), dtype=torch.int64, device=DEVICE)

    def _attend(self, module: Any, q: Any, k: Any, v: Any, _: None, **options: Any) -> Any:
        q, k, v = (x[0].transpose(0, 1).contiguous() for x in (q, k, v))
        if (depth := module.layer_idx) not in self._caches:
            sizes = self._pages, PAGE, *k.shape[1:]
            self._caches[depth] = PagedKVCache.allocate(*sizes, DTYPE, DEVICE, SparseConfig())
        cache, method = self._caches[depth], self._settings.method_for(depth, None)
        write_kv(cache, k, v, self._slots)
        if method not in self._plans:
            self._plans[method] = method.plan(self._batch, LayerSpec.of(q, cache, None), len(q))
        out, counters = torch.empty_like(q), None if method is EXACT else self.counters
        self._plans[method].run(out, q, cache._view, make_score_mod(options["scaling"]), counters)
        return out[None], None

    def _forward(
        self,
        runs: Sequence[list[int]],
        firsts: Sequence[int],
        tables: torch.Tensor,
        settings: ServerConfig,
        is_decode: bool,
        invariant: bool = False,
    ) -> torch.Tensor:
        """Run each request's tokens from its first position on, and return the hidden states."""

        def tensor(numbers: Any) -> torch.Tensor:
            return torch.tensor(list(numbers), dtype=torch.int32, device=DEVICE)

        sizes = list(map(len, runs))
        ends = [first + size for first, size in zip(firsts, sizes, strict=True)]
        position = torch.cat([*map(torch.arange, firsts, ends)]).to(DEVICE)
        request = torch.arange(len(runs), device=DEVICE).repeat_interleave(tensor(sizes))
        self._slots = tables[request, position // PAGE] * PAGE + position % PAGE
        lengths = tensor(accumulate(sizes, initial=0)), tensor(ends), max(sizes)
        flags = tensor([is_decode] * len(runs)).bool(), max(sizes) if is_decode else 1
        self._batch = BatchMetadata(tables, *lengths, *flags, batch_invariant=invariant)
        self._settings, self._plans = settings, dict[Any, Any]()
        tokens = tensor(token for run in runs for token in run)[None]
        model = self._model.base_model
        return model(tokens, position_ids=position[None], use_cache=False).last_hidden_state[0]

    def prefill(self, tokens: list[int], branches: list[Branch], settings: ServerConfig) -> None:
        """Compute the document, and each branch's prompt in pages of its own."""
        self._branches, shared = branches, torch.arange(self._length // PAGE)
        own = max(len(prompt) + len(generated) for prompt, generated in branches) // PAGE + 1
        tails = len(shared) + torch.arange(len(branches) * own).view(-1, own)
        self._tables = torch.cat([shared.expand(len(tails), -1), tails], 1).int().to(DEVICE)
        self.counters.zero_()
        for first in range(0, len(tokens), CHUNK):
            chunk = tokens[first : first + CHUNK]
            self._forward([chunk], [first], self._tables[:1], settings, is_decode=False)
        prompts, firsts = [branch.prompt for branch in branches], [len(tokens)] * len(branches)
        self._forward(prompts, firsts, self._tables, settings, is_decode=False)

    def decode(self, settings: ServerConfig, invariant: bool = False) -> torch.Tensor:
        """The logprobs after each generated token. Each sees the K/V that those before it wrote."""
        runs = [branch.generated for branch in self._branches]
        firsts = [self._length + len(branch.prompt) for branch in self._branches]
        with mock.patch.object(Cascade, "is_needed", return_value=False):
            hidden = self._forward(runs, firsts, self._tables, settings, True, invariant)
        logits = self._model.get_output_embeddings()(hidden).float()
        return (logits / getattr(self._model.config, "logits_scaling", 1)).log_softmax(-1)


def branches_of(document: Document, tokenizer: Any) -> list[Branch]:
    """A question's last token is fed as generated too, so that sparse decode gives all the code."""
    if not document.questions:
        return [Branch(document.sequel[:1], document.sequel[1:])]
    answers = [encode(tokenizer, f" {question.answer}") for question in document.questions]
    return [
        Branch(question.tokens[:-1], question.tokens[-1:] + answer[:-1])
        for question, answer in zip(document.questions, answers, strict=True)
    ]


def documents(options: argparse.Namespace, tokenizer: Any) -> Iterator[tuple[str, Document]]:
    count, length = options.documents, options.length
    for file in options.texts:
        text = read_text(file).content
        for passage in make_passages(
            tokenizer, text, length, options.seed, count, options.steps + 1
        ):
            yield file.stem, passage
    for task in options.tasks:
        make = {"codes": make_document, "similar_lines": make_similar_lines}[task]
        for number in range(count):
            yield task, make(tokenizer, length, f"{options.seed} {number}")


def measure(exact: torch.Tensor, found: torch.Tensor, counters: torch.Tensor) -> dict[str, float]:
    """The figures of one run, which also takes its counts out of `counters`."""
    kl = (exact.exp() * (exact - found)).sum(-1)
    accepted = torch.minimum(*((x / TEMPERATURE).softmax(-1) for x in (exact, found))).sum(-1)
    counts = dict(zip(COUNTERS, counters.tolist(), strict=True))
    heads = counts["sparse_heads"] / max(counts["sparse_queries"], 1)
    counters.zero_()

    def read(phase: str) -> float:
        return 1 - counts[f"{phase}_skipped_keys"] / max(counts[f"{phase}_keys"] * heads, 1)

    def mean_of(histogram: str) -> float:
        total, *buckets = (counts[name] for name in HISTOGRAMS[histogram])
        return total / MASS_UNIT.value / max(sum(buckets), 1)

    return {
        "KL": kl.mean().item(),
        "first quarter": kl[: len(kl) // 4].mean().item(),
        "last quarter": kl[-len(kl) // 4 :].mean().item(),
        "same token": (exact.argmax(-1) == found.argmax(-1)).float().mean().item(),
        "tokens a round": 1 + accepted.unfold(0, DRAFTS, 1).cumprod(1).sum(1).mean().item(),
        "read": read("decode"),
        "dropped mass": mean_of("dropped_mass"),
        "prefill read": read("prefill"),
        "prefill dropped mass": mean_of("prefill_dropped_mass"),
    }


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--length", type=int, required=True, help="a multiple of 64")
    parser.add_argument("--texts", type=Path, nargs="*", default=[])
    parser.add_argument("--tasks", nargs="*", default=[], choices=["codes", "similar_lines"])
    parser.add_argument("--settings", nargs="+", default=["{}"], help="as in NSA_ROCM")
    parser.add_argument("--documents", type=int, default=3, help="of each text and task")
    parser.add_argument("--steps", type=int, default=512, help="of each text's sequel")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--json", type=Path, help="where to write the results too")
    return parser.parse_args()


@torch.no_grad()
def main() -> None:
    options = parse_arguments()
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    model = Model(options.model, options.length, options.steps)
    usual = {"sparse": "decode", "exact_below": 0}
    settings = [
        (text, ServerConfig.load(usual | json.loads(text), None)) for text in options.settings
    ]
    settings.sort(key=lambda each: each[1].mode == "all")  # those replace the exact keys and values
    print(f"{options.model} at {options.length}")
    report = {"model": options.model, "length": options.length, "results": {}}
    for kind, of_kind in groupby(documents(options, tokenizer), key=itemgetter(0)):
        sums: dict[str, Counter] = defaultdict(Counter)
        for _, document in of_kind:
            branches = branches_of(document, tokenizer)
            model.prefill(document.tokens, branches, ServerConfig())
            exact = model.decode(ServerConfig())
            floor = model.decode(ServerConfig(), invariant=True)
            sums["floor"].update(measure(exact, floor, model.counters))
            for text, setting in settings:
                if setting.mode == "all":
                    model.prefill(document.tokens, branches, setting)
                sums[text].update(measure(exact, model.decode(setting), model.counters))
        report["results"][kind] = means = {
            text: {name: total / options.documents for name, total in row.items()}
            for text, row in sums.items()
        }
        print(f"{kind}: {', '.join(means['floor'])}")
        for text, row in means.items():
            print(*(f"{value:.4f}" for value in row.values()), text, flush=True)
        if options.json:
            options.json.write_text(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
