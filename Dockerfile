# Three targets: router, cuda and cpu. `make image` builds and pushes them.
ARG BASE=debian:bookworm-slim
# The devel image, because FlashInfer compiles its kernels with nvcc when a worker first starts.
ARG CUDA_BASE=nvidia/cuda:13.0.2-devel-ubuntu24.04

# Baton itself is installed last in every target, so that a change of code pushes one small layer.
FROM ${BASE} AS python
ENV PATH=/opt/baton/bin:$PATH PYTHONUNBUFFERED=1 USER=baton HOME=/home/baton
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        ca-certificates python3 python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --create-home baton \
    && python3 -m venv /opt/baton

FROM python AS wheel
COPY . /source
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheel /source

FROM python AS router
COPY pyproject.toml constraints/cpu.txt scripts/install-dependencies /tmp/build/
RUN python /tmp/build/install-dependencies /tmp/build/pyproject.toml /tmp/build/cpu.txt
COPY --from=wheel /wheel /tmp/build/
RUN pip install --no-cache-dir --no-deps /tmp/build/*.whl && pip check
USER 10001:10001
ENTRYPOINT ["baton"]

FROM python AS cpu
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        libcurl4 libibverbs1 ibverbs-providers libnuma1 \
    && rm -rf /var/lib/apt/lists/*
COPY pyproject.toml constraints/cpu.txt scripts/install-dependencies /tmp/build/
RUN python /tmp/build/install-dependencies /tmp/build/pyproject.toml /tmp/build/cpu.txt cpu
COPY --from=wheel /wheel /tmp/build/
RUN pip install --no-cache-dir --no-deps /tmp/build/*.whl
USER 10001:10001
ENTRYPOINT ["baton"]

FROM ${CUDA_BASE} AS cuda
ENV PATH=/opt/baton/bin:$PATH PYTHONUNBUFFERED=1 USER=baton HOME=/home/baton CUDA_HOME=/usr/local/cuda
# nvcc needs g++, and Triton compiles its launchers against Python's headers. ninja comes from pip.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        ca-certificates python3 python3-venv python3-dev g++ \
        libcurl4 libibverbs1 ibverbs-providers libnuma1 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --create-home baton \
    && python3 -m venv /opt/baton
COPY pyproject.toml constraints/cuda.txt scripts/install-dependencies /tmp/build/
RUN python /tmp/build/install-dependencies /tmp/build/pyproject.toml /tmp/build/cuda.txt cuda
COPY --from=wheel /wheel /tmp/build/
RUN pip install --no-cache-dir --no-deps /tmp/build/*.whl
USER 10001:10001
ENTRYPOINT ["baton"]
