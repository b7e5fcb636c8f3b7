# The annotations in lua/rille become the pages of help() in every build, and docs/api/ by `make api`.
.PHONY: api

# The command itself runs the generator. A cross build cannot, so it has help only if this names a native build's.
NATIVE_RILLE ?= $(if $(filter $(PROCESSOR),$(shell uname -m)),$(BUILD)/rille)

binaries: $(if $(NATIVE_RILLE),$(BUILD)/share/help.json)

$(BUILD)/share/help.json: $(NATIVE_RILLE) $(wildcard scripts/api/*.lua)
	@mkdir -p $(@D)
	@$(NATIVE_RILLE) run scripts/api/main.lua help $@

api: all
	$(BUILD)/rille run scripts/api/main.lua reference docs/api
