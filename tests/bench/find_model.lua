-- Usage: rille run find_model.lua MODEL
-- Prints a model's folder, after loading it once, which fetches it and brings it into the page cache.
local rille = require("rille")

rille.models.load(arg[1])
rille.tokenizer.load(arg[1])
print(rille.hub.folder(arg[1], { "config.json" }))
