"""The forms in which a reply, or a data set, writes a number."""

from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stagerun.common.errors import JobError
from stagerun.data.read.rows import Row
from stagerun.rewards.builtin import BuiltinRewards
from stagerun.rewards.numbers import final_number
from stagerun.spec.job import unflatten

IN_BOTH = {
    "7": ["3 + 4 = 7.", "**7**", "It is 7 apples.", r"$x = 7$", r"7 \text{ cm}^2", r"7^\circ", r"\(7\)"],
    "9500": ["9,500", "9{,}500", r"9,\!500", r"\$9\,500", "9\u202f500", "9.5e3", r"9.5 \times 10^{3}"],
    "3/4": [r"\frac{3}{4}", r"\dfrac34", r"\tfrac{3}4", r"\frac 3{4}", "3/4", "3 / 4", "¾", "about .75"],
    "-5/2": ["It costs -$2.50!", r"-\frac{5}{2}", r"\frac{-5}{2}", "\u22122.5", r"-2\frac{1}{2}", "-2 1/2"],
    "-3": [r"\boxed{- 3}", "x = -3", r"\boxed{\text{-3}}", r"$\boxed -3$", "from 2 to zero, then to -3"],
    "-18": [
        "答案是-18。",
        "答えは-18です",
        r"\boxed{-18\text{m}}",
        "-18°C",
        "-18cm",
        r"\boxed{\textbf{(B)}\ -18}",
    ],
    "5": [
        "It's 5!",
        "`5`",
        "A:5",
        "5</s>",
        "5 o'clock",
        "5 m",
        "5 p.m.",
        "on the 5th day",
        "(5)",
        "Answer: 5",
        "a total of 5 (five)",
        "共5个",
    ],
    "12": [
        r"So \boxed{12}, as 3 times 4 is.",
        r"Not \boxed{1} but \boxed{\frac{24}{2}}. It is in \boxed{}.",
        "3*4=<<3*4=12>>12\n#### 12\n\nQuestion 2:",
        "#### Step 1\nThat makes 12.",
    ],
}
FORMULAS = [r"\sqrt{2}", r"2\pi", r"\frac{\pi}{2}", r"\frac{1}{x}", "2^{10}", "x^2", "3x + 2", "3i", "1/0"]
FORMULAS += [r"\frac{\sqrt{3}}{2}", r"\frac{1}{\sqrt{2}}", r"3\sqrt2", r"\pi/2", r"\boxed{1, 2}", "none", ""]
SEVERAL = ["(1, 2)", "1,2,3", "3 or 4", "5-3", "3:45", "1/2/2020", "1.2.3", "x < 5", "2n", r"[2, \infty)"]
SEVERAL += ["9 500", "1.234,5", r"0.\overline{3}", "101_2"]
SEVERAL += [
    r"(-\infty, 0]",
    "[0,100]",
    "(1,100)",
    r"2\sqrt[3]{2}",
    "2a",
    r"\pm 3",
    "1 - a",
    "5!",
    "2ab",
    "2 x",
]
SEVERAL += ["2(a+b)", r"x \neq 3", "x >= 3", "x = 1 or x = 2", "5²", "|a| - 3", r"\binom{n}{2}", "3或4"]


def expected(value):
    job = unflatten({"train.task": "grpo", "rl.rewards": "final_number"})
    return BuiltinRewards(job, job.rewards("train"))._expected_number(Row({"answer": value}, "rows.jsonl", 1))


@pytest.mark.parametrize(("value", "text"), [(it, text) for it, texts in IN_BOTH.items() for text in texts])
def test_the_usual_forms_are_read(value, text):
    assert final_number(text).value == expected(text).value == Fraction(value)


@pytest.mark.parametrize("value", [*FORMULAS, *SEVERAL, True, float("nan"), [1, 2], [], {"n": 1}, b"1"])
def test_an_answer_that_is_not_one_number_is_refused(value):
    with pytest.raises(JobError, match="cannot read the column 'answer'"):
        expected(value)


def test_a_reply_that_ends_on_a_formula_has_no_number_and_a_list_has_its_last():
    assert [text for text in FORMULAS if final_number(text)] == []
    assert [text for text in SEVERAL if final_number(rf"So \boxed{{{text}}}.")] == []
    assert final_number("1,2,3").value == final_number("pages 5-3").value == 3


def test_a_percentage_is_its_number_or_its_share():
    assert all(final_number(r"50\%").matches(expected(it)) for it in (50, 0.5, "50 percent", ["1/2"]))
    assert not final_number("50").matches(expected(0.5)) and not final_number("0.5%").matches(expected(50))


@given(
    st.text(),
    st.decimals(-(10**9), 10**9, places=2),
    st.sampled_from(["", ",", "{,}", r",\!", r"\,"]),
    st.sampled_from(["is {}.", r"is $\boxed{{{}}}$ of 3.", "\n#### {}"]),
)
def test_a_number_is_found_whatever_comes_before(before, number, separator, form):
    written = f"{number:,}".replace(",", separator)
    assert final_number(f"{before} {form.format(written)}").value == number
