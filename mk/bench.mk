# The benchmarks of docs/benchmarks.md.
.PHONY: bench bench-growth bench-staleness

# For example: make bench ARGS='--only step,top-p'
bench: ranks parquet
	@scripts/install-packages bench
	@"$$(scripts/python-env)" tests/bench/compare.py --rille $(BUILD)/rille $(ARGS)

bench-growth bench-staleness: bench-%: all
	@command -v python3 >/dev/null || scripts/install-packages python
	@python3 tests/bench/$*.py --rille $(BUILD)/rille $(ARGS)
