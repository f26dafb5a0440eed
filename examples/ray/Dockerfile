# From the repository's root: docker build -f examples/ray/Dockerfile -t handrail-ray:1 .
FROM rayproject/ray:2.61.0-py311
COPY --chown=ray pyproject.toml README.md /tmp/handrail/
COPY --chown=ray src /tmp/handrail/src
RUN pip install --no-cache-dir "/tmp/handrail[ray]"
