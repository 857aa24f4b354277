-- Implements `:checkhealth tld`.
local M = {}

local health = vim.health

local function check_command()
  local command = vim.lsp.config.tld.cmd
  if type(command) ~= "table" then
    return health.info("the server is started by a function of yours")
  end
  if vim.fn.executable(command[1]) == 0 then
    return health.error(("`%s` is not on PATH"):format(command[1]), {
      "Activate the environment that has tld, or name its command:",
      'vim.lsp.config("tld", { cmd = { "/path/to/.venv/bin/tld", "lsp" } })',
    })
  end
  -- The version is asked of the words before `lsp`, or if there is none, of all but the last.
  local asking = vim.list_slice(command, 1, (vim.fn.index(command, "lsp") + #command) % #command)
  local done = vim.system(vim.list_extend(asking, { "--version" }), { text = true }):wait(30000)
  if done.code == 0 then
    health.ok(("%s, at %s"):format(vim.trim(done.stdout), vim.fn.exepath(command[1])))
  else
    health.error(("`%s` fails: %s"):format(table.concat(asking, " "), vim.trim(done.stderr or "")))
  end
end

local function check_server(client)
  local root = client.root_dir or "files outside a project"
  local reply = client:request_sync("tld/status", vim.empty_dict(), 10000)
  local status = reply and reply.result
  if not status then
    return health.error(("the server for %s does not answer"):format(root))
  end
  local said = ("the server for %s is %s: %s"):format(root, status.state, status.message)
  if status.state == "untrusted" then
    health.warn(said, "If you trust its code, run :Tld trust in one of its files.")
  elseif status.state == "error" then
    health.error(said, "`tld doctor` checks the toolchain.")
  else
    health.ok(said)
  end
end

function M.check()
  health.start("tld")
  if vim.fn.has("nvim-0.11") == 0 then
    return health.error("tld needs Neovim 0.11 or later")
  end
  check_command()
  local clients = vim.lsp.get_clients({ name = "tld" })
  vim.iter(clients):each(check_server)
  if #clients == 0 then
    health.info("no server is running; one starts when a Python file is opened")
  end
end

return M
