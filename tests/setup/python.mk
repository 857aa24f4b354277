# A Python with a newer grammar, for a client whose interpreter is not the daemon's.
TEST_NEEDS += .tools/python/bin/python

.tools/python/bin/python:
	$(CONDA_CREATE) $(CURDIR)/.tools/python python=3.13
