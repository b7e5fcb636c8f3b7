-- What README.md and docs/ refer to must exist: links and their anchors, paths, make targets and flags.
local async = require("rille.base.async")
local command = require("support.command")
local fs = require("rille.base.fs")
local pages = require("docs.pages")
local tables = require("rille.base.tables")

local function set_of(text, pattern)
  local set = {}
  for word in text:gmatch(pattern) do
    set[word] = true
  end
  return set
end

local FLAG = "%f[%w-]%-%-%a[%w-]*"
local SOURCE_FOLDERS = set_of(".ci docs examples host kernels lua mk recipes scripts tests types", "%S+")
local LAYERS = set_of(table.concat(fs.list("lua/rille"), " "), "%S+")
-- On these pages a lone flag is one recipe's. On the others it is any recipe's, or that of a program which the
-- page names or is named after.
local RECIPE_OF_PAGE = {
  ["docs/control.md"] = "ppo_control",
  ["docs/images.md"] = "flow_grpo",
}
local FLAGS_OF_OTHERS = set_of("--help --mpi", "%S+")

local flags_of, any_recipe = {}, {}
for _, file in ipairs(fs.list("recipes")) do
  local recipe = file:match("^(.*)%.lua$")
  flags_of[recipe] = set_of(command.run({ "run", recipe, "--help" }).stdout .. "\n  --help", "\n  (%-%-[%w-]+)")
  for flag in pairs(flags_of[recipe]) do
    any_recipe[flag] = true
  end
end

local flags_of_command = {}
for _, name in ipairs({ "eval", "chat", "serve", "export" }) do
  flags_of_command[name] = set_of(command.run({ name, "--help" }).stdout, FLAG)
end

-- Asked for a file that needs no work, make prints its rules and runs none.
local targets = set_of(async.exec({ "make", "-pq", "Makefile" }, { env = { MAKEFLAGS = false } }).stdout, "\n([%w-]+):")

-- What the page sets as code: its spans, and the commands of its shell blocks with their comments apart.
local function code_of(page)
  local pieces = {}
  for span in page.prose:gmatch("`([^`]+)`") do
    pieces[#pieces + 1] = span:gsub("%s+", " ")
  end
  for _, block in ipairs(page.blocks) do
    for _, line in ipairs(block.language == "sh" and pages.commands(block) or {}) do
      pieces[#pieces + 1] = line:gsub("%s#.*", "")
    end
  end
  return pieces
end

-- As GitHub makes them from headings.
local function anchors_of(page)
  local anchors = {}
  for heading in ("\n" .. page.prose):gmatch("\n#+ ([^\n]*)") do
    anchors[heading:lower():gsub("[^%w _\128-\255-]", ""):gsub(" ", "-")] = true
  end
  return anchors
end

local function broken_links(page, complain)
  for target in page.prose:gsub("`[^`]+`", ""):gmatch("%]%(([^)]*)%)") do
    local file, anchor = target:match("^([^#]*)#?(.*)$")
    local path = page.path:gsub("[^/]*$", file, 1)
    if not target:match("^https?://") then
      if file ~= "" and not fs.kind(path) then
        complain(target)
      elseif anchor ~= "" and not anchors_of(file == "" and page or pages.read(path))[anchor] then
        complain(target)
      end
    end
  end
end

-- Those in the source tree. `a/{b,c}` stands for two, and one with a NAME or a * stands for none.
local function paths_of(page)
  local paths = {}
  for word in table.concat(code_of(page), " "):gmatch("[%w_./{},*-]+") do
    local folder = word:match("^([^/]+)/")
    if page.path == "docs/architecture.md" and LAYERS[folder] then
      paths[#paths + 1] = "lua/rille/" .. word
    elseif SOURCE_FOLDERS[folder] and not word:find("%u%u") and not word:find("*", 1, true) then
      local before, choices, after = word:match("^(.*){(.*)}(.*)$")
      for choice in (choices or word):gmatch("[^,]+") do
        paths[#paths + 1] = (before or "") .. choice .. (after or "")
      end
    end
  end
  return paths
end

local function missing_paths(page, complain)
  for _, path in ipairs(paths_of(page)) do
    if not fs.kind(path) and not fs.kind(path .. ".lua") then
      complain(path)
    end
  end
end

local function missing_targets(page, complain)
  for _, code in ipairs(code_of(page)) do
    for words in code:gmatch("%f[%w-]make ([%l%d -]*)") do
      for target in words:gmatch("%f[%S]%l%S*") do
        if not targets[target] then
          complain("make " .. target)
        end
      end
    end
  end
end

local function lone_flags_of(page)
  if RECIPE_OF_PAGE[page.path] then
    return flags_of[RECIPE_OF_PAGE[page.path]]
  end
  local sources = {}
  for _, path in ipairs({ "scripts/" .. page.path:match("([^/]*)%.md$"), unpack(paths_of(page)) }) do
    sources[#sources + 1] = fs.kind(path) == "file" and fs.read(path) or nil
  end
  local flags = set_of(table.concat(sources, "\n"), FLAG)
  for name in table.concat(code_of(page), "\n"):gmatch("rille (%l+)") do
    tables.overlay(flags, flags_of_command[name])
  end
  return setmetatable(flags, { __index = any_recipe })
end

local function missing_flags(page, complain)
  local lone = lone_flags_of(page)
  for _, code in ipairs(code_of(page)) do
    local recipe, rest = code:gsub("rille run %-n %w+", "rille run"):match("rille run ([%w_]+)([^|;&]*)")
    if not recipe then
      recipe, rest = code:match("rille (%l+) ([^|;&]*)")
    end
    local known = flags_of[recipe] or flags_of_command[recipe] or code:match("^%-%-") and lone
    for flag in (known and (rest or code) or ""):gmatch(FLAG) do
      if not known[flag] and not FLAGS_OF_OTHERS[flag] then
        complain(flag)
      end
    end
  end
end

local function complaints(check, list)
  local found = {}
  for _, page in ipairs(list) do
    check(page, function(what)
      found[#found + 1] = page.path .. ": " .. what
    end)
  end
  return found
end

describe("the docs", function()
  local planted = pages.parse(
    "docs/planted.md",
    [[
# A `rille.heading`, then
[a](#a-rilleheading-then) [b](#nowhere) [c](training.md#options) [d](training.md#nowhere) [e](nowhere.md)
`lua/rille/{tasks,nowhere}`, `make test nothing ARGS=x`, `--lr 1 --rate 2`, `rille run -n 2 sft --lr 1 --beta 1`
`rille eval m --samples 2 --lr 1`
]]
  )

  for _, case in ipairs({
    { "link to pages and headings", broken_links, { "#nowhere", "training.md#nowhere", "nowhere.md" } },
    { "name paths", missing_paths, { "lua/rille/nowhere" } },
    { "name make targets", missing_targets, { "make nothing" } },
    { "name flags", missing_flags, { "--rate", "--beta", "--lr" } },
  }) do
    local what, check, planted_faults = unpack(case)
    it(what .. " that exist", function()
      assert.equal("", table.concat(complaints(check, pages.all()), "\n"))
    end)

    it("would fail if they were to " .. what .. " that do not", function()
      for i, fault in ipairs(planted_faults) do
        planted_faults[i] = "docs/planted.md: " .. fault
      end
      assert.same(planted_faults, complaints(check, { planted }))
    end)
  end
end)
