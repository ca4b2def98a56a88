"""What a drill takes for a wrong answer."""

import math

import pytest

from llm_recover.drill.comparison import Comparison, compare, noise, tolerance
from llm_recover.servers.client import Answer, Token

BEST = {"a": -1.0, "b": -1.05, "c": -3.0}


def answer(text, shift=0.0):
    return Answer(list(text), tokens=[Token(c, BEST.get(c, -9) + shift, BEST) for c in text])


def test_an_equal_answer_is_compared_to_its_end():
    assert compare(answer("aaa", shift=0.05), answer("aaa"), 0.1) == Comparison(3)


def test_behind_a_near_tie_nothing_can_be_compared():
    assert compare(answer("abz"), answer("aaa"), 0.1) == Comparison(1, near_tie=True)


@pytest.mark.parametrize(
    ("found", "why"),
    [
        (answer("aca"), "token 2 is 'c', where stock has 'a' and no near tie"),
        (answer("aza"), "token 2 is 'z'"),
        (answer("aaa", shift=0.2), "token 1 has the log-probability -0.8000"),
        (answer("aaa", shift=math.nan), "the log-probability nan"),
        (answer("ab"), "it has 2 tokens, not 3"),
        (Answer(list("aaaa"), tokens=answer("aaa").tokens), "its text is 'aaaa'"),
    ],
)
def test_what_is_wrong(found, why):
    assert why in compare(found, answer("aaa"), 0.1).wrong


def test_without_log_probabilities_the_text_decides_however_it_was_split():
    assert not compare(Answer(["ab", "c"]), Answer(["a", "bc"]), 0).wrong
    assert compare(Answer(["abd"]), Answer(["abc"]), 0).wrong


def test_stocks_own_noise_widens_the_tolerance():
    assert noise([answer("aaa")], [answer("aaa")]) == 0
    assert noise([answer("aaa")], [answer("abc")]) == pytest.approx(0.05)
    measured = noise([answer("aaa")], [answer("aaa", shift=0.1)])
    assert compare(answer("aaa", shift=-0.2), answer("aaa"), tolerance(1e-3, 0)).wrong
    assert not compare(answer("aaa", shift=-0.2), answer("aaa"), tolerance(1e-3, measured)).wrong
