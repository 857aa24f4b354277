# A second interpreter, with an apache-tvm too new to share an environment with TileLang.
TEST_NEEDS += .venv-tvm/installed

.venv-tvm/installed: tests/setup/tvm.mk
	test -x .venv-tvm/bin/python || $(PYTHON) -m venv .venv-tvm
	.venv-tvm/bin/python -m pip install --quiet apache-tvm==0.27.0.post1
	touch $@
