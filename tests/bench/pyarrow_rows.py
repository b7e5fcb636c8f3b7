"""Usage: pyarrow_rows.py FILE [ROWS]. Writes so many conversational rows as Parquet, or else reads the file's rows."""

import random
import sys

import pyarrow as pa
import pyarrow.parquet as pq
from process import answer, seconds_of

if sys.argv[2:]:
    draw, words = random.Random(0), [f"w{number}" for number in range(5000)]
    rows = [
        {"prompt": [{"role": "user", "content": " ".join(draw.choices(words, k=20))}], "answer": number}
        for number in range(int(sys.argv[2]))
    ]
    pq.write_table(pa.Table.from_pylist(rows), sys.argv[1])
else:
    answer({"seconds": seconds_of(lambda: pq.read_table(sys.argv[1]).to_pylist())})
