# Runs the examples of README.md and docs/, and checks what they refer to. tests/docs/examples_spec.lua has the rules.
.PHONY: test-docs

test-docs: ranks
	@scripts/install-packages test
	+@$(call side_by_side,$(BUILD)/rille test,$(call specs_in,tests/docs))
