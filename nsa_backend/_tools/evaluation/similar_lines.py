"""A document that is all distractors: thousands of lines that differ in two words and a code."""

import itertools
import random
from collections.abc import Iterator

from nsa_backend._tools.text import Tokenizer, encode, opening

from .tasks import DEPTHS, NOUNS, Document, Fact, ask, check_questions

SIMILAR_LINES = "similar_lines"


def _facts(draw: random.Random) -> Iterator[Fact]:
    """Yield facts with distinct keys, of two words until those run out, and then of more."""
    codes = itertools.cycle(draw.sample(range(10_000, 100_000), 90_000))
    for words in itertools.count(2):
        keys = list(itertools.permutations(NOUNS, words))
        draw.shuffle(keys)
        for key in keys:
            yield Fact.stated(f"password of the {' '.join(key)}", str(next(codes)))


def make_similar_lines(
    tokenizer: Tokenizer,
    length: int,
    seed: int | str,
    questions: int = 24,
    depths: tuple[float, float] = DEPTHS,
    sequel: int = 0,
) -> Document:
    """Make a document of exactly `length` tokens. Its sequel asks for lines, and answers."""
    check_questions(questions, depths)
    draw, tokens = random.Random(f"{seed} {length}"), opening(tokenizer)
    lines, room = [], length - len(tokens)
    for fact in _facts(draw):
        if len(line := encode(tokenizer, fact.lines[0])) > room:
            tokens += line[len(line) - room :]  # the document begins within a line
            break
        lines.append((fact, line))
        room -= len(line)
    if len(lines) < 2 * questions:
        raise ValueError(f"{length} tokens are too few for {questions} questions")
    draw.shuffle(lines)
    placed = []
    for fact, line in lines:
        placed.append((fact, len(tokens) / length))
        tokens += line

    first, end = (round(depth * len(placed)) for depth in depths)
    first = min(first, len(placed) - questions)  # a narrow range grows to a line for each question
    placed = placed[first : max(end, first + questions)]
    edges = [len(placed) * part // questions for part in range(questions + 1)]
    chosen = [draw.choice(placed[begin:stop]) for begin, stop in itertools.pairwise(edges)]
    asked = [ask(tokenizer, SIMILAR_LINES, fact, depth) for fact, depth in chosen]

    answered: list[int] = []
    recalled = itertools.cycle(draw.sample(placed, len(placed)))
    while len(answered) < sequel:
        fact, _ = next(recalled)
        answered += encode(tokenizer, f"{fact.question} {fact.code}.")
    return Document(tokens, asked, answered[:sequel])
