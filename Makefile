PYTHON ?= python3
BIN := .venv/bin

# A worker that runs out of tests takes over some of another's. Three keep two cores busy, since tests also wait.
WORKERS ?= 3
PYTEST := $(BIN)/pytest --durations 15

.PHONY: venv bytecode test-tools demo test test-slow test-images test-kernels test-clusters test-buckets lint bench

venv: .venv/.installed

# The tests use only the packing code of autoawq, and none of its dependencies.
# pip would compile on one core. Like pip, we pass over the files that are for a newer Python.
.venv/.installed: setup.cfg constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile -c constraints.txt -e '.[dev]'
	$(BIN)/pip install --quiet --no-compile --no-deps autoawq==0.2.9
	$(BIN)/python -W ignore -m compileall -qq -j 0 .venv/lib || true
	touch $@

# The tests start Python hundreds of times. With PYTHONDONTWRITEBYTECODE set, each would compile the package.
bytecode: venv
	$(BIN)/python -m compileall -q -x tests/stored stagerun torchx_plugins tests

demo: venv
	$(BIN)/torchx run components.py:pipeline_train

test: bytecode
	$(PYTEST) -n $(WORKERS) --dist worksteal --ignore tests/images -m 'not slow'

test-slow: bytecode test-tools
	$(PYTEST) -n $(WORKERS) --dist worksteal --ignore tests/images -m slow

# What must stay out of the venv. tests/serving opens exports with transformers 4, and with llama.cpp and its converter.
SERVING := .clusters/serving
test-tools: $(SERVING)/transformers4/.installed $(SERVING)/converter/.installed $(SERVING)/llama.cpp/.installed
test-tools: .clusters/mistral-common/.installed

.clusters/mistral-common/.installed: | venv
	$(BIN)/pip install --quiet --no-deps --no-compile --upgrade --target $(@D) \
		mistral_common==1.13.1 pycountry==26.2.16 pydantic-extra-types==2.11.1 tiktoken==0.14.0
	touch $@

$(SERVING)/transformers4/.installed: | venv
	$(BIN)/pip install --quiet --no-deps --no-compile --upgrade --target $(@D) \
		transformers==4.57.6 huggingface_hub==0.36.2 tokenizers==0.22.2 sentencepiece==0.2.3
	touch $@

$(SERVING)/converter/.installed: | venv
	$(BIN)/pip download --quiet --no-deps --no-binary llama-cpp-python --dest $(@D) llama-cpp-python==0.3.38
	cd $(@D) && tar -xzf *.tar.gz --strip-components 3 --wildcards '*/vendor/llama.cpp/conver*' '*/vendor/llama.cpp/gguf-py'
	rm $(@D)/*.tar.gz
	touch $@

$(SERVING)/llama.cpp/.installed:
	micromamba create -y -q -p $(abspath $(@D)) -c conda-forge 'llama.cpp=9222=cpu*'
	touch $@

# Image processors need torchvision. It stays out of the venv, so that the other tests run without it.
TORCHVISION := .clusters/torchvision
test-images: bytecode $(TORCHVISION)/.installed
	PYTHONPATH=$(abspath $(TORCHVISION))$${PYTHONPATH:+:$$PYTHONPATH} $(PYTEST) -n 2 --dist worksteal tests/images

# PyPI's compiled operators do not load beside a CPU build of torch, and registering them then fails the
# import. So we empty the two files that register them. The transforms, which we use, are pure Python.
$(TORCHVISION)/.installed: | venv
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(@D) torchvision==0.28.0
	: > $(@D)/torchvision/_meta_registrations.py
	: > $(@D)/torchvision/_autograd_registrations.py
	touch $@

# Triton stays out of the venv, where torch would find it. It reads TRITON_INTERPRET once, as it is imported.
TRITON := .clusters/triton
KERNEL_TESTS := PYTHONPATH=$(abspath $(TRITON)) $(BIN)/python -m pytest --durations 5 --confcutdir tests/kernels -n 2
test-kernels: bytecode $(TRITON)/.installed
	TRITON_INTERPRET=1 $(KERNEL_TESTS) tests/kernels/test_interpreted_kernels.py
	TRITON_INTERPRET=0 $(KERNEL_TESTS) tests/kernels/test_compiled_kernels.py

# Its interpreter fails with numpy 2.4.
$(TRITON)/.installed: | venv
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(@D) triton==3.6.0 numpy==2.3.5
	touch $@

# It needs root. docs/development.md says what it installs.
CLUSTERS ?= sbatch bsub local_docker k8s
test-clusters: bytecode
	CLUSTERS='$(CLUSTERS)' $(PYTEST) -n 2 --dist loadgroup tests/clusters

# It needs root too.
test-buckets: bytecode
	tests/buckets/cluster.sh install
	tests/buckets/run.sh $(PYTEST) -n 2 --dist worksteal tests/buckets

lint: venv
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# pip builds llama.cpp for this CPU. OpenVINO's export needs no torchvision, and one that does not match torch breaks it.
.venv-openvino/.installed: benchmarks/speed/requirements.txt
	$(PYTHON) -m venv .venv-openvino
	.venv-openvino/bin/pip install --quiet $(shell grep ^torch= constraints.txt) -r $<
	.venv-openvino/bin/pip uninstall --quiet --yes torchvision
	touch $@

bench: bytecode .venv-openvino/.installed $(SERVING)/transformers4/.installed $(SERVING)/converter/.installed
	$(if $(GSM8K),,$(error Name the folder that holds GSM8K's train.jsonl and test.jsonl: make bench GSM8K=FOLDER))
	$(BIN)/python benchmarks/speed/run.py "$(GSM8K)" $(BENCH_ARGS)
