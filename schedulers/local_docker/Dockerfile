# From the top of the repository:
#   docker build -f schedulers/local_docker/Dockerfile -t stagerun:cuda .
#   docker build -f schedulers/local_docker/Dockerfile -t stagerun:cpu --build-arg TORCH_INDEX=URL .
# URL is the index of CPU builds that PyTorch's install page gives. Without it, pip takes torch's CUDA build,
# which brings its own CUDA libraries, and runs on a CPU too.
ARG BASE=python:3.11-slim-bookworm
FROM $BASE
ARG TORCH_INDEX=
ENV PYTHONUNBUFFERED=1 PIP_NO_CACHE_DIR=1
# GKE mounts NVIDIA's driver here, and leaves it to the image to find it.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH} PATH=$PATH:/usr/local/nvidia/bin

# torch compiles kernels at run time.
RUN apt-get update && apt-get install -y --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*

# torch has a layer of its own, which a change to stagerun leaves alone.
COPY constraints.txt /src/
RUN pip install -c /src/constraints.txt ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} torch

COPY README.md pyproject.toml setup.cfg /src/
COPY torchx_plugins /src/torchx_plugins
COPY stagerun /src/stagerun
RUN pip install -c /src/constraints.txt '/src[buckets,nf4]' && rm -r /src

WORKDIR /app
