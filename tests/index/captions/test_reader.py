import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.archives import write_image
from tileseek.captions.reader import read_captions, read_records
from tileseek.errors import CaptionError
from tileseek.ingest.captions import deduplicate_captions
from tileseek_train.datasets.pairs import CaptionDataset

PORT, PIER, CAFE = "a port, with ships", 'two piers; one "crane"', "a café by a river"
PAIRS = [("a.jpg", PORT), ("a.jpg", PIER), ("b.jpg", CAFE)]
BY_IMAGE = {"a.jpg": [PORT, PIER], "b.jpg": [CAFE]}


def format_csv(rows, delimiter=","):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(rows)
    return text.getvalue()


def write_file(directory, name, content):
    text = content if isinstance(content, str | bytes) else json.dumps(content, indent=1)
    (directory / name).write_bytes(text.encode() if isinstance(text, str) else text)
    return directory / name


def read_pairs(path):
    return [(caption.image, caption.text) for caption in read_records(path)]


LAYOUTS = {
    "karpathy.json": {
        "dataset": "ucm",
        "images": [
            {"filename": name, "imgid": 0, "sentences": [{"raw": text, "tokens": ["x"]} for text in texts]}
            for name, texts in BY_IMAGE.items()
        ],
    },
    "nwpu.json": {
        "harbor": [{"filename": "a.jpg", "raw": PORT, "raw_1": PIER, "sentids": [0, 1]}],
        "river": [{"filename": "b.jpg", "raw": CAFE}],
    },
    "coco.json": {
        "images": [{"id": 7, "file_name": "a.jpg"}, {"id": 8, "file_name": "b.jpg"}],
        "annotations": [{"image_id": 7 + (name == "b.jpg"), "caption": text} for name, text in PAIRS],
    },
    "per_image.json": [{"image": name, "caption": texts} for name, texts in BY_IMAGE.items()],
    "per_caption.json": [{"caption": text, "image": name, "image_id": 0} for name, text in PAIRS],
    "by_name.json": BY_IMAGE,
    "lines.jsonl": "\n\n".join(json.dumps({"file_name": name, "text": text}) for name, text in PAIRS),
    "no_extension": [{"image": name, "caption": text} for name, text in PAIRS],
    "open_clip.csv": format_csv([("filepath", "title"), *PAIRS], "\t"),
    "excel.CSV": "\ufeffCaptions, 2024\r\n;\r\n"
    + format_csv([(" Image Name", "CAPTION", ""), *PAIRS, ("", "")], ";"),
    "swapped.tsv": format_csv([("id", "text", "image"), *((1, text, name) for name, text in PAIRS)], "\t"),
    "wide.csv": format_csv([("image", "caption 1", "caption 2"), ("a.jpg", PORT, PIER), ("b.jpg", CAFE)]),
    "twice.csv": format_csv([("image", "caption", "caption"), ("a.jpg", PORT, PIER), ("b.jpg", CAFE)]),
    "joined.csv": format_csv([("image", "caption"), *PAIRS[:2], ("image", "caption"), PAIRS[2]]),
    "headless.csv": format_csv(PAIRS),
    "table.txt": format_csv([("image", "caption"), *PAIRS]),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_gives_the_same_pairs(name, tmp_path):
    path = write_file(tmp_path, name, LAYOUTS[name])
    assert read_pairs(path) == PAIRS
    assert read_captions(path) == [PORT, PIER, CAFE]


def test_precomp_maps_each_name_to_one_or_several_captions(tmp_path):
    write_file(tmp_path, "train_caps.txt", "one\ntwo\n\nfour\n\n")
    write_file(tmp_path, "train_filename.txt", "a.jpg\nb.jpg\n")
    write_file(tmp_path, "test_caps.txt", "five\r\nsix")
    write_file(tmp_path, "test_filename.txt", "c.jpg\r\nd.jpg")
    training_pairs = [("a.jpg", "one"), ("a.jpg", "two"), ("b.jpg", ""), ("b.jpg", "four")]
    assert (
        read_pairs(tmp_path / "train_caps.txt")
        == read_pairs(tmp_path / "train_filename.txt")
        == training_pairs
    )
    assert read_pairs(tmp_path) == [("c.jpg", "five"), ("d.jpg", "six"), *training_pairs]
    assert read_captions(tmp_path, "test") == ["five", "six"]

    write_file(tmp_path, "test_caps.txt", "five\nsix\nseven")
    with pytest.raises(CaptionError, match=r"3 captions and test_filename\.txt has 2 names"):
        read_captions(tmp_path)


def test_plain_text_has_one_caption_per_line(tmp_path):
    path = write_file(
        tmp_path,
        "scenes.txt",
        f"\ufeff{PORT}\r\n\r\n  {PIER}\r\ntext\r\n{CAFE.replace(' ', chr(160))}\r\n{PORT}",
    )
    assert read_captions(path) == [PORT, PIER, "text", CAFE, PORT]


def test_unpaired_surrogate_is_replaced_before_storage(tmp_path):
    write_image(tmp_path / "a.png", 0)
    record = {"image": "a.png", "caption": "ships \ud83d", "split": "test"}
    path = write_file(tmp_path, "truncated.json", [record])
    assert deduplicate_captions(read_captions(path)) == ["ships \ufffd"]
    (example,) = CaptionDataset(path, tmp_path).get_split("test")
    assert list(example.captions) == ["ships \ufffd"]


def test_split_aliases_are_recognized(tmp_path):
    rows = [("caption", "split"), ("a", "TRAIN"), ("b", "restval"), ("c", "Validation"), (" ", "val")]
    path = write_file(tmp_path, "splits.csv", format_csv(rows))
    assert (read_captions(path, "train"), read_captions(path, "dev")) == (["a", "b"], ["c"])
    with pytest.raises(CaptionError, match=r"no test split \(its splits: train, val\)"):
        read_captions(path, "test")
    with pytest.raises(CaptionError, match="'best' is not a split"):
        read_captions(path, "best")
    assert read_captions(
        write_file(tmp_path, "g.json", {"train": [{"text": "a"}], "test": [{"text": "b"}]}), "test"
    ) == ["b"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", " \n", "has no captions"),
        ("a.csv", "image,caption\n", "has no captions"),
        ("a.json", {"images": []}, "has no captions"),
        ("a.csv", "image,split\na.jpg,train\n", "no header with a caption column"),
        ("a.csv", "image,caption\na.jpg,ships\nb.jpg,a port, with ships\n", "line 3 has 3 cells"),
        ("a.csv", 'image,caption\na.jpg,"ships\nb.jpg,piers\n', "line 2: unexpected end"),
        ("a.csv", "image,image,caption\na.jpg,b.jpg,ships\n", "two columns named 'image'"),
        ("a.csv", "image,caption,split\na.jpg,ships,tset\n", "line 2: 'tset' is not a split"),
        ("a.jsonl", '{"caption": "a"}\n{"caption": }', "not valid JSON.*line 2"),
        ("a.json", [{"caption": "a"}, {"caption": 5}], "record 2: a caption must be text"),
        ("a.json", [{"words": "a"}], r"no caption among its keys \(words\)"),
        ("a.txt", CAFE.encode("cp1252"), "save it as UTF-8"),
        ("a.txt", "ships".encode("utf-16-le"), "save it as UTF-8"),
    ],
)
def test_malformed_file_raises_a_specific_error(name, content, message, tmp_path):
    with pytest.raises(CaptionError, match=message):
        read_captions(write_file(tmp_path, name, content))


def test_missing_or_oversized_file_is_rejected(tmp_path):
    with pytest.raises(CaptionError, match="No such file"):
        read_captions(tmp_path / "a.txt")
    with pytest.raises(CaptionError, match="is a directory"):
        read_captions(tmp_path)
    with (tmp_path / "a.txt").open("wb") as file:
        file.truncate(500_000_001)
    with pytest.raises(CaptionError, match="limit of 500 MB"):
        read_captions(tmp_path / "a.txt")


_SENTENCES = st.text("ab ,;|\t\"'\né{", min_size=1).map(str.strip).filter(bool)


@given(st.lists(_SENTENCES, min_size=1), st.sampled_from(",;\t|"))
def test_csv_writer_output_round_trips(tmp_path_factory, texts, delimiter):
    pairs = [(f"{index}.png", text) for index, text in enumerate(texts)]
    path = write_file(
        tmp_path_factory.getbasetemp(), "written.csv", format_csv([("image", "caption"), *pairs], delimiter)
    )
    assert read_pairs(path) == pairs
