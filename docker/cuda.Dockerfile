# From the repository's root: docker build -f docker/cuda.Dockerfile -t einfold-cuda .
FROM python:3.11-slim-bookworm

COPY pyproject.toml README.md LICENSE /src/
COPY einfold /src/einfold
# CUDA 13 comes as wheels. The NVIDIA Container Toolkit mounts the driver, 580 or later.
RUN python3 -m venv /opt/venv \
    && /opt/venv/bin/pip install --quiet --no-cache-dir "/src[cuda13,dask]" "cupy-cuda13x[ctk]" \
    && rm -r /src \
    && install -d -o 10001 -g 10001 -m 700 /data

# The home directory is on the volume, so compiled kernels outlive the container.
ENV HOME=/data EINFOLD_DATA_DIR=/data EINFOLD_HOST=0.0.0.0 EINFOLD_PORT=8000
ENV EINFOLD_BACKEND=cuda NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001:10001
VOLUME /data
EXPOSE 8000
HEALTHCHECK --interval=15s --timeout=5s --start-period=30s \
    CMD python3 -c "import http.client as h; c = h.HTTPConnection('127.0.0.1', $EINFOLD_PORT); c.request('GET', '/healthz'); exit(c.getresponse().status != 200)"
CMD ["/opt/venv/bin/einfold", "serve"]
