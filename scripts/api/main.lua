-- Usage: rille run scripts/api/main.lua help FILE | reference FOLDER
-- Reads the annotations of the Lua that is compiled into that `rille`, and writes the index that help() looks pages up
-- in, or the API reference.
package.path = "scripts/?.lua;" .. package.path
local fs = require("rille.base.fs")
local json = require("rille.base.json")

local product, path = ...
if product == "help" then
  fs.write(path, json.encode(require("api.help_index").make()))
elseif product == "reference" then
  local files = require("api.reference").files()
  fs.remove(path)
  fs.make_folder(path)
  for name, text in pairs(files) do
    fs.write(path .. "/" .. name, text)
  end
else
  error("usage: rille run scripts/api/main.lua help FILE | reference FOLDER", 0)
end
