# Two images: `server`, which has no torch, and `indexer`, which can also export a model.
# RUNTIME=gpu needs no CUDA base image: the CUDA libraries come as Python packages.

ARG BASE=python:3.14-slim-bookworm

FROM ${BASE} AS base
# rasterio needs libexpat. Debian drops a package's old version once it has a fix, so a pinned one would stop building.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends libexpat1 \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/tileseek
ENV PATH=/opt/tileseek/bin:$PATH


FROM base AS wheel
WORKDIR /source
COPY pyproject.toml README.md ./
COPY index index
COPY training training
COPY service service
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheel .


# The dependencies are installed with empty stub packages, so that a code change keeps this layer cached.
FROM base AS runtime
ARG RUNTIME=cpu
WORKDIR /opt/requirements
COPY pyproject.toml ./
# The versions are those that pyproject.toml allows.
# hadolint ignore=DL3013
RUN touch README.md \
    && mkdir -p index/tileseek training/tileseek_train service/tileseek_service \
    && pip install --no-cache-dir ".[${RUNTIME}]" \
    && useradd --uid 10001 --home-dir /cache --no-create-home tileseek \
    && install -d -m 1777 /cache /indexes
ENV HOME=/cache USER=tileseek TILESEEK_CACHE=/cache/tileseek HF_HOME=/cache/huggingface \
    TILESEEK_INDEX=/indexes/index PYTHONUNBUFFERED=1


FROM runtime AS indexer
ARG RUNTIME=cpu
# TORCH=cpu installs torch without its CUDA libraries.
ARG TORCH=""
# hadolint ignore=DL3013
RUN if [ "${TORCH}" = cpu ]; then \
        pip install --no-cache-dir uv \
        && uv pip install --no-cache --python /opt/tileseek --torch-backend cpu torch torchvision; \
    fi \
    && pip install --no-cache-dir ".[${RUNTIME},train]"
COPY --from=wheel /wheel /wheel
RUN pip install --no-cache-dir --no-deps --force-reinstall /wheel/*.whl
COPY docker/watch-index.sh /usr/local/bin/
USER 10001
WORKDIR /cache
CMD ["sh", "/usr/local/bin/watch-index.sh"]


FROM runtime AS server
COPY --from=wheel /wheel /wheel
RUN pip install --no-cache-dir --no-deps --force-reinstall /wheel/*.whl
COPY docker/healthcheck.py /usr/local/bin/
USER 10001
WORKDIR /cache
ENV TILESEEK_HOST=0.0.0.0 TILESEEK_PORT=8000
EXPOSE 8000
# The first start waits for a model's download and export.
HEALTHCHECK --interval=15s --timeout=10s --start-period=30m CMD ["python", "/usr/local/bin/healthcheck.py"]
CMD ["tileseek", "serve", "--wait"]
