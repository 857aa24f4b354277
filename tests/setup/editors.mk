# Real editors, from conda-forge. Neovim is a part of `make test`; VS Code is `make test-vscode`.
TEST_NEEDS += .tools/bin/nvim

.PHONY: vsix test-vscode

.tools/bin/nvim:
	mkdir -p .tools/bin
	if nvim --clean --headless '+exe has("nvim-0.11") ? "q" : "cq"' 2>/dev/null; then \
		ln -sf "$$(command -v nvim)" $@; \
	else \
		$(CONDA_CREATE) $(CURDIR)/.tools/nvim 'nvim>=0.11' && ln -sf ../nvim/bin/nvim $@; \
	fi

# It brings the Node.js that packaging needs.
.tools/code-server/bin/code-server:
	$(CONDA_CREATE) $(CURDIR)/.tools/code-server code-server 'nodejs>=22'

vsix test-vscode: export PATH := $(CURDIR)/.tools/code-server/bin:$(PATH)

vsix: .tools/code-server/bin/code-server
	cd editors/vscode && npm ci --silent && npm run package

test-vscode: setup vsix .venv-tilelang/0.1.12/installed
	command -v chromium || { \
		as_root=$$([ "$$(id -u)" = 0 ] || echo sudo); \
		$$as_root apt-get update && $$as_root apt-get install --yes chromium fonts-dejavu-core; }
	cd editors/vscode && npm test
