--- `rille serve`: a model behind OpenAI's API.
local Service = require("rille.engine.openai.service")
local async = require("rille.base.async")
local command_model = require("rille.tools.cli.model")
local errors = require("rille.base.errors")
local rollout = require("rille.engine")
local terminal = require("rille.base.terminal")
local uv = require("luv")

local serve = {}

---@type rille.ModelCommand
local COMMAND = {
  name = "serve",
  description = "Serves a model over OpenAI's API. RILLE_API_KEY sets the key that clients must give.",
  options = {
    { "port", "integer", 8000, "0 takes any that is free", min = 0, max = 65535 },
    { "host", "string", "127.0.0.1", "The address to listen on; any but loopback needs a key" },
    { "name", "string", nil, "What responses call the model [MODEL]" },
    { "max-sequences", "integer", 256, "Choices that are sampled at once", min = 1, max = 65536 },
    { "max-queue", "integer", 1024, "Choices that may wait to start; more get status 429", min = 1 },
    { "prefill-tokens", "integer", nil, "Prompt tokens in one pass [512, or 2048 on a GPU]", min = 1 },
  },
}

--- While a chunk is computed, no stream gets a token.
local PREFILL_TOKENS = { cpu = 512, cuda = 2048 }

---@return string?
local function read_key()
  local key = os.getenv("RILLE_API_KEY")
  if key and key:find("[^!-~]") then
    errors.usage("RILLE_API_KEY must be printable ASCII with no spaces, since it goes into a header")
  end
  return key ~= "" and key or nil
end

--- The numeric address of a host, by IPv4 if it has that.
---@param host string
---@param key? string
---@return string
local function address_of(host, key)
  local numeric
  for _, found in ipairs(uv.getaddrinfo(host:match("^%[(.*)%]$") or host, "0") or {}) do
    if not numeric or found.family == "inet" and numeric:find(":") then
      numeric = found.addr
    end
  end
  if not numeric then
    errors.usage("--host: there is no address for %s", terminal.quoted(host, 60))
  end
  ---@cast numeric string
  if not (key or numeric:find("^127%.") or numeric == "::1") then
    errors.usage("--host %s lets other machines in, so it needs a key; set RILLE_API_KEY", host)
  end
  return numeric
end

---@param arguments string[]
function serve.run(arguments)
  local options = command_model.parse(arguments, COMMAND)
  local key, name = read_key(), options.name or options.model
  local host = address_of(options.host, key)
  local model, tokenizer = command_model.load(options, options.max_sequences)
  local engine = rollout.new(model, tokenizer, {
    use_graph_capture = true,
    keep_prefixes = true,
    max_sequences = options.max_sequences,
    cache_tokens = options.cache_tokens,
    prefill_tokens = options.prefill_tokens or PREFILL_TOKENS[model.device],
  })
  local service = Service.new(engine, { name = name, key = key, max_queue = options.max_queue, defaults = options })
  local server = service:listen(host, options.port)
  terminal.print("Serving %s at %s/v1, with a context of %d tokens", name, server.url, service.context)
  errors.finally(function()
    server:close()
  end, async.wait, function() end)
end

return serve
