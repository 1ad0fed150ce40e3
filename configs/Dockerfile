# From the repository's root: docker build -f configs/Dockerfile -t raysponse .
# With vLLM, which compiles kernels with nvcc, add: --build-arg PLATFORM=cu130 --build-arg EXTRAS=media,tracing,vllm
#
# Ray's image has what its launcher and KubeRay need: HOME, ssh, rsync, sudo and wget.
# The `cpu` one serves GPUs too, since torch's wheel brings CUDA's libraries.
ARG PLATFORM=cpu
FROM rayproject/ray:2.61.0-py312-${PLATFORM}

# The compiler builds the CPU kernels now, and Triton's launchers at run time.
USER root
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/* \
    && install --directory --owner=1000 --group=100 /cache /data
USER 1000

# The launcher's autoscaler needs boto3.
ARG EXTRAS=media,tracing
COPY --chown=1000:100 . /tmp/src
RUN pip install --no-cache-dir "/tmp/src[${EXTRAS}]" boto3 \
    && rm -rf /tmp/src \
    && python -c "import raysponse.backend.cpu._kernels"

# Ray's launcher starts a container with NVIDIA's runtime, and names no GPU.
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
# Else Prometheus would need Ray's token, which also runs code.
ENV RAY_AUTH_SKIP_METRICS=1
# At Ray's 15, any other program would starve the replicas.
ENV RAY_worker_niceness=0
ENV XDG_CACHE_HOME=/cache RAYSPONSE_DATA_DIR=/data
VOLUME /cache /data

EXPOSE 8000
# A container must listen on all of its addresses, so this stops with an error unless it is given a key:
#   docker run -p 8000:8000 -e RAYSPONSE_API_KEY=KEY raysponse
# For no key, publish the port to this machine alone: -p 127.0.0.1:8000:8000 -e RAYSPONSE_ALLOW_NO_API_KEY=1
CMD ["raysponse", "serve", "HuggingFaceTB/SmolLM2-360M-Instruct", "--host", "0.0.0.0"]
