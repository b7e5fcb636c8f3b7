# `make api` writes the API reference, docs/api.md and docs/api/, from the annotations in lua/rille.
.PHONY: api

api: all
	$(BUILD)/rille -e 'require("rille.tools.help.reference").write("docs")'
