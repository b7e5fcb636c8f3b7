-- Runs the C programs that mk/embedding.mk builds.
local command = require("support.command")
local files = require("support.files")
local uv = require("luv")

local embedding = {}

function embedding.run(program, arguments)
  return command.run(arguments, { program = uv.exepath():gsub("[^/]+$", "embedding/" .. program) })
end

-- Makes a spec of each of the program's cases, with busted's `it` and `assert`.
function embedding.add_cases(program, it, assert)
  local names = embedding.run(program, {}).stdout
  assert.matches("%S", names)
  for name in names:gmatch("[^\n]+") do
    it(name, function()
      local child = embedding.run(program, { name, files.folder() })
      assert.same({ 0, "done\n", "" }, { child.status, child.stdout, child.stderr })
    end)
  end
end

return embedding
