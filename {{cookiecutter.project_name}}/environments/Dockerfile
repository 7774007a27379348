{% import "project.jinja" as project with context -%}
# The training image: the pins of pyproject.toml, Open MPI and Horovod. From the project's folder:
#
#   docker build -f environments/Dockerfile -t training .
#
# For GPUs, add --build-arg GPU=1 and a base with the CUDA toolkit; see docs/settings.md.
ARG BASE_IMAGE=ubuntu:24.04
FROM ${BASE_IMAGE}

# hadolint ignore=DL3008
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        build-essential ca-certificates libopenmpi-dev openmpi-bin python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*

ENV PATH=/opt/training/bin:${PATH}
WORKDIR /opt/build
# {{ project.frameworks | join(" or ") }}
ARG FRAMEWORK={{ project.frameworks[0] }}
ARG GPU=""
COPY pyproject.toml ./
# The first pip is too old to read dependency groups; the horovod group then pins it.
# hadolint ignore=DL3013
RUN python3 -m venv /opt/training \
    && pip install --no-cache-dir "pip>=25.1" \
    && pip install --no-cache-dir --group "${FRAMEWORK}${GPU:+-gpu}" --group horovod

COPY environments/ environments/
RUN XDG_CACHE_HOME=/opt/build/cache python environments/build_horovod.py ${GPU:+--gpu} \
    && rm -rf /opt/build/cache

WORKDIR /project
