# From the repository's root: docker build -f configs/Dockerfile -t raysponse .
# torch's wheel brings CUDA's libraries, so the node needs only NVIDIA's driver and container toolkit.
FROM python:3.11-slim-bookworm

# Triton compiles its launchers at run time. KubeRay's probes use wget, and Ray's cluster launcher uses rsync.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev procps rsync wget \
    && rm -rf /var/lib/apt/lists/*

COPY . /src
RUN pip install --no-cache-dir '/src[media,tracing]' && rm -rf /src

RUN useradd --create-home --uid 1000 raysponse
USER 1000
WORKDIR /home/raysponse
EXPOSE 8000
# A container must listen on all of its addresses, so this stops with an error unless it is given a key:
#   docker run -p 8000:8000 -e RAYSPONSE_API_KEY=KEY raysponse
# For no key, publish the port to this machine alone: -p 127.0.0.1:8000:8000 -e RAYSPONSE_ALLOW_NO_API_KEY=1
CMD ["raysponse", "serve", "HuggingFaceTB/SmolLM2-360M-Instruct", "--host", "0.0.0.0"]
