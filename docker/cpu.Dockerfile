# From the repository's root: docker build -f docker/cpu.Dockerfile -t einfold .
FROM python:3.11-slim-bookworm

COPY pyproject.toml README.md LICENSE /src/
COPY einfold /src/einfold
RUN python3 -m venv /opt/venv \
    && /opt/venv/bin/pip install --quiet --no-cache-dir "/src[dask]" \
    && rm -r /src \
    && install -d -o 10001 -g 10001 -m 700 /data

# The home directory is on the volume, so compiled kernels outlive the container.
ENV HOME=/data EINFOLD_DATA_DIR=/data EINFOLD_HOST=0.0.0.0 EINFOLD_PORT=8000
USER 10001:10001
VOLUME /data
EXPOSE 8000
HEALTHCHECK --interval=15s --timeout=5s --start-period=30s \
    CMD python3 -c "import http.client as h; c = h.HTTPConnection('127.0.0.1', $EINFOLD_PORT); c.request('GET', '/healthz'); exit(c.getresponse().status != 200)"
CMD ["/opt/venv/bin/einfold", "serve"]
