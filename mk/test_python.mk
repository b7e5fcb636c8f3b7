# The specs that run a user's Python, or another library's client, against Rille.
.PHONY: test-python

# The slow ones need PyTorch too, from the packages of tests/oracles.
test-python: all
	@scripts/install-packages test
	$(if $(SLOW),@scripts/python-env >/dev/null)
	+@RILLE_PYTHON="$$(scripts/python-env python)" && export RILLE_PYTHON && \
		$(call side_by_side,$(BUILD)/rille test,$(call specs_in,tests/python))
