"""The documents, questions and passages that `nsa-rocm eval` makes."""

import re

import pytest

from nsa_backend._tools.evaluation.similar_lines import make_similar_lines
from nsa_backend._tools.evaluation.tasks import (
    MAX_QUESTIONS,
    TASKS,
    Question,
    make_document,
    make_passages,
)
from nsa_backend._tools.text import encode, paragraphs
from tools.reading import look_up, tiny_tokenizer


@pytest.mark.parametrize("tasks", [TASKS, *([task] for task in TASKS)], ids="+".join)
def test_each_question_has_one_answer_at_its_depth(tasks):
    tokenizer = tiny_tokenizer()
    document = make_document(tokenizer, 6000, 3, MAX_QUESTIONS, tasks, depths=(0.3, 0.8))
    assert len(document.tokens) == 6000
    assert document.tokens.count(1) == document.tokens[0] == 1
    assert len({question.answer for question in document.questions}) == MAX_QUESTIONS
    assert {question.task for question in document.questions} == set(tasks)
    for question in document.questions:
        assert look_up(tokenizer.decode(document.tokens + question.tokens)) == question.answer
        start = round(question.depth * 6000)
        assert question.answer in tokenizer.decode(document.tokens[start : start + 40])
        assert 0.22 < question.depth < 0.8
        assert question.new_tokens > len(encode(tokenizer, " " + question.answer))


@pytest.mark.parametrize("depth", [0, 1])
def test_facts_at_either_end_are_whole(depth):
    tokenizer = tiny_tokenizer()
    document = make_document(tokenizer, 2048, 0, 8, depths=(depth, depth))
    for question in document.questions:
        assert look_up(tokenizer.decode(document.tokens + question.tokens)) == question.answer
        assert abs(question.depth - depth) < 0.3


def test_a_seed_fixes_the_document_and_its_prose_goes_on():
    tokenizer = tiny_tokenizer()
    one, again, other = (make_document(tokenizer, 2048, s, 4, sequel=30) for s in (0, 0, 1))
    assert one == again
    assert one.tokens != other.tokens
    assert one.questions != other.questions
    assert len(one.sequel) == 30
    assert tokenizer.decode(one.tokens[-5:] + one.sequel) in "".join(paragraphs())


@pytest.mark.parametrize("depths", [(0.3, 0.8), (1, 1)])
def test_among_similar_lines_each_question_has_one_answer(depths):
    tokenizer = tiny_tokenizer()
    document = make_similar_lines(tokenizer, 6000, 3, 8, depths, sequel=200)
    assert document == make_similar_lines(tokenizer, 6000, 3, 8, depths, sequel=200)
    assert (len(document.tokens), document.tokens[0], len(document.sequel)) == (6000, 1, 200)
    text = tokenizer.decode(document.tokens)
    lines = text.splitlines()[1:]
    assert all(re.fullmatch(r"The password of the \w+ \w+ is \d{5}\.", line) for line in lines)
    assert len({question.answer for question in document.questions}) == 8
    for question in document.questions:
        assert look_up(text + tokenizer.decode(question.tokens)) == question.answer
        start = round(question.depth * 6000)
        assert question.answer in tokenizer.decode(document.tokens[start : start + 40])
        assert depths[0] - 0.05 < question.depth < depths[1] + 0.05
    recalled = re.findall(r"Answer: (.*\.)\n", tokenizer.decode(document.sequel))
    assert recalled and set(recalled) <= set(lines)


@pytest.mark.parametrize(
    ("completion", "correct"),
    [(" 48213.", True), (' "48213', True), (" 482130", False), (" 7 48213", False), (" no", False)],
)
def test_the_first_number_is_the_answer(completion, correct):
    assert Question([], "48213", "one_key", 0.5, 7).is_answered_by(completion) == correct


def test_only_parts_of_a_long_text_are_tokenised():
    class Words:
        bos_token_id, letters = None, 0

        def encode(self, text, **options):
            self.letters += len(text)
            return [int(word) for word in text.split()[1:-1]]

    text, tokenizer = " ".join(map(str, range(1_000_000))), Words()
    passages = make_passages(tokenizer, text, length=100, seed=0, count=4, sequel=10)
    assert tokenizer.letters < len(text) / 100
    assert passages[0].sequel[0] < 400_000 and passages[-1].sequel[0] > 700_000
    assert all(len(passage.tokens + passage.sequel) == 110 for passage in passages)


def test_passages_are_the_text_and_share_no_scored_token():
    class Numbers:
        bos_token_id = None

        def encode(self, text, **options):
            return list(range(len(text)))

    passages = make_passages(Numbers(), "x" * 140, length=100, seed=0, count=4, sequel=10)
    assert [token for passage in passages for token in passage.sequel] == list(range(100, 140))
    assert passages[1].tokens == list(range(10, 110))
    with pytest.raises(ValueError, match=r"has 139 tokens.* need 140"):
        make_passages(Numbers(), "x" * 139, length=100, seed=0, count=4, sequel=10)
