std = "luajit"
max_line_length = 120
self = false

files["tests"] = { std = "+busted" }
-- Stubs declare values and never set them.
files["types"] = { ignore = { "221" } }
