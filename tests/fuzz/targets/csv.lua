-- An input is a data file. Its length picks the extension, which counts where the text leaves a doubt.
-- It is read in each way below.
local data = require("rille.formats.data")
local json = require("rille.base.json")
local target = require("fuzz.target")

local NAMES = { "rows.csv", "rows.tsv", "rows.txt" }
local OPTIONS = { {}, { columns = { "text", "label" } }, { encoding = "UTF-16" }, { encoding = "windows-1252" } }

local function run(input)
  local path = target.file(NAMES[#input % #NAMES + 1], input)
  for _, options in ipairs(OPTIONS) do
    local rows = target.try(data.load, path, options)
    -- Loading has checked every row, so here even a clear message is a finding. Encoding checks the UTF-8.
    for i = 1, rows and rows:count() or 0 do
      json.encode({ rows:get(i), rows:place(i) })
    end
  end
end

return { run = run }
