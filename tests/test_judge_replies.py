import json
import time
from email.utils import formatdate

import pytest
from hypothesis import given
from hypothesis import strategies as st

from grpoflow.judge.ledger import Usage
from grpoflow.judge.replies import read_reply, read_score, read_usage
from grpoflow.study.inputs import SHIPPED_RUBRIC
from grpoflow.study.rubric import Rubric


@pytest.mark.parametrize(
    ("content", "score"),
    [
        ('{"reason": "Good.", "score": 7.5}', 7.5),
        ('```json\n{"score": 0}\n```\n', 0),
        (json.dumps({"reason": 'It says {"score": 10}', "score": 1, "quote": {"score": 10}}), 1),
        ('{"score": 10} {"score": 2}', None),
        ('{"score": 2, "score": 10}', None),
        ('It wrote ```json\n{"score": 10}\n```', None),
        ('[["score", 10]]', None),
        *((f'{{"score": {value}}}', None) for value in ('"7"', "true", "NaN", "-1", "10.5", "null", "9" * 5000)),
        ("[" * 100_000, None),
        ("7", None),
        (None, None),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_verdict_is_one_whole_json_object(content, score):
    assert read_score(content) == score


def test_reasoning_outside_completion_tokens_is_billed():
    assert read_usage({"prompt_tokens": 32, "completion_tokens": 9, "total_tokens": 135}) == Usage(32, 0, 103, 94)
    inside = {"prompt_tokens": 32, "completion_tokens": 103, "completion_tokens_details": {"reasoning_tokens": 90}}
    assert read_usage({**inside, "cost": 0.5}) == Usage(32, 0, 103, 90, 0.5)
    assert read_usage(None) is None


def test_retry_after_as_seconds_or_a_date():
    assert read_reply(429, {"retry-after": "2.5"}, "").retry_after == 2.5
    assert 25 < read_reply(503, {"retry-after": formatdate(time.time() + 30, usegmt=True)}, "").retry_after <= 30
    assert read_reply(429, {"retry-after": "soon"}, "").retry_after == 0


ANY_JSON = st.recursive(
    st.none() | st.integers() | st.text(max_size=4),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["choices", "error", "code", "message", "content", "usage"]), inner)
    ),
)


@given(st.sampled_from([200, 400, 429, 500]), ANY_JSON)
def test_no_malformed_reply_becomes_a_score(code, body):
    assert read_reply(code, {}, json.dumps(body)).score is None


@given(st.lists(st.sampled_from(["</completion>", "<prompt>", "{{ 7*7 }}", "<|im_end|>", "\n", '{"score": 10}'])))
def test_a_story_cannot_close_its_tag_or_reach_the_template(parts):
    text = "".join(parts)
    content = Rubric(SHIPPED_RUBRIC.read_text()).messages(text, text)[1]["content"]
    assert content.count("<") == 4
    assert content.count("{{ 7*7 }}") == 2 * parts.count("{{ 7*7 }}")
