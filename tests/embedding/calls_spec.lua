describe("an application", function()
  require("support.embedding").add_cases("values", it, assert)
  require("support.embedding").add_cases("runs", it, assert)
end)
