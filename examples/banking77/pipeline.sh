#!/bin/sh
# Usage: examples/banking77/pipeline.sh DATA OUT [FLAG...]
# SFT, pairs from the labels, a reward model, GRPO against it, and DPO on the same pairs; then each model's true test
# accuracy. DATA is the folder with Banking77's train.csv and test.csv. Any flags, such as --seed 2, go to every stage
# that trains. It takes about twenty minutes on one core.
set -eu

here=$(dirname "$0")
data=${1:?give the folder with train.csv and test.csv}
out=${2:?give a folder to write into}
shift 2
config=$here/ten.lua

mkdir -p "$out"
rille run "$here/write_data.lua" "$data" "$out"

# Short, so that it leaves something to learn.
rille run sft --config "$config" --data "$out/train.jsonl" --steps 15 --lr 1e-4 --out "$out/sft" "$@"
sft=$out/sft/final

rille run rollout --config "$config" --model "$sft" --quantize int8 --data "$out/train.jsonl" --reward exact \
    --batch-size 128 --group-size 3 --out "$out/rollout"
rille run "$here/write_pairs.lua" "$out/train.jsonl" "$out/rollout/samples.jsonl" "$out/pairs.jsonl"

rille run reward_model --config "$config" --model "$sft" --data "$out/pairs.jsonl" \
    --steps 80 --lr 1e-4 --lr-schedule linear --out "$out/judge" "$@"

# It sees no label, only the judge's scores.
rille run grpo --config "$config" --model "$sft" --data "$out/messages.jsonl" --reward "model:$out/judge/final" \
    --batch-size 8 --steps 40 --lr 1e-5 --beta 0.05 --lr-schedule linear --out "$out/grpo" "$@"

rille run dpo --config "$config" --model "$sft" --data "$out/pairs.jsonl" \
    --steps 30 --lr 5e-6 --beta 0.5 --lr-schedule linear --out "$out/dpo" "$@"

rille eval "$out/sft" "$out/grpo" "$out/dpo" --config "$config" --data "$out/test.jsonl" --reward exact
