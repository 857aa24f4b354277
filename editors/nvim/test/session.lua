-- A user's session in a headless Neovim, which has gemm.py open. tests/lsp/test_neovim.py runs it.
local api = vim.api

local function wait_until(what, condition)
  assert(vim.wait(240000, condition, 20), "gave up waiting until " .. what)
end

local function type_keys(keys)
  api.nvim_feedkeys(vim.keycode(keys), "xt", false)
end

local function text_of(buffer)
  return table.concat(api.nvim_buf_get_lines(buffer, 0, -1, false), "\n")
end

local function holds(text, part)
  return text:find(part, 1, true) ~= nil
end

local function state()
  return (require("tld").status() or {}).state
end

local function health()
  vim.cmd("checkhealth tld")
  wait_until("the report is written", function()
    return holds(text_of(0), "the server for")
  end)
  local report = text_of(0)
  vim.cmd("bwipeout")
  return report
end

local function hover()
  type_keys("K")
  local window
  wait_until("the hover opens", function()
    window = vim.b.lsp_floating_preview
    return window ~= nil and api.nvim_win_is_valid(window)
  end)
  local text = text_of(api.nvim_win_get_buf(window))
  api.nvim_win_close(window, true)
  return text
end

local function session()
  local said
  vim.notify = function(message)
    said = message
  end

  wait_until("the folder is found untrusted", function()
    return state() == "untrusted"
  end)
  assert(holds(health(), ":Tld trust"))
  vim.cmd("Tld trust")
  wait_until("the kernel is checked", function()
    return state() == "ready"
  end)
  assert(#vim.diagnostic.get(0) == 0)
  vim.cmd("Tld status")
  assert(holds(said, "tld is ready"), said)
  local report = health()
  assert(holds(report, "tld, version") and not holds(report, "ERROR"), report)

  -- Neovim counts bytes, so the é must not shift the mark.
  type_keys([[/1.25<CR>Clen("é") * missing<Esc>]])
  wait_until("the mistake is shown", function()
    return #vim.diagnostic.get(0) > 0
  end)
  local found = vim.diagnostic.get(0)[1]
  assert(found.lnum == vim.fn.line(".") - 1 and holds(found.message, "missing"), found.message)
  assert(found.end_col == #api.nvim_get_current_line(), vim.inspect(found))
  type_keys("gg/gemm(a<CR>")
  local shown = hover()
  assert(holds(shown, "WGMMA") and holds(shown, "TIR") and holds(shown, "last good"), shown)

  local source = api.nvim_get_current_win()
  vim.cmd("Tld cuda")
  local window = vim.fn.win_getid(vim.fn.winnr("l"))
  local pane = api.nvim_win_get_buf(window)
  assert(window ~= source and api.nvim_get_current_win() == source)
  wait_until("the pane has the CUDA", function()
    return holds(text_of(pane), "__global__")
  end)
  assert(not vim.bo[pane].modifiable and holds(vim.wo[window].winbar, "last good cuda of gemm.py:gemm"))

  type_keys("/len(<CR>C7.75<Esc>")
  wait_until("the pane follows the edit", function()
    return holds(text_of(pane), "7.75") and #vim.diagnostic.get(0) == 0
  end)
  vim.cmd("Tld tir")
  type_keys("gg/T.clear<CR>")
  vim.cmd("doautocmd CursorMoved") -- which Neovim sends only from its main loop
  wait_until("the pane follows the cursor", function()
    local line = api.nvim_win_get_cursor(window)[1]
    return holds(api.nvim_buf_get_lines(pane, line - 1, line, false)[1], "T.fill(")
  end)
  vim.cmd("Tld sass")
  type_keys("gg/gemm(a<CR>")
  vim.cmd("doautocmd CursorMoved")
  wait_until("the pane has the gemm's machine code", function()
    local marked = api.nvim_buf_get_extmarks(pane, -1, 0, -1, {})
    return vim.iter(marked):any(function(mark)
      return holds(api.nvim_buf_get_lines(pane, mark[2], mark[2] + 1, false)[1], "HGMMA")
    end)
  end)
  assert(#api.nvim_tabpage_list_wins(0) == 2)

  vim.lsp.config("tld", { cmd = { "no-such-tld", "lsp" } })
  require("tld").advise_installing(api.nvim_get_current_buf())
  assert(holds(said, "pip install"), said)
end

local passed, failure = xpcall(session, debug.traceback)
io.stdout:write(passed and "passed" or failure)
vim.cmd(passed and "qall!" or "cquit")
