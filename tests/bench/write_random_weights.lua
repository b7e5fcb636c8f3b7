-- Usage: rille run write_random_weights.lua FOLDER
-- Writes model.safetensors for the folder's config.json.
local rille = require("rille")

rille.models.new(rille.json.read(arg[1] .. "/config.json")):save(arg[1])
