# Build from the root of the checkout, or with scripts/container. The last stage is the product.

# A Debian or Ubuntu image that has Python 3.11 or later, or whose python3 package is that.
ARG BASE=debian:bookworm-slim

FROM ${BASE} AS python
RUN command -v python3 || { \
      apt-get update && apt-get install --yes --no-install-recommends python3 \
      && rm -rf /var/lib/apt/lists/*; }
RUN useradd --create-home --uid 1000 mc2emu
ENV PATH=/opt/mc2emu/bin:$PATH MC2EMU_CACHE=/opt/mc2emu/cache

FROM python AS build
RUN apt-get update \
 && apt-get install --yes --no-install-recommends ca-certificates g++ python3-dev python3-venv
RUN python3 -m venv /opt/mc2emu
# Behind a proxy with its own certificate authority, pass its bundle as the secret pip_cert.
ARG PIP_CERT
COPY pyproject.toml CMakeLists.txt README.md _mc2emu_*.py /source/
COPY mc2emu /source/mc2emu
RUN --mount=type=secret,id=pip_cert pip wheel --no-deps --wheel-dir /wheel /source
# mpich or openmpi
ARG MPI=mpich
# More of the package's extras, such as plot,fit,torch
ARG EXTRAS=$MPI
RUN case "$MPI" in mpich | openmpi) ;; *) echo "MPI must be mpich or openmpi" >&2; exit 2 ;; esac
# Wheels that lie beside this file are installed too, such as torch's build for CPUs.
COPY docker /source/docker
RUN --mount=type=secret,id=pip_cert \
    pip install --no-cache-dir "$(echo /wheel/*.whl)[$MPI,$EXTRAS]" $(find /source/docker -name '*.whl')
RUN if pip show --quiet torch 2>/dev/null; then \
      python -c "from mc2emu.torch_npu.device._library import load; load()"; fi

FROM build AS build-test
ARG PIP_CERT
RUN --mount=type=secret,id=pip_cert pip install "$(echo /wheel/*.whl)[test]"

FROM python AS test
COPY --from=build-test /opt/mc2emu /opt/mc2emu
COPY --chown=mc2emu . /home/mc2emu/checkout
USER 1000
WORKDIR /home/mc2emu/checkout
# Python would find the source in place of the installed package.
RUN rm -r mc2emu _mc2emu_*.py
ENTRYPOINT ["python", "-m", "pytest"]

FROM python AS runtime
COPY --from=build /opt/mc2emu /opt/mc2emu
USER 1000
WORKDIR /home/mc2emu
ENTRYPOINT ["mc2emu"]
CMD []
