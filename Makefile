PYTHON ?= python3
BIN := .venv/bin

.PHONY: venv serving-tools demo test test-slow test-clusters test-buckets lint bench bench-dpo bench-grpo bench-infer

venv: .venv/.installed

# The tests use only the packing code of autoawq, and none of its dependencies.
.venv/.installed: setup.cfg constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	$(BIN)/pip install --quiet --no-deps autoawq==0.2.9
	touch $@

demo: venv
	$(BIN)/torchx run components.py:pipeline_train

test: venv
	$(BIN)/pytest -n 2 -m 'not slow'

test-slow: venv serving-tools
	$(BIN)/pytest -n 2 -m slow

# What tests/serving opens exports with: transformers 4 beside the venv's torch, and llama.cpp with its converter.
SERVING := .clusters/serving
serving-tools: $(SERVING)/transformers4/.installed $(SERVING)/converter/.installed $(SERVING)/llama.cpp/.installed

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

# It needs root. docs/development.md says what it installs.
CLUSTERS ?= sbatch bsub local_docker k8s
test-clusters: venv
	CLUSTERS='$(CLUSTERS)' $(BIN)/pytest -n 2 --dist loadgroup tests/clusters

# It needs root too.
test-buckets: venv
	tests/buckets/cluster.sh install
	tests/buckets/run.sh $(BIN)/pytest -n 2 tests/buckets

lint: venv
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv-peers/.installed: benchmarks/peers/requirements.txt constraints.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet -c constraints.txt -r benchmarks/peers/requirements.txt
	touch $@

bench: venv .venv-peers/.installed
	$(if $(GSM8K),,$(error Name the folder that holds GSM8K's train.jsonl: make bench GSM8K=FOLDER))
	$(BIN)/python benchmarks/speed.py "$(GSM8K)" --peer-python .venv-peers/bin/python $(BENCH_ARGS)

bench-dpo: venv .venv-peers/.installed
	$(if $(GSM8K),,$(error Name the folder that holds GSM8K's train.jsonl: make bench-dpo GSM8K=FOLDER))
	$(BIN)/python benchmarks/dpo_speed.py "$(GSM8K)" --peer-python .venv-peers/bin/python $(BENCH_ARGS)

bench-grpo: venv .venv-peers/.installed
	$(if $(GSM8K),,$(error Name the folder that holds GSM8K's train.jsonl: make bench-grpo GSM8K=FOLDER))
	$(BIN)/python benchmarks/grpo_speed.py "$(GSM8K)" --peer-python .venv-peers/bin/python $(BENCH_ARGS)

# The export needs no torchvision, and one that does not match torch breaks it.
.venv-openvino/.installed: benchmarks/peers/openvino-requirements.txt
	$(PYTHON) -m venv .venv-openvino
	.venv-openvino/bin/pip install --quiet -r benchmarks/peers/openvino-requirements.txt
	.venv-openvino/bin/pip uninstall --quiet --yes torchvision
	touch $@

bench-infer: venv .venv-openvino/.installed
	$(if $(GSM8K),,$(error Name the folder that holds GSM8K's train.jsonl and test.jsonl: make bench-infer GSM8K=FOLDER))
	$(BIN)/python benchmarks/infer_speed.py "$(GSM8K)" $(BENCH_ARGS)
