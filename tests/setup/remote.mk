# A real Redis and a real S3-compatible server, from conda-forge. Those on PATH will do as well.
TEST_NEEDS += .tools/servers/installed

.tools/servers/installed:
	mkdir -p .tools
	if command -v redis-server && command -v weed; then mkdir -p $(@D); else \
		command -v $(MICROMAMBA) || { echo "install micromamba, or redis-server and SeaweedFS"; exit 1; }; \
		rm -rf $(@D); \
		$(CONDA_CREATE) $(CURDIR)/$(@D) redis-server seaweedfs=4.18; \
	fi
	touch $@
