-- An input is tokenizer.json, tokenizer_config.json and a text, with form feeds between them. Any other input is a
-- text for one of the specs' tokenizers.
local target = require("fuzz.target")
local tokenizer = require("rille.formats.tokenizer")
local tokenizers = require("support.tokenizers")
local utf8 = require("rille.base.utf8")

local stored = {}
for i, name in ipairs(tokenizers.NAMES) do
  stored[i] = tokenizers.load(name)
end

local function use(tok, bytes)
  local ids = target.try(tok.encode, tok, bytes)
    or target.try(tok.encode, tok, utf8.repair(bytes), { add_special_tokens = false })
    or {}
  assert(math.max(-1, unpack(ids, 1, math.min(#ids, 4000))) < tok:vocab_size(), "an id is outside the vocabulary")
  for i = 1, math.min(#bytes, 9) do
    ids[#ids + 1] = bytes:byte(i) * (i % 3 + 1)
  end
  local decoded = tok:decode(ids, { skip_special_tokens = #bytes % 2 == 0 })
  assert(utf8.valid_length(decoded) == #decoded, "decoded text is not UTF-8")
  local part = tok:_decode_part(ids)
  assert(utf8.valid_length(part) == #part, "a decoded part is not UTF-8")
  target.try(tok._encode_part, tok, utf8.repair(bytes), ids[1])
  tok:token_id(bytes)
end

local function run(input)
  local description, config, text = input:match("^({[^\f]*)\f([^\f]*)\f(.*)$")
  if not description then
    return use(stored[#input % #stored + 1], input)
  end
  target.file("tokenizer.json", description)
  target.file("tokenizer_config.json", config)
  local tok = target.try(tokenizer.load, target.folder)
  if tok then
    use(tok, text)
    target.try(tok.encode_chat, tok, { { role = "user", content = "a" } })
  end
end

return { run = run, mutate = target.mutate_json }
