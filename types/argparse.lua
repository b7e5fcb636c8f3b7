---@meta argparse
--- Each setting of a parser or an option is a generated method that returns its object, so they stay untyped.

---@type fun(name?: string, description?: string, epilog?: string): table
local argparse

return argparse
