-- Reads the manual's Markdown: its fenced blocks, and the prose between them.
local fs = require("rille.base.fs")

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

local function add_folder(list, folder)
  for _, name in ipairs(fs.list(folder)) do
    local path = folder .. "/" .. name
    if fs.kind(path) == "directory" then
      add_folder(list, path)
    elseif name:match("%.md$") then
      list[#list + 1] = pages.read(path)
    end
  end
  return list
end

function pages.all()
  return add_folder({ pages.read("README.md"), pages.read("CHANGELOG.md") }, "docs")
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
