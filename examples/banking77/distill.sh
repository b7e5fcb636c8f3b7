#!/bin/sh
# Usage: examples/banking77/distill.sh DATA OUT [FLAG...]
# Tunes SmolLM2-360M on the labels, and distils it into SmolLM2-135M on the messages alone; then each model's test
# accuracy. The arguments are those of pipeline.sh.
set -eu

here=$(dirname "$0")
data=${1:?give the folder with train.csv and test.csv}
out=${2:?give a folder to write into}
shift 2
config=$here/ten.lua

mkdir -p "$out"
rille run "$here/write_data.lua" "$data" "$out"

rille run sft --config "$config" --model HuggingFaceTB/SmolLM2-360M-Instruct --data "$out/train.jsonl" \
    --steps 80 --lr 1e-4 --lr-schedule linear --out "$out/teacher" "$@"

rille run distill --config "$config" --teacher "$out/teacher/final" --teacher-quantize int8 \
    --data "$out/messages.jsonl" --steps 40 --lr 1e-4 --lr-schedule linear --out "$out/student" "$@"

rille eval HuggingFaceTB/SmolLM2-135M-Instruct "$out/student" "$out/teacher" --config "$config" \
    --data "$out/test.jsonl" --reward exact
