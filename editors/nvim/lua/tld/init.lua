-- Implements the :Tld command, and keeps the status of each server.
local M = {}

local statuses = {} -- by client id

function M.client(buffer)
  return vim.lsp.get_clients({ name = "tld", bufnr = buffer or 0 })[1]
end

function M.note_status(client_id, status)
  statuses[client_id] = status
  vim.api.nvim_exec_autocmds("User", { pattern = "TldStatus", modeline = false, data = status })
end

--- Returns the `state` and `message` of a buffer's server for a status line, or nil if it has none.
function M.status(buffer)
  local client = M.client(buffer)
  return client and statuses[client.id]
end

local function attached()
  local buffer = require("tld.pane").source_of(vim.api.nvim_get_current_buf())
  local client = M.client(buffer)
  if not client then
    vim.notify("tld is not attached to this buffer; see :checkhealth tld", vim.log.levels.WARN)
  end
  return client, buffer
end

local function pane(stage)
  return function()
    if attached() then
      require("tld.pane").open(stage)
    end
  end
end

local subcommands = {}
for _, stage in ipairs({ "tir", "lowered", "cuda", "sass" }) do
  subcommands[stage] = pane(stage)
end

function subcommands.status()
  local client, buffer = attached()
  if client then
    local status = M.status(buffer) or { state = "starting", message = "no word from it yet" }
    vim.notify(("tld is %s: %s"):format(status.state, status.message))
  end
end

function subcommands.trust()
  local client, buffer = attached()
  if client then
    local arguments = { vim.uri_from_bufnr(buffer) }
    client:exec_cmd({ title = "Trust", command = "tld.trust", arguments = arguments })
  end
end

--- Says once how to install tld, if a buffer has kernels and the command is missing.
function M.advise_installing(buffer)
  local command = vim.lsp.config.tld.cmd
  if type(command) ~= "table" or vim.fn.executable(command[1]) == 1 then
    return
  end
  if #vim.fn.matchbufline(buffer, [[\v^\s*(import|from)\s+(tilelang|tvm)>]], 1, "$") > 0 then
    local advice = "`%s` is not on PATH. Run `pip install '.[cuda]'` in a clone of tld's "
      .. "repository, or see :checkhealth tld"
    vim.notify_once(advice:format(command[1]), vim.log.levels.WARN)
  end
end

function M.subcommands()
  local names = vim.tbl_keys(subcommands)
  table.sort(names)
  return names
end

function M.run(name)
  local subcommand = subcommands[name == "" and "status" or vim.trim(name)]
  if subcommand then
    subcommand()
  else
    local known = table.concat(M.subcommands(), ", ")
    vim.notify(("no such command: Tld %s; use %s"):format(name, known), vim.log.levels.ERROR)
  end
end

return M
