--- Formats that Rille does not read, known by their first bytes, and how to make data of each.
local json = require("rille.base.json")
local utf8 = require("rille.base.utf8")

local foreign = {}

--- The first pattern that matches gives the format.
local SIGNATURES = {
  { "^PAR1[^%w%s,;|_]", "parquet" },
  { "^ARROW1%z", "feather" },
  { "^\xFF\xFF\xFF\xFF", "arrow" },
  { "^\x80\2\x8A\nl\xFC\x9CF", "old_torch" },
  { "^PK\3\4" .. ("."):rep(26) .. "[^/%z]*/data%.pkl", "torch" },
  { "^\x80[\2-\5]", "pickle" },
  { "^%([ld]p%d+\n", "pickle" },
  { "^[%]}]q%z", "pickle" },
  { "^ccopy_reg\n", "pickle" },
  { "^GGUF[%z\1-\8]", "gguf" },
  { '^....%z%z%z%z{"', "safetensors" },
  { "^\x1F\x8B", "gzip" },
  { "^%(\xB5/\xFD", "zstd" },
  { "^BZh%d1AY", "bzip2" },
  { "^\xFD7zXZ", "xz" },
  { "^PK\3\4", "zip" },
  { "^\xD0\xCF\x11\xE0", "xls" },
  { "^SQLite format 3%z", "sqlite" },
  { "^version https://git%-lfs", "lfs" },
  { "^%s*<!%a+ [Hh][Tt][Mm][Ll]", "html" },
}

local TO_LINES = '.to_json($LINES, orient="records", lines=True, double_precision=15)'
local NOT_DATA = ", not data; a data set is JSON Lines, JSON, CSV or TSV"

local AS_DATA = {
  parquet = "a Parquet file; convert it in Python: import pandas; pandas.read_parquet($FILE)" .. TO_LINES,
  feather = "an Arrow file; convert it in Python: import pandas; pandas.read_feather($FILE)" .. TO_LINES,
  arrow = "an Arrow file; convert it in Python: import datasets; datasets.Dataset.from_file($FILE)" .. TO_LINES,
  pickle = "a pickle, which runs code as it loads; if you trust it, convert it in Python: "
    .. "import pandas; pandas.DataFrame(pandas.read_pickle($FILE))"
    .. TO_LINES,
  torch = "a pickle from torch.save; if it holds rows, convert it in Python: "
    .. "import pandas, torch; pandas.DataFrame(torch.load($FILE))"
    .. TO_LINES,
  old_torch = "a pickle from torch.save, which runs code as it loads; if it holds rows and you trust it, convert it "
    .. "in Python: import pandas, torch; pandas.DataFrame(torch.load($FILE, weights_only=False))"
    .. TO_LINES,
  gguf = "a GGUF model" .. NOT_DATA,
  safetensors = "a safetensors file of weights" .. NOT_DATA,
  gzip = "compressed with gzip; unpack it with gunzip",
  zstd = "compressed with Zstandard; unpack it with unzstd",
  bzip2 = "compressed with bzip2; unpack it with bunzip2",
  xz = "compressed with xz; unpack it with unxz",
  zip = "an Excel workbook (xlsx) or another zip archive; save the sheet as CSV UTF-8, or unzip the archive",
  xls = "an Excel workbook (xls); save the sheet as CSV UTF-8",
  sqlite = "an SQLite database; export a table with sqlite3 -header -csv",
  lfs = "a Git LFS pointer; fetch the data itself with git lfs pull",
  html = "a web page; download the raw file instead",
}

--- The format of a file that starts with `head`, if it is one of these.
---@param head string
---@return string?
function foreign.format(head)
  for _, signature in ipairs(SIGNATURES) do
    if head:match(signature[1]) then
      return signature[2]
    end
  end
end

--- Replaces each $NAME with its path, as a string in Python.
---@param advice string
---@param paths table<string, string>
---@return string
function foreign.with_paths(advice, paths)
  return (advice:gsub("%$(%u+)", function(name)
    return json.encode(utf8.repair(paths[name]))
  end))
end

--- What a file that was given as data is, and what to do with it.
---@param format string
---@param path string
---@return string
function foreign.as_data(format, path)
  return foreign.with_paths(AS_DATA[format], { FILE = path, LINES = path .. ".jsonl" })
end

return foreign
