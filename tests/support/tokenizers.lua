-- The small tokenizers that tests/oracles/tokenizer_fixtures.py writes, and edited copies of them.
local files = require("support.files")
local fs = require("rille.base.fs")
local json = require("rille.base.json")
local tokenizer = require("rille.formats.tokenizer")

local tokenizers = { WITH_FALLBACK = { "llama2", "phi3", "mistral", "gemma3", "metaspace" } }
tokenizers.NAMES =
  { "gpt2", "smollm2", "llama3", "qwen2", "options", "phi4", "qwen3_5", unpack(tokenizers.WITH_FALLBACK) }

local ROOT = "tests/fixtures/tokenizers/"

function tokenizers.load(name)
  return tokenizer.load(ROOT .. name)
end

-- What transformers gave: vocab_size, bos_id and eos_id, and `cases`, each with `given` and `expected`.
function tokenizers.expected(name)
  local lines = io.lines(ROOT .. name .. "/expected.jsonl")
  local facts = json.decode(lines())
  facts.cases = {}
  for line in lines do
    facts.cases[#facts.cases + 1] = json.decode(line)
  end
  return facts
end

-- A folder with a copy. An edit, by file name, is new text, false to leave the file out, or a function on its JSON.
function tokenizers.copy(name, edits)
  local folder = files.folder()
  for _, file in ipairs(fs.list(ROOT .. name)) do
    fs.append(folder .. "/" .. file, fs.read(ROOT .. name .. "/" .. file))
  end
  for file, edit in pairs(edits or {}) do
    local path = folder .. "/" .. file
    local text = edit
    if type(edit) == "function" then
      local value = json.read(path)
      edit(value)
      text = json.encode(value)
    end
    fs.remove(path)
    if text then
      fs.make_folder(path:match("(.*)/"))
      fs.append(path, text)
    end
  end
  return folder
end

-- A copy in which the value at `path`, such as "model.vocab.a" or "added_tokens.1.id", is replaced, then loaded.
function tokenizers.load_with(name, file, path, value)
  return tokenizer.load(tokenizers.copy(name, {
    [file] = function(object)
      for key in path:gmatch("([^.]+)%.") do
        object = object[tonumber(key) or key]
      end
      local last = path:match("[^.]+$")
      object[tonumber(last) or last] = value
    end,
  }))
end

return tokenizers
