# Any image with Python 3.10 to 3.12 and its venv module.
ARG BASE_IMAGE=python:3.11-slim-bookworm
FROM ${BASE_IMAGE}

ENV PATH=/opt/venv/bin:$PATH PYTHONUNBUFFERED=1 PIP_NO_CACHE_DIR=1
# GKE mounts the GPU's driver here.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH} PATH=$PATH:/usr/local/nvidia/bin
RUN python3 -m venv /opt/venv && useradd --create-home --uid 1000 flyte

# "cpu", or "cuda" for the default build, which brings its own CUDA libraries. Triton needs a C compiler.
# Without libibverbs, NCCL would use TCP on InfiniBand and RoCE.
ARG TORCH_BUILD=cpu
ARG TORCH_VERSION=2.13.0
ARG TORCH_CPU_SOURCE="--index-url https://download.pytorch.org/whl/cpu"
RUN case "$TORCH_BUILD" in \
      cpu) pip install $TORCH_CPU_SOURCE "torch==$TORCH_VERSION" ;; \
      cuda) pip install "torch==$TORCH_VERSION" && apt-get update && \
        apt-get install --yes --no-install-recommends gcc libc6-dev libibverbs1 ibverbs-providers && \
        rm -r /var/lib/apt/lists ;; \
      *) echo "TORCH_BUILD is cpu or cuda, not $TORCH_BUILD" >&2; exit 1 ;; \
    esac

# The dependencies alone, from setup.py, so that a change of code reuses this layer.
ARG EXTRA_PACKAGES=""
COPY setup.py pyproject.toml /opt/source/
RUN touch /opt/source/README.md && pip install "/opt/source[examples]" $EXTRA_PACKAGES

COPY README.md LICENSE /opt/source/
COPY flytekitplugins /opt/source/flytekitplugins
RUN pip install --no-deps --force-reinstall /opt/source && rm -r /opt/source

# Fast registration unpacks the user's code into the working directory, so the user owns it.
COPY --chown=1000:1000 examples /home/flyte/examples
WORKDIR /home/flyte
ENV PYTHONPATH=/home/flyte
USER 1000
