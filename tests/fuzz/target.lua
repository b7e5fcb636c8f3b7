-- What the files in targets/ share.
local errors = require("rille.base.errors")
local files = require("support.files")
local fs = require("rille.base.fs")

local target = { folder = files.folder() }

-- The result of the call, or nil if Rille refuses it with a message of its own. Any other error is a finding.
function target.try(fn, ...)
  local ok, result = xpcall(fn, errors.trace, ...)
  if not ok and errors.status(result) ~= 1 then
    error(errors.describe(result), 0)
  end
  return ok and result or nil
end

-- The path of a file in `target.folder` that now holds this text.
function target.file(name, text)
  local path = target.folder .. "/" .. name
  os.remove(path)
  fs.append(path, text)
  return path
end

-- A mutator that puts another part of the input, or one of `others`, in the place of a part. A part is a match of
-- any of `patterns`, each of which captures where it starts and ends.
function target.swapping(patterns, others)
  return function(input, seed)
    math.randomseed(seed)
    local parts = {}
    for _, pattern in ipairs(patterns) do
      for first, after in input:gmatch(pattern) do
        parts[#parts + 1] = { first = first, after = after }
      end
    end
    if #parts > 0 then
      local old, other = parts[math.random(#parts)], parts[math.random(#parts)]
      local new = math.random(3) == 1 and input:sub(other.first, other.after - 1) or others[math.random(#others)]
      return input:sub(1, old.first - 1) .. new .. input:sub(old.after)
    end
  end
end

-- Changes of bytes seldom leave JSON valid, and so seldom give a value another type.
target.mutate_json = target.swapping(
  { "()%b{}()", "()%b[]()", ": *()%b{}()", ": *()%b[]()", '()"[^"]*"()', "[:,[] *()[%w.-]+()" },
  -- stylua: ignore
  {
    "null",
    "true",
    "false",
    "0",
    "1",
    "-1",
    "0.5",
    "1e308",
    "65536",
    "2147483648",
    "9007199254740992",
    "18446744073709551616",
    '""',
    '"a"',
    '"%s"',
    '"\\u0000"',
    "[]",
    "[[]]",
    "[0]",
    "[null]",
    '["a"]',
    "{}",
    '{"a":{}}',
  }
)

return target
