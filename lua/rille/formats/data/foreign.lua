--- The formats that are not text, known by their first bytes, and how to make data of each.
local json = require("rille.base.json")
local utf8 = require("rille.base.utf8")

local foreign = {}

local TO_LINES = '.to_json($LINES, orient="records", lines=True, double_precision=15)'
local NOT_DATA = ", not data; a data set is Parquet, JSON Lines, JSON, CSV or TSV"

--- A name, a pattern and the advice. The first whose pattern matches gives the format.
-- stylua: ignore
local FORMATS = {
  { "parquet", "^PAR1[^%w%s,;|_]", "a Parquet file inside a compressed one; unpack it" },
  { "arrow", "^\xFF\xFF\xFF\xFF",
    "an Arrow file; convert it in Python: import datasets; datasets.Dataset.from_file($FILE)" .. TO_LINES },
  { "pickle", "^\x80[\2-\5]", "a pickle, which runs code as it loads; if you trust it, convert it in Python: "
    .. "import pandas; pandas.DataFrame(pandas.read_pickle($FILE))" .. TO_LINES },
  { "pickle", "^PK\3\4" .. ("."):rep(26) .. "[^/%z]*/data%.pkl", "a pickle from torch.save" .. NOT_DATA },
  { "gguf", "^GGUF[%z\1-\8]", "a GGUF model" .. NOT_DATA },
  { "gzip", "^\x1F\x8B", "compressed with gzip twice; unpack it with gunzip" },
  { "zstd", "^%(\xB5/\xFD", "compressed with Zstandard; unpack it with unzstd" },
  { "zip", "^PK\3\4", "an Excel workbook or another zip archive; save the sheet as CSV UTF-8, or unzip the archive" },
  { "xls", "^\xD0\xCF\x11\xE0", "an Excel workbook (xls); save the sheet as CSV UTF-8" },
  { "lfs", "^version https://git%-lfs", "a Git LFS pointer; fetch the data itself with git lfs pull" },
  { "html", "^%s*<!%a+ [Hh][Tt][Mm][Ll]", "a web page; download the raw file instead" },
}

--- If a file that starts with `head` is in one of these formats: its name, and what to tell whoever gave it as data.
---@param head string
---@param path string
---@return string? format
---@return string? advice
function foreign.recognise(head, path)
  for _, format in ipairs(FORMATS) do
    local name, pattern, advice = unpack(format)
    if head:match(pattern) then
      path = utf8.repair(path)
      return name, (advice:gsub("%$(%u+)", { FILE = json.encode(path), LINES = json.encode(path .. ".jsonl") }))
    end
  end
end

return foreign
