"""Usage: parquet_files.py write FOLDER | parquet_files.py compare PATH...

`write` saves Parquet files with pyarrow, pandas and datasets. `compare` checks that PATH.rows, which Rille wrote, has
the rows that pyarrow reads from PATH.
"""

import base64
import datetime
import decimal
import json
import math
import sys
import uuid
from pathlib import Path
from typing import Any

import numpy
import pyarrow as pa
import pyarrow.parquet as pq

CHATS = [
    {
        "messages": [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}],
        "tools": [{"type": "function", "function": {"name": "now", "parameters": {"type": "object"}}}],
    },
    {
        "messages": [
            {"role": "user", "content": "Add"},
            {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "add", "arguments": {"a": 1}}}]},
            {"role": "tool", "content": "1", "name": "add"},
            {
                "role": "assistant",
                "content": "",
                "tool_calls": [{"function": {"name": "say", "arguments": {"b": "x"}}}],
            },
            {"role": "tool", "content": "x", "name": "say"},
            {"role": "assistant", "content": "Done"},
        ],
        "tools": [
            {"type": "function", "function": {"name": "add", "parameters": {"type": "object", "required": ["a"]}}},
            {"type": "function", "function": {"name": "say", "parameters": {"type": "object"}, "description": "Says"}},
        ],
    },
]


def every_type() -> pa.Table:
    dec, nan, inf = decimal.Decimal, math.nan, math.inf
    columns = {
        "int64": [2**63 - 1, -(2**53) - 1, None],
        "uint64": pa.array([2**64 - 1, 0, 1], pa.uint64()),
        "int8": pa.array([-128, 127, 0], pa.int8()),
        "bool": [True, False, None],
        "f16": pa.array(numpy.array([0.1, 2, nan], "f2")),
        "f32": pa.array([0.1, nan, inf], pa.float32()),
        "f64": [-inf, 3.0, 5e-324],
        "floats": [[nan, 1e300, None], [], None],
        "decimal": pa.array([dec("1.50"), dec("-0.05"), None], pa.decimal128(5, 2)),
        "whole": pa.array([dec(72), dec(10**37 + 1), None], pa.decimal128(38, 0)),
        "time": pa.array([1700000000123456, 0, None], pa.timestamp("us")),
        "zoned": pa.array([1700000000123, -1, None], pa.timestamp("ms", "Asia/Tokyo")),
        "date": [datetime.date(2020, 1, 2), datetime.date(1, 1, 1), None],
        "clock": [datetime.time(1, 2, 3, 400), datetime.time(), None],
        "bytes": [b'\x89P\\x41"\0\n', "é\\x41".encode(), b""],
        "uuid": pa.array([bytes(range(16)), None, None], pa.uuid()),
        "text": ['NaN "\\\0\1\r\n\u2028', "", "\ufeff日本😀"],
        "large": pa.array(["a", None, "b"], pa.large_string()),
        "dictionary": pa.array(["a", "b", "a"]).dictionary_encode(),
        "map": pa.array([[("a", nan), ("b", 1.5)], [], None], pa.map_(pa.string(), pa.float64())),
        "by number": pa.array(
            [[(1, [{"a": b"\xff"}])], None, []], pa.map_(pa.int8(), pa.list_(pa.struct({"a": pa.binary()})))
        ),
        "struct": [{"a": 1, "A": 2, "a_1": 3, 'it\'s "x"': [[b"\xff"], None], "": 4}, {"a": None}, None],
        "one field": [[{"list": [1]}], [{"list": None}, None], []],
        "pair": pa.array([[1, 2], [3, 4], [5, 6]], pa.list_(pa.int8(), 2)),
        "json": pa.array(['{"a":\n[1.0, 123456789012345678901234567890]}', '"x"', None], pa.json_()),
        "nothing": pa.nulls(3),
    }
    for number, name in enumerate(["Text", "TEXT", "", "t", "x", "c1", "a.b", "'); DROP", '"', "$1", "@", "%s", "é"]):
        columns[name] = [number, 0, 1]
    return pa.table(columns)


def write(folder: Path) -> None:
    import datasets
    import pandas
    from PIL import Image

    good = folder / "good"
    good.mkdir()
    pq.write_table(every_type(), good / "types.parquet")
    pq.write_table(every_type(), good / "old lists.parquet", use_compliant_nested_type=False)
    pq.write_table(every_type().select(["time"]), good / "int96.parquet", use_deprecated_int96_timestamps=True)

    many = pa.table({"n": range(5000), "text": [f"row {n % 70}" for n in range(5000)]})
    for codec in ["none", "snappy", "gzip", "brotli", "lz4", "zstd"]:
        pq.write_table(many, good / f"{codec}.parquet", compression=codec, row_group_size=700)
    encodings = {"n": "DELTA_BINARY_PACKED", "text": "DELTA_BYTE_ARRAY"}
    pq.write_table(
        many, good / "delta.parquet", data_page_version="2.0", use_dictionary=False, column_encoding=encodings
    )
    pq.write_to_dataset(many[:6].append_column("lang", [["en", "a/b", "en", "en", "7", "é"]]), good / "text", ["lang"])
    pq.write_to_dataset(many[:3], good / "numbers", ["n"])

    frame = pandas.DataFrame({"a": [1, 2, 3], "x": [math.nan, 1, 2], "kind": pandas.Categorical(["u", "v", "u"])})
    frame.to_parquet(good / "pandas.parquet")
    frame.iloc[[2, 0, 1]].to_parquet(good / "pandas index.parquet")

    datasets.Dataset.from_list(CHATS).to_parquet(good / "chats.parquet")
    as_json = datasets.Features({name: datasets.List(datasets.Json()) for name in CHATS[0]})
    datasets.Dataset.from_list(CHATS, features=as_json).to_parquet(good / "chats as json.parquet")
    (folder / "chats.jsonl").write_text("".join(json.dumps(chat) + "\n" for chat in CHATS))
    pictures = datasets.Dataset.from_dict({"prompt": ["a", "b"], "image": [None, Image.new("RGB", (2, 2))]})
    pictures.cast_column("image", datasets.Image()).to_parquet(good / "pictures.parquet")

    pq.write_table(many[:0], folder / "empty.parquet")
    pq.write_table(pa.table({"n": pa.array([decimal.Decimal(1)], pa.decimal256(50, 2))}), folder / "wide.parquet")


def as_json(value: Any, kind: pa.DataType) -> Any:
    """A value of pyarrow's, in the form that docs/data-files.md gives for its type."""
    if value is None:
        return None
    if isinstance(kind, pa.JsonType):
        return json.loads(value)
    if pa.types.is_map(kind):
        return {str(key): as_json(item, kind.item_type) for key, item in value}
    if pa.types.is_struct(kind):
        return {field.name: as_json(value[field.name], field.type) for field in kind}
    if isinstance(value, list):
        return [as_json(item, kind.value_type) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else json.dumps(value)
    if isinstance(value, decimal.Decimal):
        return float(value) if kind.scale else int(value)
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return "data:application/octet-stream;base64," + base64.b64encode(value).decode()
    if isinstance(value, datetime.datetime | datetime.time):
        text = str(value.astimezone(datetime.UTC) if value.tzinfo else value).removesuffix("+00:00")
        return (text.rstrip("0") if "." in text else text) + ("+00:00" if value.tzinfo else "")
    return str(value) if isinstance(value, datetime.date | uuid.UUID) else value


def compare(path: str) -> None:
    table = pq.read_table(path)
    expected = [as_json(row, pa.struct(table.schema)) for row in table.to_pylist()]
    found = [json.loads(line) for line in Path(path + ".rows").read_bytes().splitlines()]
    for ours, theirs in zip(found, expected, strict=True):
        # As text, 1 differs from 1.0 and from true, and the order of keys counts.
        assert json.dumps(ours) == json.dumps(theirs), f"{path}:\n{ours}\n{theirs}"


if sys.argv[1] == "write":
    write(Path(sys.argv[2]))
else:
    for name in sys.argv[2:]:
        compare(name)
    print(len(sys.argv[2:]))
