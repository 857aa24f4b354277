if vim.g.loaded_tld then
  return
end
vim.g.loaded_tld = true

if vim.fn.has("nvim-0.11") == 0 then
  vim.notify("tld needs Neovim 0.11 or later", vim.log.levels.WARN)
  return
end

vim.api.nvim_create_user_command("Tld", function(call)
  require("tld").run(call.args)
end, {
  nargs = "?",
  desc = "Show a kernel's TIR, CUDA or SASS, or what tld is doing",
  complete = function(start)
    return vim.tbl_filter(function(name)
      return vim.startswith(name, start)
    end, require("tld").subcommands())
  end,
})

vim.api.nvim_create_autocmd("FileType", {
  pattern = "python",
  group = vim.api.nvim_create_augroup("tld", {}),
  callback = function(event)
    require("tld").advise_installing(event.buf)
  end,
})

vim.lsp.enable("tld")
