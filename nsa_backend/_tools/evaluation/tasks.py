"""The prompts: retrieval tasks in the manner of RULER, and plain passages of text for KL."""

import itertools
import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from nsa_backend._tools.text import Tokenizer, encode, encode_parts, opening, paragraphs

_WORDS = """
    airport bakery barn bridge canal castle cathedral cellar cinema circus clinic cottage desert
    dragon eagle factory falcon farm ferry forest fountain garage garden glacier harbor hospital
    hotel island jungle kitchen lagoon lighthouse market meadow monastery mountain museum ocean
    orchard palace penguin piano prison pyramid rabbit railway restaurant river rocket school
    stadium submarine temple theater tiger tractor tunnel valley village vineyard violin volcano
    waterfall windmill
"""
NOUNS = _WORDS.split()
_LABELS = ("secret code", "password", "serial number", "phone extension", "lucky number", "PIN")
_COLORS = ("red", "green", "blue", "yellow", "black", "white")
MAX_QUESTIONS = len(NOUNS) // 2  # a question takes at most two nouns
DEPTHS = (0.02, 0.9)


@dataclass(frozen=True)
class Question:
    """A question on one fact of a document."""

    tokens: list[int]  # they follow the document's, and end in a cue that the answer completes
    answer: str
    task: str
    depth: float  # where the answer stands, from 0 at the document's start to 1 at its end
    new_tokens: int  # enough to give the answer

    def is_answered_by(self, completion: str) -> bool:
        """Whether the first number in the completion is the answer."""
        return re.findall(r"\d+", completion)[:1] == [self.answer]


@dataclass(frozen=True)
class Document:
    """A long prompt, and what follows it: questions, more text, or both."""

    tokens: list[int]
    questions: list[Question]
    sequel: list[int]  # how its text goes on, for teacher forcing

    @property
    def longest(self) -> int:
        """The length of its longest request, with the output."""
        asked = (len(question.tokens) + question.new_tokens for question in self.questions)
        return len(self.tokens) + max([len(self.sequel), *asked])


class Fact(NamedTuple):
    subject: str
    code: str
    lines: tuple[str, ...]  # in the order in which they must come; the first holds the code

    @classmethod
    def stated(cls, subject: str, code: str) -> Self:
        return cls(subject, code, (f"The {subject} is {code}.\n",))

    @property
    def question(self) -> str:
        return f"\n\nQuestion: What is the {self.subject}?\nAnswer: The {self.subject} is"


def ask(tokenizer: Tokenizer, task: str, fact: Fact, depth: float) -> Question:
    new_tokens = len(encode(tokenizer, f" {fact.code}."))
    return Question(encode(tokenizer, fact.question), fact.code, task, round(depth, 3), new_tokens)


def check_questions(count: int, depths: tuple[float, float]) -> None:
    if not 1 <= count <= MAX_QUESTIONS:
        raise ValueError(f"a document takes from 1 to {MAX_QUESTIONS} questions, not {count}")
    if not 0 <= depths[0] <= depths[1] <= 1:
        raise ValueError(
            f"depths must rise from 0 to 1 at most, not from {depths[0]} to {depths[1]}"
        )


class _Facts:
    """Makes facts, a few at a time, and never uses a noun or a code twice."""

    def __init__(self, draw: random.Random) -> None:
        self._draw = draw
        self._nouns = iter(draw.sample(NOUNS, len(NOUNS)))
        self._codes = map(str, draw.sample(range(10_000, 100_000), len(NOUNS)))

    def _stated(self, subject: str) -> Fact:
        return Fact.stated(subject, next(self._codes))

    def one_key(self) -> list[Fact]:
        """Make facts whose keys are like no other: RULER's single needle."""
        labels = self._draw.sample(_LABELS, 4)
        return [self._stated(f"{label} of the {next(self._nouns)}") for label in labels]

    def several_keys(self) -> list[Fact]:
        """Make facts whose keys differ in one word, so that each distracts from the others."""
        label, noun = self._draw.choice(_LABELS), next(self._nouns)
        colors = self._draw.sample(_COLORS, 3)
        return [self._stated(f"{label} of the {color} {noun}") for color in colors]

    def variable_tracking(self) -> list[Fact]:
        """Make a variable and a copy of it. The question asks for the value of the copy."""
        first, second, code = next(self._nouns), next(self._nouns), next(self._codes)
        lines = f"Let {first} = {code}.\n", f"Let {second} = {first}.\n"
        return [Fact(f"numeric value of {second}", code, lines)]


TASKS = ("one_key", "several_keys", "variable_tracking")


def _choose_facts(draw: random.Random, tasks: Sequence[str], count: int) -> list[tuple[str, Fact]]:
    """Make at least `count` facts. The last group is whole, so no key lacks its distractors."""
    maker, turns = _Facts(draw), itertools.cycle(tasks)
    facts: list[tuple[str, Fact]] = []
    while len(facts) < count:
        task = next(turns)
        facts += [(task, fact) for fact in getattr(maker, task)()]
    return facts


def _spread(
    draw: random.Random, facts: Sequence[Fact], depths: tuple[float, float]
) -> list[tuple[float, str]]:
    """Give each line of the facts a depth, so that they are spread evenly over the range."""
    owners = [fact for fact in facts for _ in fact.lines]
    draw.shuffle(owners)
    unplaced = {fact: iter(fact.lines) for fact in facts}
    share = (depths[1] - depths[0]) / len(owners)
    return [
        (depths[0] + share * (place + draw.random()), next(unplaced[fact]))
        for place, fact in enumerate(owners)
    ]


def _filler(tokenizer: Tokenizer, draw: random.Random) -> Iterator[list[int]]:
    """Yield the built-in paragraphs without end, starting at a random one."""
    start = draw.randrange(len(paragraphs()))
    for paragraph in itertools.islice(itertools.cycle(paragraphs()), start, None):
        yield encode(tokenizer, paragraph)


def make_document(
    tokenizer: Tokenizer,
    length: int,
    seed: int | str,
    questions: int = 24,
    tasks: Sequence[str] = TASKS,
    depths: tuple[float, float] = DEPTHS,
    sequel: int = 0,
) -> Document:
    """Make a document of exactly `length` tokens, with codes planted over a range of depths."""
    check_questions(questions, depths)
    draw = random.Random(f"{seed} {length}")
    facts = _choose_facts(draw, tasks, questions)
    placed = _spread(draw, [fact for _, fact in facts], depths)
    lines = {line: encode(tokenizer, line) for _, line in placed}
    tokens = opening(tokenizer)
    room = length - len(tokens) - sum(map(len, lines.values()))  # for filler
    if room < length / 4:
        raise ValueError(f"{length} tokens are too few for {questions} questions")

    filler, starts = _filler(tokenizer, draw), {}
    paragraph = next(filler)
    for depth, line in placed:
        while len(paragraph) <= min(room, depth * length - len(tokens)):
            tokens += paragraph
            room, paragraph = room - len(paragraph), next(filler)
        starts[line] = len(tokens)
        tokens += lines[line]
    while len(tokens) < length + sequel:
        tokens += paragraph
        paragraph = next(filler)

    asked = [
        ask(tokenizer, task, fact, starts[fact.lines[0]] / length)
        for task, fact in facts[:questions]
    ]
    return Document(tokens[:length], asked, tokens[length : length + sequel])


def make_passages(
    tokenizer: Tokenizer, text: str, length: int, seed: int, count: int, sequel: int
) -> list[Document]:
    """Take passages from all over the text. They may overlap, but their sequels never do."""
    first, tokens = opening(tokenizer), encode_parts(tokenizer, text, count, 2 * length + sequel)
    size = length - len(first)
    share = (len(tokens) - size) // count
    if share < sequel:
        raise ValueError(
            f"the text has {len(tokens)} tokens, and {count} passages of {length} need "
            f"{size + count * sequel}: give more text, or lower --lengths, --documents or --steps"
        )
    draw = random.Random(f"{seed} {length}")
    ends = [size + share * place + draw.randint(0, share - sequel) for place in range(count)]
    return [
        Document(first + tokens[end - size : end], [], tokens[end : end + sequel]) for end in ends
    ]
