# From the repository's root: docker build -f docker/cuda.Dockerfile -t einfold-cuda .
FROM python:3.11-slim-bookworm

COPY pyproject.toml README.md LICENSE /src/
COPY einfold /src/einfold
# CUDA 13 comes as wheels. The NVIDIA Container Toolkit mounts the driver, 580 or later.
RUN python3 -m venv /opt/venv \
    && /opt/venv/bin/pip install --quiet --no-cache-dir "/src[cuda13,dask]" scipy "cupy-cuda13x[ctk]" \
    && rm -r /src \
    && install -d -o 10001 -g 10001 -m 700 /data

# The home directory is on the volume, so compiled kernels outlive the container.
ENV HOME=/data EINFOLD_DATA_DIR=/data EINFOLD_HOST=0.0.0.0 EINFOLD_PORT=8000
ENV EINFOLD_BACKEND=cuda NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001:10001
VOLUME /data
EXPOSE 8000
HEALTHCHECK --interval=15s --timeout=5s --start-period=30s \
    CMD /opt/venv/bin/python -c "import httpx; httpx.get('http${EINFOLD_TLS_CERTIFICATE:+s}://127.0.0.1:$EINFOLD_PORT/healthz', verify=False, trust_env=False).raise_for_status()"
CMD ["/opt/venv/bin/einfold", "serve"]
