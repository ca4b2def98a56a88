# Build from the repository's root; docs/deployment.md has the commands.
# For SGLang: --build-arg ENGINE_IMAGE=lmsysorg/sglang:v1.0.1
ARG ENGINE_IMAGE=vllm/vllm-openai:v0.36.0

FROM debian:stable-slim AS criu
COPY tools/unpack-debian /
RUN /unpack-debian /opt/criu passt:pasta criu:criu

FROM ${ENGINE_IMAGE} AS installed
USER root
COPY . /opt/llm-recover
RUN PIP_BREAK_SYSTEM_PACKAGES=1 python3 -m pip install --no-cache-dir "/opt/llm-recover[cuda]"
ENTRYPOINT ["llm-recover", "serve", "--"]
CMD []

FROM installed AS snapshot
COPY --from=criu /opt/criu /opt/criu
ENV LLM_RECOVER_CRIU=/opt/criu/criu LLM_RECOVER_SNAPSHOT_DIR=/var/lib/llm-recover

FROM installed AS shadow
RUN useradd --create-home --uid 10001 recover
ENV HOME=/home/recover
WORKDIR /home/recover
USER 10001
