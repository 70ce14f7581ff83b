"""Math answers in other languages, and forms of an answer that cross languages."""

import pytest

from grpoflow.verifiers import check_math


@pytest.mark.parametrize(
    ("gold", "right", "wrong"),
    [
        (
            "17",
            ["一共有17只猫。", "答案是17\uff0c因为 8+9", "答えは17匹です。", "<answer>17只</answer>"],
            ["答案是16或17。"],
        ),
        (
            "17",
            ["Итого 17 кошек.", "<answer>17 кг</answer>", "<answer>17 Äpfel</answer>"],
            ["16 или 17", "Ответ: минус 17"],
        ),
        ("17", ["১৭", "คำตอบคือ ๑๗", "\u0661\u0667", "मेरे पास १७ सेब हैं।", r"\boxed{十七}"], ["๑๘", "16 oder 17", "负17"]),
        (
            "6",
            ["<answer>6千克</answer>", r"\boxed{6\text{ Bücher}}"],
            [r"\boxed{6\text{ Milliarden}}", "有6万个", "6 тысяч"],
        ),
        ("6", ["정답은 6개입니다."], ["<answer>6만</answer>", "<answer>6 ล้าน</answer>", "<answer>milioni 6</answer>"]),
        (
            "2500000",
            [r"\boxed{2,5\text{ Millionen}}", "<answer>250万</answer>", "Итого 2,5 млн рублей."],
            ["<answer>25万</answer>"],
        ),
        (
            "32500",
            ["<answer>3万2500元</answer>", r"\boxed{三万二千五百}", "<answer>3.25万</answer>"],
            ["<answer>3万</answer>"],
        ),
        ("4万", [r"\boxed{40000}", r"\boxed{4\text{万元}}"], [r"\boxed{4}"]),
        ("0.75", [r"\boxed{0,75}", "<answer>4分之3</answer>"], ["<answer>3分之4</answer>"]),
        ("是", [r"\boxed{是}"], [r"\boxed{否}"]),
        (r"2\alpha", ["\\boxed{2\u03b1}"], [r"\boxed{2}"]),
        (
            "8",
            [r"\boxed{\textbf{(C)}\ 8}", r"\boxed{\textbf{(C) }8}", r"\boxed{\text{(C) 8}}"],
            [r"\boxed{\textbf{(C)}\ 9}"],
        ),
        ("8", [r"\boxed{(A) 8}"], [r"\boxed{(A) 8 (B) 9}"]),
        ("C", [r"\boxed{\textbf{(C)}\ 8}"], [r"\boxed{\textbf{(D)}\ 8}", r"\boxed{(C) 8 or (D) 9}"]),
        (r"[1, \infty)", [r"\boxed{x \ge 1}", r"\boxed{1 \le t}"], [r"\boxed{x > 1}", r"\boxed{x \le 1}"]),
        ("(2,7)", [r"\boxed{(2, 7)}", r"\boxed{2, 7}"], [r"\boxed{\{2,7\}}", r"\boxed{7, 2}", r"\boxed{(7,2)}"]),
        ("(7,2,1)", [r"\boxed{7, 2, 1}"], [r"\boxed{\{7,2,1\}}", r"\boxed{1, 2, 7}"]),
        (r"\{2,7\}", [r"\boxed{\{7,2\}}", r"\boxed{7, 2}"], [r"\boxed{(2,7)}"]),
    ],
)
def test_right_answers_pass_and_wrong_ones_do_not(gold, right, wrong):
    assert [text for text in (*right, *wrong) if check_math(text, gold)] == right
