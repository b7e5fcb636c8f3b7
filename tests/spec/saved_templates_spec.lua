-- What other programs need of a saved model to talk to it. tests/oracles/check_ollama.py tries Ollama itself.
local files = require("support.files")
local fixtures = require("support.models")
local fs = require("rille.base.fs")
local json = require("rille.base.json")
local modelfile = require("rille.formats.chat.modelfile")
local recipes = require("support.recipes")
local rille = require("rille")
local tokenizers = require("support.tokenizers")

local LLAMA = fixtures.path("llama")
local OWN = "{% for m in messages %}<{{ m.role }}>{{ m.content }}<|im_end|>{% endfor %}"
  .. "{% if add_generation_prompt %}<assistant>{{ mood }}{% endif %}"

local function settings_in(folder)
  return json.read(folder .. "/tokenizer_config.json")
end

local function add_named_templates(folder)
  fs.make_folder(folder .. "/additional_chat_templates")
  fs.write(folder .. "/additional_chat_templates/tool_use.jinja", "tools")
  fs.write(folder .. "/additional_chat_templates/rag.jinja", "documents")
  return folder
end

local function sft(flags)
  flags.reward, flags["max-new-tokens"], flags.steps = false, false, 1
  return recipes.complete("sft", flags).out .. "/final"
end

for name, load in pairs({ model = rille.models.load, tokenizer = rille.tokenizer.load }) do
  describe(name .. ":save", function()
    it("writes the template into tokenizer_config.json too, and leaves none of another model", function()
      local folder, template = add_named_templates(files.folder()), fs.read(LLAMA .. "/chat_template.jinja")
      load(LLAMA):save(folder)
      assert.equal(template, settings_in(folder).chat_template)
      assert.equal(template, fs.read(folder .. "/chat_template.jinja"))
      assert.same({}, fs.list(folder .. "/additional_chat_templates"))
    end)

    it("keeps named templates, in place of one in the settings that they had overridden", function()
      local base = fixtures.copy("llama", {
        ["tokenizer_config.json"] = function(settings)
          settings.chat_template = "overridden"
        end,
      })
      local folder = files.folder()
      fs.write(folder .. "/chat_template.jinja", "another model's")
      load(add_named_templates(base)):save(folder)
      assert.same({
        { name = "default", template = fs.read(LLAMA .. "/chat_template.jinja") },
        { name = "rag", template = "documents" },
        { name = "tool_use", template = "tools" },
      }, settings_in(folder).chat_template)
      assert.is_nil(fs.kind(folder .. "/chat_template.jinja"))
    end)

    it("writes settings that transformers 4 and Ollama read as transformers 5 does", function()
      local base = fixtures.copy("llama", {
        ["tokenizer_config.json"] = function(settings)
          settings.extra_special_tokens, settings.add_bos_token = { "<|im_start|>" }, true
        end,
      })
      local folder = files.folder()
      load(base):save(folder)
      local settings = settings_in(folder)
      assert.same({ "input_ids", "attention_mask" }, settings.model_input_names)
      assert.same({ "<|im_start|>" }, settings.additional_special_tokens)
      assert.is_nil(settings.extra_special_tokens)
      assert.is_nil(settings.add_bos_token)
    end)
  end)
end

describe("final/", function()
  it("has only the template of --chat-template, and a Modelfile that prompts as training did", function()
    local base = fixtures.copy("llama", {
      ["tokenizer_config.json"] = function(settings)
        settings.chat_template, settings.response_template = "overridden", { fields = {} }
      end,
    })
    local flags = { model = add_named_templates(base), system = 'Say """no""".', ["chat-kwargs"] = '{"mood": ":)"}' }
    flags["chat-template"] = files.write("own.jinja", OWN)
    local final = sft(flags)
    assert.equal(OWN, settings_in(final).chat_template)
    assert.equal(OWN, fs.read(final .. "/chat_template.jinja"))
    assert.is_nil(settings_in(final).response_template)
    assert.is_nil(fs.kind(final .. "/additional_chat_templates"))
    assert.equal(
      [[
FROM ./model.safetensors
FROM ./config.json
FROM ./generation_config.json
FROM ./tokenizer.json
FROM ./tokenizer_config.json
TEMPLATE """{{- if .System }}{{ "<system>" }}{{ .System }}{{ "<|im_end|><user>" }}
{{- else }}{{ "<system>Say \"\"\"no\"\"\".<|im_end|><user>" }}
{{- end }}
{{- range $i, $_ := .Messages }}
  {{- $last := eq (len (slice $.Messages $i)) 1 }}
  {{- if eq .Role "user" }}{{ .Content }}
    {{- if $last }}{{ "<|im_end|><assistant>:)" }}{{ else }}{{ "<|im_end|><assistant>" }}{{ end }}
  {{- else if eq .Role "assistant" }}{{ .Content }}
    {{- if not $last }}{{ "<|im_end|><user>" }}{{ end }}
  {{- end }}
{{- end }}"""
PARAMETER repeat_penalty 1
PARAMETER stop "<|im_end|>"
]],
      fs.read(final .. "/Modelfile")
    )
  end)
end)

describe("a Modelfile", function()
  local function written(tokenizer, options)
    local folder = files.folder()
    modelfile.write(folder, rille.models.load(LLAMA), tokenizer, options)
    return fs.read(folder .. "/Modelfile")
  end

  it("has the bare prompt, after any BOS, for a model that was trained on plain text", function()
    local text = written(tokenizers.load("llama3"), { chat = "off" })
    assert.matches('TEMPLATE """{{ "<|begin|>" }}{{ .Prompt }}"""', text, 1, true)
  end)

  it("puts a system message into the first turn if the template refuses one", function()
    local template = "{{ raise_exception('no') if messages[0].role == 'system' }}" .. OWN
    local text = written(rille.tokenizer.load(tokenizers.copy("qwen2", { ["chat_template.jinja"] = template })), {})
    assert.matches('{{ "<user>" }}{{ .System }}{{ "\\n\\n" }}', text, 1, true)
  end)
end)
