# The container runtime brings the NVIDIA driver, and torch's wheels bring CUDA.
FROM debian:bookworm-slim

# Triton compiles its launchers with gcc, against Python's headers.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates gcc libc6-dev python3-dev python3-venv tini \
    && rm -r /var/lib/apt/lists/*
RUN python3 -m venv /opt/ktlite && /opt/ktlite/bin/pip install --no-cache-dir torch==2.13.0 triton==3.7.1
COPY . /usr/src/ktlite
RUN /opt/ktlite/bin/pip install --no-cache-dir /usr/src/ktlite

# Downloaded models and compiled kernels go under /cache.
ENV PATH=/opt/ktlite/bin:$PATH HOME=/cache NUMBA_CACHE_DIR=/cache/numba
VOLUME /cache
EXPOSE 8000
# A container's first process is deaf to signals that it does not handle, so nothing could stop a download.
ENTRYPOINT ["tini", "--", "ktlite"]
CMD ["serve", "--host", "0.0.0.0"]
