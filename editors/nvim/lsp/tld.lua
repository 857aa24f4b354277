-- Configures the language server. These are defaults: change them with vim.lsp.config("tld", { ... }).
local tld = require("tld")

---@type vim.lsp.Config
return {
  cmd = { "tld", "lsp" },
  filetypes = { "python" },
  root_markers = { "tld.toml", "pyproject.toml", ".git" },
  handlers = {
    ["tld/status"] = function(_, status, context)
      tld.note_status(context.client_id, status)
    end,
    ["tld/codeChanged"] = function()
      require("tld.pane").update()
    end,
  },
  commands = {
    ["tld.showTir"] = function(command)
      require("tld.pane").open("tir", command.arguments[2])
    end,
    ["tld.showCuda"] = function(command)
      require("tld.pane").open("cuda", command.arguments[2])
    end,
  },
}
