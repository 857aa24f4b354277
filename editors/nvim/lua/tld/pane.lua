-- Shows the generated code in a read-only window that follows the source's text and cursor.
local M = {}

local api = vim.api
local marks = api.nvim_create_namespace("tld.pane")
local pane -- { buffer, stage, source, line, kernel, text, asked }

local function is_open()
  return pane ~= nil and api.nvim_buf_is_valid(pane.buffer)
end

local function draw(code)
  local buffer = pane.buffer
  local text = code and code.text or "tld has no code for this place."
  if text ~= pane.text then
    pane.text = text
    vim.bo[buffer].modifiable = true
    api.nvim_buf_set_lines(buffer, 0, -1, false, vim.split(text, "\n", { plain = true }))
    vim.bo[buffer].modifiable = false
  end
  -- Only the syntax is set: a file type would attach Python's language servers.
  if code and vim.bo[buffer].syntax ~= code.language then
    vim.bo[buffer].syntax = code.language
  end
  pane.kernel = code and code.kernel or pane.kernel
  api.nvim_buf_clear_namespace(buffer, marks, 0, -1)
  local lines = code and code.lines or {}
  for _, line in ipairs(lines) do
    api.nvim_buf_set_extmark(buffer, marks, line, 0, { line_hl_group = "TldCursorLines" })
  end
  local title = code and ("%s of %s:%s, %s"):format(pane.stage, code.file, code.kernel, code.title)
  title = (code and code.stale and "STALE, the last good " or "") .. (title or pane.stage)
  for _, window in ipairs(vim.fn.win_findbuf(buffer)) do
    vim.wo[window][0].winbar = title:gsub("%%", "%%%%"):gsub("%c", " ")
    if lines[1] and window ~= api.nvim_get_current_win() then
      api.nvim_win_set_cursor(window, { code.focus + 1, 0 })
    end
  end
end

function M.update()
  local client = is_open()
    and api.nvim_buf_is_valid(pane.source)
    and require("tld").client(pane.source)
  if not client then
    return
  end
  local asked = {
    uri = vim.uri_from_bufnr(pane.source),
    stage = pane.stage,
    line = pane.line,
    kernel = pane.kernel,
  }
  pane.asked = asked
  client:request("tld/code", asked, function(problem, code)
    if not problem and is_open() and pane.asked == asked then
      draw(code)
    end
  end, pane.source)
end

--- Returns the source buffer if given the pane's buffer, and any other buffer unchanged.
function M.source_of(buffer)
  return is_open() and buffer == pane.buffer and pane.source or buffer
end

local function follow_cursor()
  local buffer = api.nvim_get_current_buf()
  if is_open() and require("tld").client(buffer) then
    local line = api.nvim_win_get_cursor(0)[1] - 1
    if buffer ~= pane.source or line ~= pane.line then
      pane.source, pane.line = buffer, line
      M.update()
    end
  end
end

--- Opens the pane at a stage: tir, lowered, cuda or sass. `kernel` defaults to the cursor's.
function M.open(stage, kernel)
  local current = api.nvim_get_current_buf()
  if not is_open() then
    pane = { buffer = api.nvim_create_buf(false, true) }
    vim.bo[pane.buffer].bufhidden = "wipe"
    vim.bo[pane.buffer].modifiable = false
    api.nvim_set_hl(0, "TldCursorLines", { link = "Visual", default = true })
    api.nvim_create_autocmd({ "CursorMoved", "CursorMovedI", "BufEnter" }, {
      group = api.nvim_create_augroup("tld.pane", {}),
      callback = follow_cursor,
    })
  end
  if current ~= pane.buffer then
    pane.source, pane.line = current, kernel and -1 or api.nvim_win_get_cursor(0)[1] - 1
  end
  pane.stage, pane.kernel = stage, kernel or pane.kernel
  if vim.fn.bufwinid(pane.buffer) == -1 then
    local window = api.nvim_open_win(pane.buffer, false, { split = "right" })
    vim.wo[window][0].wrap = false
  end
  vim.b[pane.buffer].tld_stage = stage
  M.update()
end

return M
