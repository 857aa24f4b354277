# A venv for each older TileLang. Torch, CUDA and tld itself are those of .venv.
OLDER_TILELANGS := 0.1.12 0.1.13 0.1.14 0.1.15
CORE_TESTS := \
	tests/client/test_load.py \
	tests/client/test_torch_compile.py \
	tests/compiler/checking/test_diagnostics.py \
	tests/compiler/frontends/test_facts.py \
	tests/compiler/frontends/test_private_names.py \
	tests/compiler/frontends/test_stock_equivalence.py \
	tests/daemon/build/test_keys.py \
	tests/dropin/test_dropin.py \
	tests/dropin/test_host_programs.py \
	tests/lsp/test_lsp_features.py
# The part of those that CI has time for.
OLDEST_TESTS := \
	tests/client/test_load.py \
	tests/compiler/checking/test_diagnostics.py::test_each_sample_fault_gets_one_diagnostic_on_its_line \
	tests/compiler/frontends/test_private_names.py \
	tests/compiler/frontends/test_stock_equivalence.py::test_annotated_layouts_give_stocks_code \
	tests/daemon/build/test_keys.py \
	tests/dropin/test_dropin.py::test_errors_keep_their_type_and_gain_a_place \
	tests/dropin/test_dropin.py::test_every_way_to_compile_gives_a_real_kernel_and_is_recorded \
	tests/dropin/test_dropin.py::test_what_cannot_be_served_exactly_goes_to_stock_and_status_says_why \
	tests/lsp/test_lsp_features.py::test_hover
TEST_NEEDS += .venv-tilelang/0.1.12/installed  # for `tld diff --python`

.PHONY: test-oldest test-versions

.venv-tilelang/%/installed: | setup
	$(BIN)/python -m venv --without-pip $(@D)
	$(BIN)/python -m pip --python $(@D)/bin/python install --quiet --no-deps \
		tilelang==$* apache-tvm-ffi==0.1.11 'z3-solver<4.15.5'
	$(BIN)/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
		> "$$(echo $(@D)/lib/*/site-packages)/shared.pth"
	touch $@

PYTEST_ON_ANY_VERSION := $(PYTEST) -m "not newest" $(PYTEST_ARGS)

test-versions: setup $(OLDER_TILELANGS:%=.venv-tilelang/%/installed)
	for python in $(OLDER_TILELANGS:%=.venv-tilelang/%/bin/python) $(BIN)/python; do \
		$$python $(PYTEST_ON_ANY_VERSION) $(CORE_TESTS) || exit; \
	done

test-oldest: setup .venv-tilelang/0.1.12/installed
	.venv-tilelang/0.1.12/bin/python $(PYTEST_ON_ANY_VERSION) $(OLDEST_TESTS)
