"""Has TensorBoard write tests/fixtures/events.tfevents, and checks that it reads a run of Rille's that was resumed."""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter
from tensorboard.util.tensor_util import make_ndarray

ROOT = Path(__file__).resolve().parents[2]
TIME, STEP = 1800000000.25, 300


def write_fixture() -> None:
    scalars = {"eval/reward": 0.1, "train/grad_norm": -2.5e-7, "time/step": 3}
    summary = Summary(value=[Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()])
    contents = [
        {"file_version": "brain.Event:2"},
        {"session_log": SessionLog(status=SessionLog.START)},
        {"summary": summary},
    ]
    with (ROOT / "tests/fixtures/events.tfevents").open("wb") as file:
        for content in contents:
            RecordWriter(file).write(Event(wall_time=TIME, step=STEP, **content).SerializeToString())


def check_resumed_run(out: Path) -> None:
    """The second process does two steps again, at another rate, so what the first logged for them must go."""
    command = [ROOT / "build/rille", "run", "ppo_control", "--out", out, "--save-every=2", "--eval-every=1"]
    subprocess.run([*command, "--steps=4"], check=True, capture_output=True)
    shutil.rmtree(out / "checkpoints/step-4")
    subprocess.run([*command, "--steps=5", "--resume", "--lr=1e-4"], check=True, capture_output=True)
    lines = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    events = EventAccumulator(str(out)).Reload()
    for tag in events.Tags()["tensors"]:
        name = tag.removeprefix("train/").replace("/", "_")
        expected = [(line["step"], line[name]) for line in lines if line.get(name) is not None]
        read = [(event.step, make_ndarray(event.tensor_proto).item()) for event in events.Tensors(tag)]
        if len(read) != len(expected) or any(
            a[0] != b[0] or abs(a[1] - b[1]) > 1e-6 * abs(b[1]) for a, b in zip(read, expected, strict=True)
        ):
            sys.exit(f"{tag}: TensorBoard reads {read}, not {expected}")
    print(f"TensorBoard reads {len(events.Tags()['tensors'])} metrics as metrics.jsonl has them")


if __name__ == "__main__":
    write_fixture()
    with tempfile.TemporaryDirectory() as folder:
        check_resumed_run(Path(folder))
