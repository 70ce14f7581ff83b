"""JSON extraction."""

import pytest

from grpoflow.verifiers import reveals
from grpoflow.verifiers.extraction import check, reference

SCHEMA = {"$defs": {"n": {"type": "string"}}, "properties": {"name": {"$ref": "#/$defs/n"}}, "required": ["name"]}
TASK = reference(SCHEMA, {"name": "Ada", "cats": 1})


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ('{"name": "Ada", "cats": 1}', "pass"),
        ('Here:\n```json\n{"cats": 1.0, "name": "Ada", "dogs": 0}\n```\nDone.', "pass"),
        ('```json {"name": "Ada", "cats": 1}```', "pass"),
        ('{"name": "Ada", "cats": true}', "wrong"),
        ('{"name": "Ada"}', "wrong"),
        ('{"name": 3, "cats": 1}', "schema"),
        ('{"name": "Ada", "cats": 2, "cats": 1}', "no_json"),
        ('{"name": "Ada", "cats": NaN}', "no_json"),
        ("[" * 100_000, "no_json"),
        ("", "no_json"),
    ],
    ids=lambda value: value[:40],
)
def test_json_must_parse_fit_and_match(text, reason):
    found = check(TASK, text)
    assert (found.reason, found.formatted) == (reason, reason in ("pass", "wrong"))


@pytest.mark.parametrize(
    ("schema", "expected", "cause"),
    [
        ({"type": "text"}, 1, "not valid"),
        ({"items": {"$ref": "other.json"}}, 1, "not inside it"),
        ("object", 1, "JSON object"),
        (None, None, "no expected values"),
    ],
)
def test_bad_tasks_are_refused(schema, expected, cause):
    with pytest.raises(ValueError, match=cause):
        reference(schema, expected)


def test_a_prompt_reveals_the_values_but_not_their_shape():
    assert reveals(TASK, 'Use {braces}. Reply {"name": "Ada", "cats": 1} only.')
    assert not reveals(TASK, 'Reply like {"name": "...", "cats": 0}.')
