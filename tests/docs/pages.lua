-- Reads the manual's Markdown: its fenced blocks, and the prose between them.
local fs = require("rille.fs")

local pages = {}

-- A page has `path`, `prose` (its text with every line of a block emptied) and `blocks`. A block has `place`,
-- `language`, `text`, and the `comments` that stand right above it.
function pages.parse(path, text)
  local prose, blocks, comments, block, indent = {}, {}, {}, nil, nil
  for line in text:gmatch("([^\n]*)\n") do
    local spaces, language = line:match("^(%s*)```(.*)$")
    prose[#prose + 1] = (block or spaces) and "" or line
    if block and spaces then
      blocks[#blocks + 1], block = block, nil
    elseif block then
      block.text = block.text .. line:sub(indent + 1) .. "\n"
    elseif spaces then
      block = { place = path .. ":" .. #prose, language = language, text = "", comments = comments }
      indent, comments = #spaces, {}
    elseif line:match("^%s*<!%-%-.*%-%->$") then
      comments[#comments + 1] = line:match("<!%-%-%s*(.-)%s*%-%->")
    else
      comments = {}
    end
  end
  assert(not block, block and block.place .. ": the block is never closed")
  return { path = path, prose = table.concat(prose, "\n"), blocks = blocks }
end

function pages.read(path)
  return pages.parse(path, fs.read(path))
end

function pages.all()
  local all = { pages.read("README.md") }
  for _, name in ipairs(fs.list("docs")) do
    all[#all + 1] = name:match("%.md$") and pages.read("docs/" .. name) or nil
  end
  return all
end

-- The commands of a shell block, each with the lines that continue it.
function pages.commands(block)
  local commands = {}
  for command in block.text:gsub("\\\n", "\0"):gmatch("([^\n]*)\n") do
    commands[#commands + 1] = command:gsub("%z", "\\\n")
  end
  return commands
end

return pages
