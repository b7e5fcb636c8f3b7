-- Runs recipes with users' Python files, and looks at the processes that they leave.
local async = require("rille.base.async")
local files = require("support.files")
local fs = require("rille.base.fs")
local rille = require("rille")
local tables = require("rille.base.tables")

local python = {}

-- `note(name, value)` appends a line of JSON to a file beside the user's, and `first(name)` is true once in a run.
local HELPERS = [[
import asyncio, json, os, signal, subprocess, sys, time
HERE = os.path.dirname(__file__)
def note(name, value=None):
    with open(f"{HERE}/{name}", "a") as file:
        file.write(json.dumps(value) + "\n")
def first(name):
    try:
        os.mkdir(f"{HERE}/{name}")
    except FileExistsError:
        return False
    return True
def letters(text):
    return sum(c.islower() for c in text) / max(1, len(text))
]]

-- The path of a new file, which starts by importing those.
function python.file(source, name)
  local path = files.write(name or "mine.py", "from helpers import *\n" .. source)
  fs.write(path:gsub("[^/]*$", "helpers.py", 1), HELPERS)
  return path
end

-- The values that the file has noted under that name.
function python.notes(path, name)
  local values, noted = {}, path:gsub("[^/]*$", name, 1)
  for line in (fs.kind(noted) and fs.read(noted) or ""):gmatch("[^\n]*\n") do
    table.insert(values, rille.json.decode(line))
  end
  return values
end

-- Waits until `is_true()`, and fails if that takes a minute.
function python.eventually(is_true)
  for _ = 1, 3000 do
    if is_true() then
      return
    end
    async.sleep(0.02)
  end
  error("it did not happen", 2)
end

function python.is_running(id)
  local file = io.open(("/proc/%d/stat"):format(id))
  local status = file and file:read("*a")
  return file ~= nil and file:close() and status ~= nil and not status:find("%) Z")
end

local function jsonl(rows)
  local lines = {}
  for i, row in ipairs(rows) do
    lines[i] = rille.json.encode(row) .. "\n"
  end
  return files.write("rows.jsonl", table.concat(lines))
end

-- A job in this process, on the tiny Llama with a template that writes tools. `data` is a path, or a list of rows.
function python.job(data, flags)
  local arguments = { [0] = "grpo", "--group-size=2", "--max-new-tokens=500", unpack(flags) }
  tables.extend(arguments, { "--data", type(data) == "table" and jsonl(data) or data, "--out", files.folder() })
  if not tables.contains(flags, "--model") then
    tables.extend(
      arguments,
      { "--model=tests/fixtures/models/llama", "--chat-template=tests/fixtures/trl/template.jinja" }
    )
  end
  return rille.rl.load(rille.run.options(arguments, "", rille.rl.OPTIONS), { trains = false })
end

-- Makes the model say what `reply(key, member, turn)` gives: ids, or a text without its end token.
function python.script(job, reply)
  function job.engine._driver.submit(_, sequence)
    local turn, prompt = 0, job.tokenizer:decode(sequence.request.prompt)
    for _ in prompt:gmatch("<|im_start|>assistant") do
      turn = turn + 1
    end
    local ids = reply(sequence.request.key, sequence.member, turn)
    for _, id in ipairs(type(ids) == "table" and ids or job.tokenizer:_encode_part(ids .. "<|im_end|>")) do
      if not sequence.finish then
        sequence:append(id, 0, 0, 0)
      end
    end
    sequence.finish = sequence.finish or "length"
  end
end

-- The scored groups of all its rows.
function python.roll_out(job)
  return job:roll_out(job.prompts:range(1, job.prompts:count()), {})
end

function python.stop()
  require("rille.train.python.worker").get():stop()
end

return python
