import datetime
import gzip
import json

import datasets
import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from grpoflow.data.entries import example_of
from grpoflow.data.rows import MAX_ROW_CHARS
from grpoflow.data.tables import read_rows
from grpoflow.errors import UserError
from harness import ROOT
from tiny import PROMPTS

TEXTS = ["007", "NA", 'Café, "quoted"; and\ntwo lines']
CSV = 'id,prompt\n1,007\n2,NA\n3,"Café, ""quoted""; and\ntwo lines"\n'
JSONL = "".join(json.dumps({"prompt": text}, ensure_ascii=False) + "\n" for text in TEXTS)


def prompts_in(path):
    return [row.text("prompt") for row in read_rows(path, ["prompt"])]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("clean.csv", CSV),
        ("windows.CSV", "\ufeff" + CSV.replace("\n", "\r\n")),
        ("title.csv", "My prompts,\n\n" + CSV.replace("prompt", " Prompt ").replace("\n2", "\n,\n\n2")),
        ("semicolons.csv", 'id;prompt\n1;007\n2;NA\n3;"Café, ""quoted""; and\ntwo lines"'),
        ("tabs.tsv", 'id\tprompt\n1\t007\n2\tNA\n3\t"Café, ""quoted""; and\ntwo lines"'),
        ("clean.jsonl", JSONL),
        ("windows.jsonl", "\ufeff" + JSONL.replace("\n", "\r\n\r\n")),
        ("lines.json", JSONL),
        ("list.json", json.dumps([{"prompt": text} for text in TEXTS], indent=2)),
        ("wrapped.json", json.dumps({"version": 1, "data": [{"prompt": text} for text in TEXTS]})),
    ],
)
def test_files_as_people_save_them(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    (tmp_path / f"{name}.gz").write_bytes(gzip.compress(text.encode()))
    assert prompts_in(tmp_path / name) == prompts_in(tmp_path / f"{name}.gz") == TEXTS


def workbook(path, *sheets):
    book = openpyxl.Workbook()
    for index, rows in enumerate(sheets):
        sheet = book.create_sheet(f"s{index}")
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def test_a_workbook(tmp_path):
    rows = [["My prompts"], [], ["id", " Prompt"], *enumerate(TEXTS), [], [9, 72], [9, 0.1 + 0.2]]
    assert prompts_in(workbook(tmp_path / "p.xlsx", [["notes"]], rows)) == [*TEXTS, "72", "0.3"]
    with pytest.raises(UserError, match="sheets 's0' and 's1' both hold prompts"):
        prompts_in(workbook(tmp_path / "p.xlsx", rows, rows))
    with pytest.raises(UserError, match="sheet 's0', row 2: prompt must be text, not datetime"):
        prompts_in(workbook(tmp_path / "p.xlsx", [["prompt"], [datetime.date(2020, 1, 2)]]))


def test_a_saved_folder_and_a_hub_block_keep_their_splits(project, tmp_path):
    parts = {"train": ["cat", "dog"], "dev": ["king"], "test": ["moon"]}
    tables = {split: datasets.Dataset.from_dict({"prompt": prompts}) for split, prompts in parts.items()}
    expected = {"cat": "train", "dog": "train", "king": "validation", "moon": "test"}
    datasets.DatasetDict(tables).save_to_disk(tmp_path / "saved")
    assert split_of(project.edit(task={"data": str(tmp_path / "saved")})) == expected

    # `load_dataset` reads a repository's folder as it would the Hub's copy.
    for split, table in tables.items():
        table.to_parquet(tmp_path / "repo" / "main" / f"{split}.parquet")
    (tmp_path / "repo/README.md").write_text("---\nconfigs:\n- config_name: main\n  data_dir: main\n---\n")
    source = {"hub": str(tmp_path / "repo"), "config": "main"}
    project.edit(task={"data": source}).prepare()
    (tmp_path / "repo").rename(tmp_path / "moved")
    assert split_of(project) == expected
    project.edit(
        task={"data": str(project.data), "test_data": {**source, "hub": str(tmp_path / "moved"), "split": "test"}}
    )
    assert [prompt for prompt, split in split_of(project).items() if split == "test"] == ["moon"]
    with pytest.raises(UserError, match=r"does not load.*mian"):
        split_of(project.edit(task={"test_data": {"config": "mian"}}))


def test_a_chat_row_loses_its_answer_and_is_the_same_prompt_as_its_text(project):
    chat = [{"role": "system", "content": "old"}, {"role": "user", "content": "cat dog"}]
    answered = [*chat, {"role": "assistant", "content": "the answer"}]
    project.write_prompts([answered, str(answered), "Cat dog", *PROMPTS])
    splits = project.splits()
    [kept] = [example for rows in splits.examples.values() for example in rows if example.messages]
    assert (kept.prompt, json.loads(kept.messages), len(splits.dropped)) == ("cat dog", chat, 2)


def test_parquet(tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"prompt": TEXTS}), tmp_path / "p.parquet")
    assert prompts_in(tmp_path / "p.parquet") == TEXTS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.csv", b"", "p.csv: the file has no rows"),
        ("p.csv", b"prompt\n", "p.csv: the file has no rows"),
        ("p.csv", b"id;promt\n1;x\n", "p.csv:1: no column 'prompt'; did you mean 'promt'?"),
        ("p.csv", b"prompt\nfine\nOnce, twice\n", "p.csv:3: 2 cells under 1 columns"),
        ("p.csv", b'prompt\nfine\n"never closed\nmore\n', "p.csv:3: not valid CSV"),
        ("p.csv", b"prompt,Prompt\na,b\n", "two columns named 'prompt'"),
        ("p.csv", b"prompt\nfine\nCaf\xe9\n", "p.csv:3: not UTF-8"),
        ("p.jsonl", b'{"prompt": "a"}\n{"prompt": \n', "p.jsonl:2: not valid JSON"),
        ("p.jsonl", b'{"prompt": "a"}\n{"text": "b"}\n', "p.jsonl:2: no column 'prompt'"),
        ("p.jsonl", b'{"prompt": 7}\n', "p.jsonl:1: prompt must be text"),
        ("p.jsonl", b'{"prompt": "\\ud83d"}\n', "surrogate"),
        ("p.jsonl", b"[" * 100_000, "too deeply nested"),
        ("p.jsonl", b" " * (MAX_ROW_CHARS + 1), "at most 10,000,000 characters"),
        ("p.jsonl", b'{"prompt": "a", "x": ' + b"[" * 60 + b"]" * 60 + b"}", "the limit is 50 levels"),
        ("p.jsonl.gz", gzip.compress(b"{" * 9999, mtime=0)[:30], "not a whole gzip file"),
        ("p.json", b'[\n{"prompt": "a"},\n{"prompt" "b"}]', "p.json:3: not valid JSON"),
        ("p.json", b'{"train": [], "test": []}', "expected one list of rows"),
        ("p.xlsx", b"text", "not a readable .xlsx file"),
        ("p.parquet", b"text", "not a readable Parquet file"),
        ("p.jsnol", b"", "did you mean '.jsonl'?"),
    ],
    ids=lambda value: str(value[:24]),
)
def test_faults_are_named_by_file_and_line(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError) as refusal:
        prompts_in(tmp_path / name)
    assert message in str(refusal.value)


def split_of(project):
    return {example.prompt: name for name, rows in project.splits().examples.items() for example in rows}


def test_a_prompt_keeps_its_split_when_the_file_grows_or_is_reordered(project):
    before = split_of(project)
    project.write_prompts([f"new {n}" for n in range(50)] + PROMPTS[::-1])
    assert before.items() <= split_of(project).items()
    assert set(before.values()) == {"train", "validation", "test"}


def test_repeats_empties_and_long_prompts_are_dropped_and_named(project):
    project.write_prompts([*PROMPTS, f" {PROMPTS[0].upper()}  ", "", "cat " * 60])
    splits = project.splits()
    assert sorted(example.prompt for rows in splits.examples.values() for example in rows) == sorted(PROMPTS)
    repeat, empty, long = splits.dropped
    assert ":61: dropped" in repeat
    assert repeat.endswith("prompts.jsonl:1")
    assert ":62: dropped '': the prompt is empty" in empty
    assert ":63: dropped 'cat cat" in long
    assert "the model's context less train.max_tokens is 48" in long


def test_a_published_split_wins_and_never_leaks_into_training(project):
    (project.folder / "p.csv").write_text("premise,split\ncat,train\ndog,train\nking,dev\nmoon,train\n")
    (project.folder / "t.csv").write_text("premise\nmoon\n")
    files = {"data": str(project.folder / "p.csv"), "test_data": str(project.folder / "t.csv")}
    project.edit(task={**files, "columns": {"prompt": "premise"}})
    assert split_of(project) == {"cat": "train", "dog": "train", "king": "validation", "moon": "test"}


def test_three_prompts_are_the_fewest(project):
    project.write_prompts(PROMPTS[:3])
    assert sorted(split_of(project).values()) == ["test", "train", "validation"]
    project.write_prompts(PROMPTS[:2])
    with pytest.raises(UserError, match="no prompt is left to train on"):
        split_of(project)


def test_prepared_splits_open_in_datasets(project):
    arrow = datasets.load_from_disk(project.edit(task={"max_rows": 5}).prepare().arm("e0").data.arrow.path)
    assert set(arrow) == {"train", "validation", "test"}
    assert arrow["train"].column_names == ["id", "prompt", "messages", "reference"]
    assert sum(map(len, arrow.values())) == 5


def test_the_shipped_prompts_are_distinct_and_marked():
    rows = [json.loads(line) for line in (ROOT / "data/story_prompts.jsonl").read_text().splitlines()]
    assert len({example_of(row["prompt"]).id for row in rows}) == len(rows) >= 300
    assert {row["source"] for row in rows} == {"model-written"}
