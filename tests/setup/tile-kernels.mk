# A production kernel library, used as real input. Its metadata asks for more than it needs.
TEST_NEEDS += .venv/tile-kernels

.venv/tile-kernels: | setup
	$(BIN)/python -m pip install --quiet --no-deps --ignore-requires-python tile-kernels==2.1.0
	touch $@
