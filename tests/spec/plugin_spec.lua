local command = require("support.command")
local files = require("support.files")
local numbers = require("support.numbers")
local refuses = require("support.refuses")
local rille = require("rille")
local signature = require("rille.tensor.kernels.signature")

local kernels = rille.kernels

local function compile(source)
  local library = files.folder() .. "/plugin.so"
  local status = os.execute(("cc -shared -fPIC -Ikernels/include '%s' -o '%s' -lm"):format(source, library))
  assert.is_true(status == 0 or status == true)
  return library
end

local function plugin_of(code)
  return compile(files.write("plugin.c", '#include "rille_kernel.h"\n' .. code))
end

describe("examples/custom_kernel", function()
  local library
  setup(function()
    library = compile("examples/custom_kernel/softcap.c")
  end)

  it("prints 2 tanh(x / 2) and its slope", function()
    local child = command.run({ "run", "examples/custom_kernel/softcap.lua", library })
    local half, one = math.tanh(0.5), math.tanh(1)
    local expected = "kernel softcap(x: f32[...], cap: number -> y: f32[...])\n"
      .. ("tensor f32[4] requires_grad [-2, 0, %.5g, %.5g]\n"):format(2 * half, 2 * one)
      .. ("tensor f32[4] [0, 1, %.5g, %.5g]\n"):format(1 - half ^ 2, 1 - one ^ 2)
    assert.same({ 0, "", expected }, { child.status, child.stderr, child.stdout })
  end)

  it("adds kernels that are listed and checked like any other, and may be loaded twice", function()
    for _ = 1, 2 do
      assert.same({ "softcap", "softcap_backward" }, kernels.load(library))
    end
    collectgarbage()
    assert.matches(" softcap softcap_backward stochastic_round", table.concat(kernels.list(), " "))
    local softcap = kernels.get("softcap")
    numbers.close({ 1, 1 }, softcap(rille.tensor(50):expand({ 2 }), 1))
    refuses("softcap: x must be f32[...], got bf16[]", softcap, rille.ones({}, { dtype = "bf16" }), 1)
    refuses("softcap: cap must be above 0", softcap, rille.ones({}), 0)
  end)
end)

describe("kernels.load", function()
  it("passes every kind of argument, and a workspace", function()
    kernels.load(plugin_of([[
      static const char *echo(rille_context *context, const void *arguments) {
          const rille_argument *a = arguments;
          float *out = a[0].view->data, *scratch = context->workspace(context, 4);
          *scratch = (float)a[1].view->strides[0];
          float seen[] = {*scratch, a[2].view != NULL, a[3].number, a[4].integer, a[5].integer, a[6].integer};
          for (int i = 0; i < 6; i++)
              out[i] = seen[i];
          return NULL;
      }
      static const rille_kernel_definition kernels[] = {
          {"echo", "out: inout f32[6], x: strided E[N], y: T[N]?, a: number, b: integer, c: boolean, d: no|yes", echo},
          {"gpu_only", "x: f32[]", .cuda = echo}};
      const rille_kernel_plugin rille_plugin = {RILLE_KERNEL_ABI, 2, kernels};]]))
    local out = rille.zeros({ 6 })
    kernels.get("echo")(out, rille.ones({ 2, 3 }):select(2, 1), nil, 0.5, -7, true, "yes")
    numbers.close({ 3, 0, 0.5, -7, 1, 1 }, out)
    refuses("gpu_only has no body for the CPU", kernels.get("gpu_only"), out[1])
  end)

  it("refuses what is not a plug-in, and adds none of its kernels", function()
    refuses("cannot load missing.so: no such file", kernels.load, "missing.so")
    refuses("cannot load", kernels.load, files.write("text.so", "not a library"))
    refuses("is not a kernel plug-in", kernels.load, plugin_of("int other;"))
    refuses("is not a kernel plug-in", kernels.load, plugin_of("const rille_kernel_plugin rille_plugin = {999};"))
    local clashing = plugin_of([[
      static const rille_kernel_definition kernels[] = {{"fresh", "x: f32[]"}, {"matmul", "x: f32[]"}};
      const rille_kernel_plugin rille_plugin = {RILLE_KERNEL_ABI, 2, kernels};]])
    refuses("a kernel named matmul exists already (built in)", kernels.load, clashing)
    refuses('no kernel named "fresh"', kernels.get, "fresh")
  end)

  it("refuses a signature that it cannot read or that leaves a result open", function()
    for _, text in ipairs({ "x: f16[N]", "x: f32[N, ...]", "x: out f32[N]", "x: f32[N] < N", "x f32[]", "x: text" }) do
      refuses(('cannot read "%s" in its signature'):format(text), signature.parse, text)
    end
    for _, text in ipairs({ "x: f32[N] -> y: f32[M]", "x: T[N]? -> y: T[]", "x: any[] -> y: any[]", "-> y: number" }) do
      refuses("the result y must be a tensor whose dtype and shape follow from the inputs", signature.parse, text)
    end
    refuses("no input in its signature gives the size V", signature.parse, "ids: i32[N] < V")
  end)
end)
