describe("a host", function()
  require("support.embedding").add_cases("hosts", it, assert)
end)
